"""MXFP4 as gpt-oss stores it: `X_blocks` and `X_scales` make `X`, of `[..., outputs, inputs]`."""

from __future__ import annotations

from bedplate.modeling import Fields
from bedplate.plugin import QuantizedMatrix
from bedplate.plugin.experimental import StoredTensor
from bedplate_formats.quantized.grid import Grid
from bedplate_formats.quantized.parts import Listing, Parts, damaged
from bedplate_formats.quantized.scheme import Scheme

GROUP_SIZE = 32


class Mxfp4(Scheme):
    def __init__(self, fields: Fields) -> None:
        self.label = "MXFP4"

    def claim(self, tensor: StoredTensor, listing: Listing) -> Parts | None:
        if not tensor.name.endswith("_blocks"):
            return None
        name = tensor.name.removesuffix("_blocks")
        suffixes = ("_blocks", "_scales")
        return Parts(name=name, stem=name, suffixes=suffixes, codes=tensor, listing=listing)

    def shape(self, parts: Parts) -> tuple[int, ...]:
        shape = parts.codes.shape  # [..., outputs, groups, 16]
        return shape if len(shape) < 3 else (*shape[:-2], shape[-2] * GROUP_SIZE)

    def read(self, parts: Parts) -> QuantizedMatrix:
        from bedplate_formats.quantized import matrix

        if len(shape := parts.codes.shape) < 3:
            raise damaged(parts.codes, f"has the shape {list(shape)}, which has no blocks")
        codes = parts.read("_blocks", ("U8",), (*shape[:-1], GROUP_SIZE // 2))
        return matrix.from_mxfp4(parts, codes, "_scales", Grid(self.shape(parts), (1, GROUP_SIZE)))
