"""One layer's keys, or its values, by slot: in bfloat16, or in FP8 with scales."""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from bedplate_hpu.fp8.scales import FP8, GAUDI2

Scaling = Literal["none", "dynamic", "static"]

_DTYPE = torch.bfloat16
STATIC_SCALE_BYTES = torch.float32.itemsize


def slot_bytes(heads: int, size: int, scaling: Scaling) -> int:
    if scaling == "none":
        return heads * size * _DTYPE.itemsize
    return heads * (size + _DTYPE.itemsize * (scaling == "dynamic"))


class Slots(NamedTuple):
    data: Tensor
    """`[slots, heads, size]`."""
    block_size: int
    scales: Tensor | None = None
    """`[slots, heads, 1]`, if each token has its own."""
    scale: Tensor | None = None
    """`[1]`, if all share one."""

    @property
    def size_bytes(self) -> int:
        return sum(x.nbytes for x in (self.data, self.scales, self.scale) if x is not None)

    def by_block(self) -> list[Tensor]:
        """Return each of its paged tensors as `[blocks, block_size, heads, ...]`."""
        tensors = [self.data] if self.scales is None else [self.data, self.scales]
        return [x.view(-1, self.block_size, *x.shape[1:]) for x in tensors]

    def write(self, slots: Tensor, x: Tensor) -> None:
        # Blocks are reused uncleared, and a weight of zero would not remove a NaN from them.
        x = x.nan_to_num(0, 0, 0)
        if self.scale is not None:
            x = torch.ops.hpu.cast_to_fp8_v2(x, 1 / self.scale, False, False, FP8)[0]
        elif self.scales is not None:
            peaks = x.abs().amax(dim=-1, keepdim=True).clamp(min=1e-20)
            scales = (peaks.float() / GAUDI2.largest).to(_DTYPE)  # A Gaudi 3 has that range too.
            self.scales.index_copy_(0, slots, scales)
            x = (x.float() / scales).to(FP8)
        self.data.index_copy_(0, slots, x)

    def read(self, blocks: Tensor | int) -> Tensor:
        """Return these blocks, or this many from the start, in bfloat16."""
        parts = [
            x.index_select(0, blocks) if isinstance(blocks, Tensor) else x[:blocks]
            for x in self.by_block()
        ]
        if self.scale is not None:
            decoded: Tensor = torch.ops.hpu.cast_from_fp8(parts[0], self.scale, _DTYPE)
            return decoded
        return parts[0] if self.scales is None else parts[0].to(_DTYPE) * parts[1]


def make_slots(
    shape: tuple[int, int, int], block_size: int, torch_device: str, scaling: Scaling, scale: float
) -> Slots:
    """`scale` is for static scaling."""
    data = torch.zeros(shape, dtype=_DTYPE if scaling == "none" else FP8, device=torch_device)
    if scaling == "dynamic":
        return Slots(
            data, block_size, torch.zeros(*shape[:2], 1, dtype=_DTYPE, device=torch_device)
        )
    if scaling == "static":
        return Slots(data, block_size, scale=torch.tensor([float(scale)]).to(torch_device))
    return Slots(data, block_size)
