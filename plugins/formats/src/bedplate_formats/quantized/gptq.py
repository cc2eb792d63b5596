"""GPTQ: each column of `qweight` holds one output's codes, and `g_idx` each input's group."""

from __future__ import annotations

from bedplate.modeling import Fields
from bedplate.plugin import QuantizedMatrix
from bedplate.plugin.experimental import StoredTensor
from bedplate_formats.quantized.grid import find_grid
from bedplate_formats.quantized.parts import Listing, Parts, claim_qweight, damaged
from bedplate_formats.quantized.scheme import (
    OTHER_FILE,
    Scheme,
    choose,
    describe_cell,
    either,
    read_bits,
    read_group_size,
    refuse,
)

_SUFFIXES = ("qweight", "qzeros", "scales", "g_idx")
_BITS = (2, 3, 4, 8)
_FORMAT_KEYS = ("checkpoint_format", "format")


class Gptq(Scheme):
    """The shapes of a layer's tensors say which of the `dynamic` overrides it has."""

    packs_by_input = True

    def __init__(self, fields: Fields) -> None:
        stated = {choose(fields, x, ("gptq", "gptq_v2")) for x in _FORMAT_KEYS if x in fields}
        if len(stated) > 1:
            raise fields.invalid("format", "contradicts checkpoint_format")
        self._is_v2 = "gptq_v2" in stated
        bits = read_bits(fields, "bits", _BITS)
        dynamic = fields.section("dynamic")
        overrides = [dynamic.section(key) for key in dynamic.raw if not key.startswith("-:")]
        for each in fields, *overrides:
            choose(each, "pack_dtype", ("int32",), "int32")
            refuse(each, ("is_marlin_format", "rotation", "adapter"))
        for each in overrides:
            refuse(each, _FORMAT_KEYS)
        if "rotation" in (meta := fields.section("meta")):
            raise meta.unsupported("rotation", OTHER_FILE)
        self._bits = sorted({bits, *(read_bits(x, "bits", _BITS, bits) for x in overrides)})
        sized = [fields, *(each for each in overrides if "group_size" in each)]
        self._cells = sorted({(1, read_group_size(each, "group_size", 128)) for each in sized})
        is_reordered = fields.flag("desc_act", False)
        self._needs_g_idx = is_reordered or any(x.flag("desc_act", False) for x in overrides)
        self.label = (
            f"GPTQ, {either(self._bits)} bits {either(describe_cell(*x) for x in self._cells)}"
            + (", desc_act" if is_reordered else "")
        )

    def claim(self, tensor: StoredTensor, listing: Listing) -> Parts | None:
        return claim_qweight(tensor, listing, _SUFFIXES)

    def shape(self, parts: Parts) -> tuple[int, ...]:
        shape = parts.codes.shape
        return (shape[1], shape[0] * 32 // self._bits_of(parts)) if len(shape) == 2 else shape

    def read(self, parts: Parts) -> QuantizedMatrix:
        from bedplate_formats.quantized import matrix, words

        (num_words, outputs), bits = parts.matrix_shape("qweight"), self._bits_of(parts)
        if num_words * 32 % bits or outputs * bits % 32:
            raise damaged(parts.codes, f"does not fill whole words with {bits}-bit codes")
        grid = find_grid(self.shape(parts), self._cells, parts.require("scales"), transposed=True)
        num_groups = grid.counts[1]
        scales = matrix.read_scales(parts, "scales", (num_groups, outputs))
        packed = parts.read("qzeros", ("I32",), (num_groups, outputs * bits // 32))
        zeros = words.unpack(packed.T, bits)
        if not self._is_v2:  # Version 1 stores each one less, and 0 as the highest code.
            zeros = zeros + 1 & (1 << bits) - 1
        has_order = parts.get("g_idx") or (self._needs_g_idx and num_groups > 1)
        order = matrix.read_order(parts, "g_idx", grid) if has_order else None
        codes = parts.read("qweight", ("I32",), (num_words, outputs))
        return matrix.from_words(codes, bits, grid, scales.T, zeros - (1 << bits - 1), order)

    def _bits_of(self, parts: Parts) -> int:
        """Return the width at which one zero point for each output fills a row of `qzeros`."""
        zeros, outputs = parts.get("qzeros"), parts.codes.shape[1]
        row_bits = 32 * zeros.shape[-1] if zeros and zeros.shape else 0
        return next((bits for bits in self._bits if bits * outputs == row_bits), self._bits[0])
