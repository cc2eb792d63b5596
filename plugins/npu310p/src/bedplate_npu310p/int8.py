"""W8A8: weights have a scale for each output, and activations one for each token.

One scale a token would round away all but its outliers. So each column of weights is first divided
by its size and its activations multiplied, and then both are rotated, 64 features at a time.
"""

from __future__ import annotations

from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from bedplate.plugin import PortableWeight
from bedplate_ascend.formats import ND, NZ
from bedplate_ascend.w8a8 import DYNAMIC, packed

SCHEME = "equalised-rotated-int8"

_BLOCK = 64
_LARGEST = 127
_LONGEST_SHARE = 180
"""The scheme's bound on eight values of a run of 16, which lets a processor sum them in int16."""
_SMALLEST_PEAK = 2**-14
"""The least normal float16, which keeps a row of zeros from dividing by zero."""

_matrices: WeakValueDictionary[str, Tensor] = WeakValueDictionary()
"""Each device's Hadamard matrix, which its weights share, and which is freed with them."""


class Rotation(NamedTuple):
    """What is done to a token before it is rounded."""

    input_scales: Tensor
    matrix: Tensor


class Int8Weight(NamedTuple):
    values: Tensor
    """`[outputs, inputs]`, in the NZ format. If it is rotated, the inputs are padded."""
    output_scales: Tensor
    """Each output's own scale, divided by 127 for the activations': a float32 in an int64."""
    gains: Tensor
    zero_points: Tensor
    scales: Tensor
    """Each output's own, on the host."""
    rotation: Rotation | None


def quantise(weight: Tensor, torch_device: str) -> Int8Weight:
    weight = weight.float()
    input_scales = _column_sizes(weight)
    rotated = _rotate(weight / input_scales, _hadamard() / _BLOCK)
    shares = rotated.view(len(rotated), -1, 4, 2, 2).square().sum(dim=(2, 4)).flatten(1).sqrt()
    scales = torch.maximum(
        rotated.abs().amax(dim=1) / _LARGEST, shares.amax(dim=1) / _LONGEST_SHARE
    )
    scales = scales.clamp(min=1e-20)
    values = (rotated / scales[:, None]).round().to(torch.int8)
    return upload(values, scales, input_scales, torch_device)


def adopt(portable: PortableWeight, shape: tuple[int, ...], torch_device: str) -> Int8Weight:
    outputs, inputs = shape
    return upload(
        portable.tensor("weight", "int8", outputs, inputs + -inputs % _BLOCK),
        portable.tensor("scales", "float32", outputs),
        portable.tensor("input_scales", "float32", inputs),
        torch_device,
    )


def export(weight: Int8Weight) -> PortableWeight:
    tensors = {"weight": _download(weight), "scales": weight.scales.clone()}
    if weight.rotation is None:
        return PortableWeight(scheme=DYNAMIC, tensors=tensors)
    tensors["input_scales"] = weight.rotation.input_scales.cpu()
    return PortableWeight(scheme=SCHEME, tensors=tensors)


def dequantise(weight: Int8Weight) -> Tensor:
    scales = weight.output_scales.cpu().int().view(torch.float32)
    values = _download(weight) * scales[:, None] * _LARGEST
    if weight.rotation is None:
        return values
    input_scales = weight.rotation.input_scales.cpu()
    return _rotate(values, _hadamard())[:, : len(input_scales)] * input_scales


def multiply(x: Tensor, weight: Int8Weight) -> Tensor:
    if weight.rotation is None:
        return _multiply_rounded(x, weight)
    # The matrix unit takes only float16, whose range holds a token once its peak is 1.
    scaled = x.float() * weight.rotation.input_scales
    peaks = scaled.abs().amax(dim=1, keepdim=True).clamp(min=1e-30)
    rotated = _rotate((scaled / peaks).half(), weight.rotation.matrix)
    return (_multiply_rounded(rotated, weight) * peaks).half()


def _multiply_rounded(x: Tensor, weight: Int8Weight) -> Tensor:
    """The kernel's own per-token scale is in doubt on this chip, so tokens are scaled around it.

    That needs no calibration, and no input is ever clipped.
    """
    peaks = x.abs().amax(dim=1, keepdim=True).clamp(min=_SMALLEST_PEAK)
    integers = torch_npu.npu_quantize(
        x / peaks, weight.gains, weight.zero_points, torch.qint8, -1, False
    )
    product: Tensor = torch_npu.npu_quant_matmul(
        integers, weight.values.transpose(0, 1), weight.output_scales, output_dtype=torch.float16
    )
    return product * peaks


def _column_sizes(weight: Tensor) -> Tensor:
    """A row far larger than most counts as if it were not, or it would decide every size alone."""
    log_sizes = weight.abs().log2().nan_to_num(neginf=torch.nan).nanmean(dim=1, keepdim=True)
    excess = (log_sizes - log_sizes.nanmean() - 1).nan_to_num().clamp(min=0)
    sizes = (weight / excess.exp2()).square().sum(dim=0).add(1e-30).sqrt()
    # A column of a few times the typical size meets large activations, which must not grow further.
    typical = sizes.log().mean().exp()
    return torch.minimum(sizes, typical * (sizes / typical / 8).square().clamp(min=1))


def _hadamard() -> Tensor:
    signs = [[(-1.0) ** (i & j).bit_count() for j in range(_BLOCK)] for i in range(_BLOCK)]
    return torch.tensor(signs)


def _rotate(rows: Tensor, matrix: Tensor) -> Tensor:
    if missing := -rows.shape[1] % _BLOCK:
        rows = functional.pad(rows, (0, missing))
    return (rows.reshape(-1, _BLOCK) @ matrix).view(rows.shape)


def upload(
    values: Tensor, scales: Tensor, input_scales: Tensor | None, torch_device: str
) -> Int8Weight:
    zeros, rotation = torch.zeros(values.shape[1], dtype=torch.float16), None
    if input_scales is not None:
        if (matrix := _matrices.get(torch_device)) is None:
            matrix = _matrices[torch_device] = _hadamard().half().to(torch_device)
        rotation = Rotation(input_scales.to(torch_device), matrix)
    return Int8Weight(
        values=torch_npu.npu_format_cast(values.to(torch_device), NZ),
        output_scales=packed(scales / _LARGEST).to(torch_device),
        gains=(zeros + _LARGEST).to(torch_device),
        zero_points=zeros.to(torch_device),
        scales=scales.clone(),
        rotation=rotation,
    )


def _download(weight: Int8Weight) -> Tensor:
    values: Tensor = torch_npu.npu_format_cast(weight.values, ND).cpu()
    return values
