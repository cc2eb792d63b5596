"""One layer's keys, or its values, by slot: in bfloat16, or in 8 bits with dynamic scales."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

_DTYPE = torch.bfloat16
# Gaudi 2's float8_e4m3fn ends here, and Gaudi 3's at 448.
_LARGEST_FLOAT8 = 240


def slot_bytes(heads: int, size: int, *, is_scaled: bool) -> int:
    return heads * (size + _DTYPE.itemsize if is_scaled else size * _DTYPE.itemsize)


class Slots(NamedTuple):
    data: Tensor
    """`[slots, heads, size]`."""
    scales: Tensor | None
    """`[slots, heads, 1]`."""
    block_size: int

    def by_block(self) -> list[Tensor]:
        """Return each of its tensors as `[blocks, block_size, heads, ...]`."""
        tensors = [self.data] if self.scales is None else [self.data, self.scales]
        return [x.view(-1, self.block_size, *x.shape[1:]) for x in tensors]

    def write(self, slots: Tensor, x: Tensor) -> None:
        if self.scales is not None:
            peaks = x.abs().amax(dim=-1, keepdim=True).clamp(min=1e-20)
            scales = (peaks.float() / _LARGEST_FLOAT8).to(_DTYPE)
            self.scales.index_copy_(0, slots, scales)
            x = (x.float() / scales).to(self.data.dtype)
        self.data.index_copy_(0, slots, x)

    def read(self, blocks: Tensor | int) -> Tensor:
        """Return these blocks, or this many from the start, in bfloat16."""
        parts = [
            x[:blocks] if isinstance(blocks, int) else x.index_select(0, blocks)
            for x in self.by_block()
        ]
        return parts[0] if self.scales is None else parts[0].to(_DTYPE) * parts[1]


def make_slots(
    shape: tuple[int, int, int], block_size: int, torch_device: str, *, is_scaled: bool
) -> Slots:
    data = torch.zeros(
        shape, dtype=torch.float8_e4m3fn if is_scaled else _DTYPE, device=torch_device
    )
    scales = torch.zeros(*shape[:2], 1, dtype=_DTYPE, device=torch_device) if is_scaled else None
    return Slots(data, scales, block_size)
