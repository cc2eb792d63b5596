"""`W8A8SC` matrices: static W8A8 after the vendor's compressor, which only this chip decodes."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

from bedplate.plugin import PortableWeight, WeightSpec
from bedplate_ascend.products import Rounding, upload_rounding
from bedplate_ascend.w8a8 import Calibration, packed, read_calibration

SCHEME = "w8a8-compressed"


class CompressedMatrix(NamedTuple):
    values: Tensor
    compress_index: Tensor
    scales: Tensor
    rounding: Rounding
    host_scales: Tensor
    calibration: Calibration

    def multiply(self, x: Tensor) -> Tensor:
        codes, bias = self.rounding.apply(x), self.rounding.quant_bias[None]
        product: Tensor = torch_npu.npu_matmul_compress_dequant(
            codes, self.values, self.compress_index, bias, self.scales
        )
        return product

    def export(self) -> PortableWeight:
        tensors = {"weight": self.values.cpu(), "index": self.compress_index.cpu()}
        tensors |= self.calibration.tensors(self.host_scales)
        return PortableWeight(scheme=SCHEME, tensors=tensors)


def adopt(
    spec: WeightSpec, portable: PortableWeight, tensor_rank: int, torch_device: str
) -> CompressedMatrix:
    outputs, inputs = spec.shape
    scales, calibration = read_calibration(spec, portable, tensor_rank)
    length = portable.tensors.get("weight", scales).numel()
    index_length = 8 * -(-inputs // 256) * -(-outputs // 128)
    return CompressedMatrix(
        values=portable.tensor("weight", "int8", length).to(torch_device),
        compress_index=portable.tensor("index", "int8", index_length).to(torch_device),
        scales=packed(scales).view(torch.uint64)[None].to(torch_device),
        rounding=upload_rounding(calibration, inputs, torch.float16, torch_device),
        host_scales=scales,
        calibration=calibration,
    )
