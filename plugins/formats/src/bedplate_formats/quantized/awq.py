"""AWQ's GEMM layout: each word of `qweight` holds one input's 4-bit codes for eight outputs."""

from __future__ import annotations

from bedplate.modeling import Fields
from bedplate.plugin import QuantizedMatrix
from bedplate.plugin.experimental import StoredTensor
from bedplate_formats.quantized.grid import Grid
from bedplate_formats.quantized.parts import Listing, Parts, claim_qweight, damaged
from bedplate_formats.quantized.scheme import (
    OTHER_FILE,
    Scheme,
    choose,
    describe_cell,
    read_bits,
    read_group_size,
    refuse,
)

_SUFFIXES = ("qweight", "qzeros", "scales")


class Awq(Scheme):
    packs_by_input = True

    def __init__(self, fields: Fields) -> None:
        for key in "version", "format", "checkpoint_format":
            choose(fields, key, ("gemm",), "gemm")
        choose(fields, "pack_dtype", ("int32",), "int32")
        refuse(fields, ("rotation", "adapter"))
        # Any other backend is only a choice of kernels, but this one packs in its own way.
        if fields.text("backend", "").lower() == "llm-awq":
            raise fields.unsupported("backend", OTHER_FILE)
        if not fields.flag("zero_point", True):
            raise fields.unsupported("zero_point", OTHER_FILE)
        if not all(key.startswith("-:") for key in fields.section("dynamic").raw):
            raise fields.unsupported("dynamic", OTHER_FILE)
        read_bits(fields, fields.spelling("w_bit", "bits"), (4,), 4)
        self._cell = 1, read_group_size(fields, fields.spelling("q_group_size", "group_size"), 128)
        self.label = f"AWQ, 4 bits {describe_cell(*self._cell)}"

    def claim(self, tensor: StoredTensor, listing: Listing) -> Parts | None:
        return claim_qweight(tensor, listing, _SUFFIXES)

    def shape(self, parts: Parts) -> tuple[int, ...]:
        shape = parts.codes.shape
        return (shape[1] * 8, shape[0]) if len(shape) == 2 else shape

    def read(self, parts: Parts) -> QuantizedMatrix:
        from bedplate_formats.quantized import matrix

        inputs, num_words = parts.matrix_shape("qweight")
        if inputs % 2:
            raise damaged(parts.codes, f"has an odd number of inputs, {inputs}")
        grid = Grid.over((num_words * 8, inputs), self._cell)
        outputs, num_groups = grid.counts
        return matrix.from_awq(
            parts.read("qweight", ("I32",), (inputs, num_words)),
            grid,
            matrix.read_scales(parts, "scales", (num_groups, outputs)),
            parts.read("qzeros", ("I32",), (num_groups, num_words)),
        )
