"""W8A8 matrices on the chip, and the vendor's calls that multiply by them."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor

from bedplate_ascend.formats import ND, NZ
from bedplate_ascend.w8a8 import Calibration, Matrix, packed


class Rounding(NamedTuple):
    """A `Calibration` on the chip. The first two have an entry for each input."""

    reciprocal: Tensor
    offset: Tensor
    quant_bias: Tensor

    def apply(self, x: Tensor) -> Tensor:
        codes: Tensor = torch_npu.npu_quantize(
            x, self.reciprocal, self.offset, torch.qint8, -1, False
        )
        return codes


class ChipMatrix(NamedTuple):
    values: Tensor
    """In the NZ format: `[outputs, inputs]` on a 310P, and `[inputs, outputs]` on the others."""
    scales: Tensor
    rounding: Rounding | None
    is_for_310p: bool
    host_scales: Tensor
    calibration: Calibration | None

    def download(self) -> Matrix:
        values = torch_npu.npu_format_cast(self.values, ND).cpu()
        values = values if self.is_for_310p else values.T.contiguous()
        return Matrix(values, self.host_scales, self.calibration)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        operand = self.values.transpose(0, 1) if self.is_for_310p else self.values
        product: Tensor
        if self.rounding:  # Its `quant_bias` has the bias in it.
            codes, sums_bias = self.rounding.apply(x), self.rounding.quant_bias
            product = torch_npu.npu_quant_matmul(
                codes, operand, self.scales, bias=sums_bias, output_dtype=x.dtype
            )
            return product
        codes, token_scales = torch_npu.npu_dynamic_quant(x)
        product = torch_npu.npu_quant_matmul(
            codes, operand, self.scales, pertoken_scale=token_scales, output_dtype=x.dtype
        )
        return product if bias is None else product.add_(bias)


def upload_matrix(
    matrix: Matrix, dtype: torch.dtype, torch_device: str, *, is_for_310p: bool
) -> ChipMatrix:
    values, scales, calibration = matrix
    rounding = calibration and upload_rounding(calibration, values.shape[-1], dtype, torch_device)
    stored = values if is_for_310p else values.T.contiguous()
    # A 310P would pack a static matrix's scales at every call.
    on_chip = packed(scales) if is_for_310p and calibration else scales
    return ChipMatrix(
        values=torch_npu.npu_format_cast(stored.to(torch_device), NZ),
        scales=on_chip.to(torch_device),
        rounding=rounding,
        is_for_310p=is_for_310p,
        host_scales=scales,
        calibration=calibration,
    )


def upload_rounding(
    calibration: Calibration, inputs: int, dtype: torch.dtype, torch_device: str
) -> Rounding:
    reciprocal, offset = (
        x.to(dtype).repeat(inputs).to(torch_device)
        for x in (1 / calibration.input_scale, calibration.input_offset)
    )
    return Rounding(reciprocal, offset, calibration.quant_bias.to(torch_device))
