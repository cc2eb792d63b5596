"""The vendor's rotation, which takes a query and a key at once.

`_npu_rotary_embedding` takes more head sizes, but keeps the first table that it sees for good.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch_npu
from torch import Tensor

HEAD_SIZES = (64, 128)


def look_up(table: Tensor, positions: Tensor) -> Tensor:
    """Return `[2, 1, tokens, 1, size]`: cosines and sines, each twice over."""
    halves = table.index_select(0, positions).half().view(len(positions), 2, 1, -1).transpose(0, 1)
    return torch.cat([halves, halves], dim=-1)[:, None]


def rotate(parts: Sequence[Tensor], angles: Tensor) -> list[Tensor]:
    """Rotate one or two parts."""
    cos, sin = angles
    # It works in place.
    heads = [
        x.reshape(1, len(x), -1, cos.shape[-1]).clone(memory_format=torch.contiguous_format)
        for x in parts
    ]
    key = heads[1] if len(heads) > 1 else torch.zeros_like(cos)
    torch_npu.npu_apply_rotary_pos_emb(heads[0], key, cos, sin)
    return [x[0].flatten(1) for x in heads]
