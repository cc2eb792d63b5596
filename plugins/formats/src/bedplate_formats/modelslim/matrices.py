"""A W8A8 matrix's tensors, and the bias that a static one hides in them.

    static:  y = (round(x / input_scale + input_offset) @ weight.T + quant_bias) * deq_scale
    dynamic: y = x @ (weight * weight_scale).T + bias, with each token of x rounded by its own peak

`quant_bias` is the bias in units of `deq_scale`, less `input_offset` times its row's sum.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

from bedplate.plugin import QuantizedWeight
from bedplate.plugin.experimental import StoredTensor
from bedplate_formats.modelslim.description import SPARSE
from bedplate_formats.quantized.parts import FLOATS, Listing, Parts, damaged

if TYPE_CHECKING:
    from torch import Tensor

_SAMPLED_ROWS = 16
_NO_BIAS = 4
"""In units of `deq_scale`, what the exporter's own rounding may leave of a bias of zero."""
_NUMPY_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I8": "i1", "I32": "<i4", "I64": "<i8"}


def zero_bias(weight: StoredTensor) -> StoredTensor:
    """A matrix that is fused with a biased one needs a bias too."""
    name, shape = weight.name.removesuffix("weight") + "bias", weight.shape[:1]
    read = partial(_zeros, shape)
    return replace(weight, name=name, shape=shape, dtype="F32", read=read, is_optional=True)


def mark_if_zero(tensor: StoredTensor, listing: Listing) -> StoredTensor:
    """Smoothing gives every norm a bias, though most methods leave it zero."""
    is_bias = tensor.name.endswith(".bias") and len(tensor.shape) == 1
    is_zero = is_bias and not listing.read_bytes(tensor).strip(b"\0")
    return replace(tensor, is_optional=is_zero)


def seems_biased(parts: Parts) -> bool:
    """Whether the first rows of a static matrix have a bias. The driver has no torch for this."""
    import numpy as np

    outputs, inputs = parts.codes.shape
    count, stored = min(outputs, _SAMPLED_ROWS), parts.require("input_offset")
    sums_bias, listing = parts.require("quant_bias"), parts.listing
    _check_scalar(stored)
    if (sums_bias.dtype, sums_bias.shape) != ("I32", (outputs,)):
        raise damaged(sums_bias, f"is not {outputs} values of I32")
    offset = np.frombuffer(listing.read_bytes(stored), _NUMPY_TYPES[stored.dtype])
    if stored.dtype == "BF16":
        offset = (offset.astype("<u4") << 16).view("<f4")
    rows = np.frombuffer(listing.read_bytes(parts.codes, count * inputs), "i1").reshape(count, -1)
    biases = np.frombuffer(listing.read_bytes(sums_bias), "<i4")[:count]
    return bool((abs(biases + float(offset[0]) * rows.sum(axis=1)) > _NO_BIAS).any())


def read_static(parts: Parts, kind: str, *, is_biased: bool) -> QuantizedWeight:
    from bedplate_formats.quantized.matrix import by_channel

    codes = parts.read("weight", ("I8",), parts.codes.shape)
    static = read_static_tensors(parts, len(codes))
    if not is_biased and (_hidden_bias(codes, static).abs() > _NO_BIAS).any():
        raise damaged(parts.require("quant_bias"), "holds a bias, but there is no float one")
    extras = {name: x.expand(len(codes)) for name, x in static.items()}
    if kind == SPARSE:
        extras["sparse"] = codes.new_ones(len(codes))
    return QuantizedWeight([by_channel(codes, static["deq_scale"] / static["input_scale"], extras)])


def read_static_bias(parts: Parts) -> Tensor:
    codes = parts.read("weight", ("I8",), parts.codes.shape)
    static = read_static_tensors(parts, len(codes))
    return (_hidden_bias(codes, static) * static["deq_scale"]).float()


def read_static_tensors(parts: Parts, outputs: int) -> dict[str, Tensor]:
    """Return `quant_bias` in int32, and the other three in float32."""
    import torch

    scales = parts.read("deq_scale", ("F32", "I64"), (outputs,))
    if scales.dtype == torch.int64:  # Its low half has the bits of a float32.
        scales = scales.clone().view(torch.float32)[::2]
    static = {"deq_scale": scales, "quant_bias": parts.read("quant_bias", ("I32",), (outputs,))}
    for name in "input_scale", "input_offset":
        _check_scalar(stored := parts.require(name))
        static[name] = cast("Tensor", stored.read()).float().reshape(1)
    for name, x in static.items():
        if not x.isfinite().all() or (name == "input_scale" and x <= 0):
            raise damaged(parts.require(name), "holds a value that is out of range")
    return static


def read_dynamic(parts: Parts) -> QuantizedWeight:
    from bedplate_formats.quantized.matrix import by_channel, read_scales

    codes = parts.read("weight", ("I8",), parts.codes.shape)
    shape = (len(codes), 1)[: max(1, len(parts.require("weight_scale").shape))]
    offsets = parts.get("weight_offset")
    if offsets and parts.read("weight_offset", (*FLOATS, "I8"), offsets.shape).any():
        raise damaged(offsets, "is not zero, though dynamic weights are symmetric")
    return QuantizedWeight([by_channel(codes, read_scales(parts, "weight_scale", shape), {})])


def _hidden_bias(codes: Tensor, static: dict[str, Tensor]) -> Tensor:
    return static["quant_bias"] + static["input_offset"].double() * codes.sum(dim=1)


def _check_scalar(stored: StoredTensor) -> None:
    if math.prod(stored.shape) != 1 or stored.dtype not in _NUMPY_TYPES:
        raise damaged(stored, "is not a single number")


def _zeros(shape: tuple[int, ...]) -> Tensor:
    import torch

    return torch.zeros(shape, dtype=torch.float32, device="cpu")
