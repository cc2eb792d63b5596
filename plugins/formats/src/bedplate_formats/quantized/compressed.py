"""compressed-tensors, which llm-compressor writes: integers, FP8 and MXFP4, perhaps mixed."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

from bedplate.modeling import Fields
from bedplate.plugin import QuantizedMatrix
from bedplate.plugin.experimental import StoredTensor
from bedplate_formats.quantized.compressed_config import Layout, read_layouts
from bedplate_formats.quantized.grid import Grid, find_grid, stack_shape
from bedplate_formats.quantized.parts import INDICES, Listing, Parts, damaged
from bedplate_formats.quantized.scheme import Scheme

if TYPE_CHECKING:
    from torch import Tensor

_SUFFIXES = {
    "I8": ("", "_scale", "_zero_point"),
    "F8_E4M3": ("", "_scale", "_zero_point"),
    "I32": ("_packed", "_scale", "_zero_point", "_shape", "_g_idx"),
    "U8": ("_packed", "_scale"),
}


class CompressedTensors(Scheme):
    """A layer's types and shapes say which config group it is in, so no `targets` are matched."""

    def __init__(self, fields: Fields) -> None:
        self._layouts = read_layouts(fields)
        labels = dict.fromkeys(layout.label for layout in self._layouts)
        self.label = f"compressed-tensors, {' and '.join(labels) or 'with plain weights'}"
        if any(layout.dtype == "F8_E4M3" for layout in self._layouts):
            self.kernels = "fp8"

    def claim(self, tensor: StoredTensor, listing: Listing) -> Parts | None:
        name = tensor.name.removesuffix("_packed")
        suffixes = _SUFFIXES.get(tensor.dtype, _SUFFIXES["I32"])
        if name + suffixes[0] != tensor.name or name.endswith(("_zero_point", "_scale")):
            return None
        return Parts(name=name, stem=name, suffixes=suffixes, codes=tensor, listing=listing)

    def shape(self, parts: Parts) -> tuple[int, ...]:
        codes = parts.codes
        if codes.name == parts.name or not codes.shape:
            return codes.shape
        per_entry = 2 if codes.dtype == "U8" else 32 // self._bits_of(parts)
        return *codes.shape[:-1], codes.shape[-1] * per_entry

    def read(self, parts: Parts) -> QuantizedMatrix:
        from bedplate_formats.quantized import matrix

        codes = parts.codes
        layouts = [layout for layout in self._layouts if layout.dtype == codes.dtype]
        if not layouts:
            raise damaged(codes, f"has the type {codes.dtype}, which no config group gives")
        stack_shape(codes)
        if codes.dtype == "I32":
            return self._read_words(parts, layouts)
        grid = find_grid(self.shape(parts), (x.cell for x in layouts), parts.require("_scale"))
        if codes.dtype != "U8":
            return matrix.from_bytes(parts, grid, "_scale", _read_zeros(parts, grid, layouts))
        if grid.shape[-1] % layouts[0].cell[1]:
            raise damaged(codes, f"has rows of {grid.shape[-1]}, which are not whole groups")
        return matrix.from_mxfp4(parts, parts.read("_packed", ("U8",), codes.shape), "_scale", grid)

    def _read_words(self, parts: Parts, layouts: Sequence[Layout]) -> QuantizedMatrix:
        from bedplate_formats.quantized import matrix

        bits, shape, stored = self._bits_of(parts), self.shape(parts), parts.require("_scale")
        codes = parts.read("_packed", ("I32",), parts.matrix_shape("_packed"))
        if (stated := parts.read("_shape", INDICES, (2,)).tolist()) != list(shape):
            raise damaged(
                parts.require("_shape"), f"says {stated}, but the codes are {list(shape)}"
            )
        layouts = [layout for layout in layouts if layout.bits == bits]
        grid = find_grid(shape, (layout.cell for layout in layouts), stored)
        scales = matrix.read_scales(parts, "_scale", stored.shape)
        order = None
        if parts.get("_g_idx") or all(x.needs_g_idx for x in _fitting(layouts, grid)):
            order = matrix.read_order(parts, "_g_idx", grid)
        zeros = _read_zeros(parts, grid, layouts)
        return matrix.from_words(codes.T, bits, grid, scales, zeros, order)

    def _bits_of(self, parts: Parts) -> int:
        """Return the width at which a row of `weight_packed` holds what `weight_shape` says."""
        widths = sorted({layout.bits for layout in self._layouts if layout.dtype == "I32"}) or [4]
        stated = parts.get("_shape")
        if len(widths) == 1 or not stated or stated.shape != (2,) or stated.dtype not in INDICES:
            return widths[0]
        form = "<2q" if stated.dtype == "I64" else "<2i"
        _, inputs = struct.unpack(form, parts.listing.read_bytes(stated))
        return next((x for x in widths if x * inputs == parts.codes.shape[-1] * 32), widths[0])


def _fitting(layouts: Sequence[Layout], grid: Grid) -> list[Layout]:
    return [layout for layout in layouts if Grid.over(grid.shape, layout.cell) == grid]


def _read_zeros(parts: Parts, grid: Grid, layouts: Sequence[Layout]) -> Tensor | None:
    """Return the zero points. Early versions stored them unpacked, and for symmetric codes too."""
    from bedplate_formats.quantized import words

    layouts = _fitting(layouts, grid)
    if not parts.get("_zero_point") and any(layout.is_symmetric for layout in layouts):
        return None
    stored, shape = parts.require("_zero_point"), parts.require("_scale").shape
    if parts.codes.dtype == "F8_E4M3":
        if parts.read("_zero_point", ("F8_E4M3", "I8"), shape).float().any():
            raise damaged(stored, "is not zero, though the weights are symmetric")
        return None
    if stored.dtype != "I32" or parts.codes.dtype != "I32":
        return parts.read("_zero_point", ("I8",), shape)
    (rows, num_groups), bits = grid.counts, layouts[0].bits
    packed = parts.read("_zero_point", ("I32",), (-(-rows * bits // 32), num_groups))
    return words.unpack(packed, bits)[:rows] - (1 << bits - 1)
