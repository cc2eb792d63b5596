"""W8A8: weights have a scale for each output, and activations one for each token."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

from bedplate_npu310p.formats import ND, NZ

_LARGEST = 127
_SMALLEST_PEAK = 2**-14
"""The least normal float16, which keeps a row of zeros from dividing by zero."""


class Int8Weight(NamedTuple):
    values: Tensor
    """`[outputs, inputs]`, in the NZ format."""
    output_scales: Tensor
    """Each output's own scale, divided by 127 for the activations': a float32 in an int64."""
    input_scales: Tensor
    zero_points: Tensor
    scales: Tensor
    """Each output's own, on the host."""


def quantise(weight: Tensor, torch_device: str) -> Int8Weight:
    weight = weight.float()
    scales = weight.abs().amax(dim=1).clamp(min=1e-20) / _LARGEST
    values = (weight / scales[:, None]).round().to(torch.int8).contiguous()
    return upload(values, scales, torch_device)


def upload(values: Tensor, scales: Tensor, torch_device: str) -> Int8Weight:
    zeros = torch.zeros(values.shape[1], dtype=torch.float16)
    return Int8Weight(
        values=torch_npu.npu_format_cast(values.to(torch_device), NZ),
        output_scales=(scales / _LARGEST).view(torch.int32).long().to(torch_device),
        input_scales=(zeros + _LARGEST).to(torch_device),
        zero_points=zeros.to(torch_device),
        scales=scales.clone(),
    )


def download(weight: Int8Weight) -> Tensor:
    values: Tensor = torch_npu.npu_format_cast(weight.values, ND).cpu()
    return values


def dequantise(weight: Int8Weight) -> Tensor:
    scales = weight.output_scales.cpu().int().view(torch.float32)
    return download(weight) * scales[:, None] * _LARGEST


def multiply(x: Tensor, weight: Int8Weight) -> Tensor:
    """The kernel's own per-token scale is in doubt on this chip, so tokens are scaled around it.

    That needs no calibration, and no input is ever clipped.
    """
    peaks = x.abs().amax(dim=1, keepdim=True).clamp(min=_SMALLEST_PEAK)
    integers = torch_npu.npu_quantize(
        x / peaks, weight.input_scales, weight.zero_points, torch.qint8, -1, False
    )
    product: Tensor = torch_npu.npu_quant_matmul(
        integers, weight.values.transpose(0, 1), weight.output_scales, output_dtype=torch.float16
    )
    return product * peaks
