"""The vendor's W8A8 calls, in the forms that are known to work on a 310P."""

from __future__ import annotations

import torch
from torch import Tensor

from bedplate_ascend.simulator.chip import active_chip
from bedplate_ascend.simulator.formats import Format, get_npu_format
from bedplate_ascend.simulator.operands import FLOATS, HALVES, expect
from bedplate_testing.simulation import define_kernel, require


def npu_quantize(
    input: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: torch.dtype,
    axis: int = 1,
    div_mode: bool = True,
) -> Tensor:
    if (dtype, axis, div_mode) != (torch.qint8, -1, False):
        raise NotImplementedError("The stand-in quantises only with torch.qint8, -1, False.")
    expect("input", input, torch.float16 if active_chip().is_310p else FLOATS)
    expect("scales", scales, input.dtype, input.shape[-1:])
    if zero_points is not None:
        expect("zero_points", zero_points, input.dtype, scales.shape)
    out = input.new_empty(input.shape, dtype=torch.int8)
    _launch_quantization(input, scales, zero_points, out)
    return out


def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    is_310p = active_chip().is_310p
    if offset is not None:
        raise NotImplementedError("The stand-in's npu_quant_matmul has no offset.")
    expect("x1", x1, torch.int8, [None, None])
    stored = Format.FRACTAL_NZ if is_310p else get_npu_format(x2)
    expect("x2", x2, torch.int8, [x1.shape[1], None], stored=stored)
    require(x2.T.is_contiguous() or not is_310p, "x2 must be a transposed [N, K] weight.")
    expect("scale", scale, (torch.float32, torch.int64), x2.shape[1:], contiguous=True)
    if bias is not None:
        expect("bias", bias, torch.int32, x2.shape[1:])
    if pertoken_scale is not None:
        require(not is_310p, "The 310P does not support pertoken_scale.")
        expect("pertoken_scale", pertoken_scale, torch.float32, [len(x1)])
    require(output_dtype in (None, torch.int8, *HALVES), f"No output_dtype {output_dtype}.")
    out = x1.new_empty((len(x1), x2.shape[1]), dtype=output_dtype or torch.int8)
    _launch_product(x1, x2, scale, pertoken_scale, bias, out)
    return out


def _quantize(x: Tensor, scales: Tensor, zero_points: Tensor | None, out: Tensor) -> None:
    scaled = x.float() * scales.float()
    out.copy_(_saturate(scaled if zero_points is None else scaled + zero_points.float()))


def _quantized_product(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    pertoken_scale: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    if scale.dtype == torch.int64:
        # The low half of each holds the bits of a float32.
        scale = scale.view(torch.float32)[::2]
    sums = x1.float() @ x2.float()
    result = (sums if bias is None else sums + bias) * scale
    if pertoken_scale is not None:
        result *= pertoken_scale[:, None]
    out.copy_(_saturate(result) if out.dtype == torch.int8 else result)


def _saturate(values: Tensor) -> Tensor:
    return values.round().clamp(-128, 127)


_launch_quantization = define_kernel("npu", _quantize, writes=["out"])
_launch_product = define_kernel("npu", _quantized_product, writes=["out"])
