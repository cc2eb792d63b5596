"""FP8: `weight` in E4M3, times a scale for the tensor, for each output or for each block."""

from __future__ import annotations

from bedplate.modeling import Fields
from bedplate.plugin import QuantizedMatrix
from bedplate.plugin.experimental import StoredTensor
from bedplate_formats.quantized.grid import find_grid, stack_shape
from bedplate_formats.quantized.parts import Listing, Parts
from bedplate_formats.quantized.scheme import WHOLE, Scheme, choose, describe_cell, read_block

_DEFAULT_BLOCK = (128, 128)  # that of transformers


class Fp8(Scheme):
    kernels = "fp8"

    def __init__(self, fields: Fields) -> None:
        choose(fields, "fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
        choose(fields, "scale_fmt", ("float", "ue8m0"), "float")
        choose(fields, "activation_scheme", ("dynamic", "static"), "dynamic")
        for key in "expert_dtype", "store_dtype":
            choose(fields, key, ("fp8",), "fp8")
        if "weight_block_size" in fields:
            block = read_block(fields, "weight_block_size")
            self._cells, self.label = [block, (WHOLE, WHOLE)], f"FP8 {describe_cell(*block)}"
        else:
            self._cells, self.label = [(WHOLE, WHOLE), (1, WHOLE), _DEFAULT_BLOCK], "FP8"

    def claim(self, tensor: StoredTensor, listing: Listing) -> Parts | None:
        if tensor.dtype != "F8_E4M3":
            return None
        name = tensor.name
        # Despite its name, the weight is multiplied by `_scale_inv` too.
        scale = "_scale" if f"{name}_scale" in listing.tensors else "_scale_inv"
        return Parts(name=name, stem=name, suffixes=("", scale), codes=tensor, listing=listing)

    def shape(self, parts: Parts) -> tuple[int, ...]:
        return parts.codes.shape

    def read(self, parts: Parts) -> QuantizedMatrix:
        from bedplate_formats.quantized import matrix

        _, scale = parts.suffixes
        grid = find_grid(stack_shape(parts.codes), self._cells, parts.require(scale))
        return matrix.from_bytes(parts, grid, scale, None)


def model_optimizer(fields: Fields) -> Fp8:
    """NVIDIA's ModelOpt stores FP8 in the same tensors."""
    choose(fields, "quant_algo", ("fp8", "fp8_per_channel_per_token"))
    return Fp8(fields)
