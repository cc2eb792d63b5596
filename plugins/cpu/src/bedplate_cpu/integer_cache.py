"""A block of integer keys and values, read and written as `native/kernels/integer_cache.h` does."""

from __future__ import annotations

import torch
from torch import Tensor

from bedplate_cpu._native import STRIP
from bedplate_cpu.rounding import BLOCK, rotate


class IntegerBlock:
    """Writing what `read` returned gives the same integers and scales."""

    def __init__(self, stored: Tensor, dtype: torch.dtype, block_size: int, head_size: int) -> None:
        """`stored` is the block's bytes, `[heads, bytes]`."""
        heads, width = len(stored), head_size + -head_size % STRIP
        self._size, self._shape = head_size, (block_size, heads, width)
        self._is_wide = dtype == torch.int16
        keys, values = stored[:, : -4 * block_size].view(dtype).chunk(2, dim=1)
        # Each has the order of `_shape`, in more axes.
        self._views = (
            keys.view(heads, -1, width // 2, STRIP, 2).permute(1, 3, 0, 2, 4),
            values.view(heads, -1, width, 2).permute(1, 3, 0, 2),
        )
        scales = stored[:, -4 * block_size :].view(torch.bfloat16)
        self._scales = scales.view(heads, 2, -1, 1).permute(1, 2, 0, 3)

    def read(self) -> tuple[Tensor, Tensor]:
        keys, values = (
            self._rotate(view.reshape(self._shape)[..., : self._size].float()) * scales
            for view, scales in zip(self._views, self._scales, strict=True)
        )
        return keys, values

    def write(self, keys: Tensor, values: Tensor) -> None:
        largest = 16383 if self._is_wide else 127
        for view, scales, given in zip(self._views, self._scales, (keys, values), strict=True):
            rotated = self._rotate(given.float())
            peaks = rotated.abs().amax(dim=-1, keepdim=True).clamp(min=1e-20)
            powers = (peaks.view(torch.int32) & 0x7F800000).view(torch.float32)
            scales.copy_(powers * 2**-13 if self._is_wide else peaks / largest)
            rounded = (rotated / scales).round().clamp(-largest, largest)
            padded = torch.nn.functional.pad(rounded, (0, -self._size % STRIP))
            view.copy_(padded.reshape(view.shape))

    def _rotate(self, heads: Tensor) -> Tensor:
        if self._is_wide or not (whole := self._size // BLOCK * BLOCK):
            return heads
        rotated = rotate(heads[..., :whole].reshape(-1, whole)).view(*heads.shape[:2], whole) / 8
        return torch.cat([rotated, heads[..., whole:]], dim=-1)
