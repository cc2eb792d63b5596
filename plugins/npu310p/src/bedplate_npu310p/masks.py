"""Attention masks: fixed ones for any length, or tiled ones made for each step."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

from bedplate_ascend.formats import NZ
from bedplate_npu310p.blocks import LANES

_FIXED_LENGTH = 2048
_FINITE_FILL = -10000.0


class FixedMasks(NamedTuple):
    fresh: Tensor
    chunked: Tensor


def make_fixed_masks(torch_device: str) -> FixedMasks:
    positions = torch.arange(_FIXED_LENGTH, dtype=torch.int32)
    later = positions[:, None] < positions
    chunked = torch.zeros(later.shape, dtype=torch.float16).masked_fill(later, _FINITE_FILL)
    return FixedMasks(
        fresh=tiled_mask(positions.to(torch_device), _FIXED_LENGTH),
        chunked=chunked.to(torch_device),
    )


def tiled_mask(positions: Tensor, length: int, window: int | None = None) -> Tensor:
    """Return a row over `length` keys for the query at each position, in strips of 16 columns."""
    keys = torch.arange(length, dtype=positions.dtype, device=positions.device)
    hidden = keys > positions[:, None]
    if window is not None:
        hidden = hidden | (keys <= positions[:, None] - window)
    rows, columns = (size + -size % LANES for size in hidden.shape)
    mask = torch.zeros(rows, columns, dtype=torch.float16, device=positions.device)
    # A window can hide all of a row's first tile, and a running softmax would make -inf a NaN.
    fill = -torch.inf if window is None else _FINITE_FILL
    mask[: len(positions), :length].masked_fill_(hidden, fill)
    strips = mask.view(1, rows, columns // LANES, LANES).transpose(1, 2).contiguous()
    tiled: Tensor = torch_npu.npu_format_cast(strips, NZ)
    return tiled
