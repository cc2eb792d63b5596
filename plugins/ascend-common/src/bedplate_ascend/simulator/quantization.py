"""The vendor's W8A8 calls, in the forms that are known to work on each chip."""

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


def npu_dynamic_quant(input: Tensor) -> tuple[Tensor, Tensor]:
    require(not active_chip().is_310p, "The 310P does not support npu_dynamic_quant.")
    expect("input", input, HALVES, [None, None])
    out = input.new_empty(input.shape, dtype=torch.int8)
    scales = input.new_empty(len(input), dtype=torch.float32)
    _launch_dynamic(input, out, scales)
    return out, scales


def npu_quant_grouped_matmul_dequant(
    *,
    x: Tensor,
    quantized_weight: Tensor,
    weight_scale: Tensor,
    group_list: Tensor,
    quant_mode: str = "pertoken",
) -> Tensor:
    require(active_chip().is_310p, "Only a 310P has npu_quant_grouped_matmul_dequant.")
    if quant_mode != "pertoken":
        raise NotImplementedError("The stand-in's grouped product scales each token by itself.")
    expect("x", x, torch.float16, [None, None])
    shape = [None, None, x.shape[1]]
    expect("quantized_weight", quantized_weight, torch.int8, shape, stored=Format.FRACTAL_NZ)
    expect("weight_scale", weight_scale, torch.float32, quantized_weight.shape[:2])
    expect("group_list", group_list, torch.int64, [len(quantized_weight)])
    out = x.new_empty(len(x), quantized_weight.shape[1])
    _launch_groups(x, quantized_weight, weight_scale, group_list, out)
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
    require(x1.shape[1] <= 65535, f"{x1.shape[1]} inputs exceed the limit of 65535.")
    stored = Format.FRACTAL_NZ if is_310p else get_npu_format(x2)
    expect("x2", x2, torch.int8, [x1.shape[1], None], stored=stored)
    require(x2.T.is_contiguous() or not is_310p, "x2 must be a transposed [N, K] weight.")
    is_packable = pertoken_scale is None and output_dtype != torch.bfloat16
    scale_types = (torch.float32, torch.int64) if is_packable else torch.float32
    expect("scale", scale, scale_types, x2.shape[1:], contiguous=True)
    if bias is not None:
        expect("bias", bias, torch.int32, x2.shape[1:])
    if pertoken_scale is not None:
        require(not is_310p, "The 310P does not support pertoken_scale.")
        expect("pertoken_scale", pertoken_scale, torch.float32, [len(x1)])
    require(output_dtype in (None, torch.int8, *HALVES), f"No output_dtype {output_dtype}.")
    out = x1.new_empty((len(x1), x2.shape[1]), dtype=output_dtype or torch.int8)
    _launch_product(x1, x2, scale, pertoken_scale, bias, out)
    return out


def quantize(x: Tensor, scales: Tensor, zero_points: Tensor | None, out: Tensor) -> None:
    scaled = x.float() * scales.float()
    out.copy_(_saturate(scaled if zero_points is None else scaled + zero_points.float()))


def quantize_tokens(x: Tensor, out: Tensor, scales: Tensor) -> None:
    scales.copy_(x.float().abs().amax(1) / 127)
    out.copy_(_saturate((x.float() / scales[:, None]).nan_to_num()))


def _grouped_product(x: Tensor, weights: Tensor, scales: Tensor, ends: Tensor, out: Tensor) -> None:
    bounds = [0, *ends.tolist()]
    require(bounds == sorted(bounds) and bounds[-1] == len(x), "group_list must be running totals.")
    integers, token_scales = torch.empty(x.shape, dtype=torch.int8), torch.empty(len(x))
    quantize_tokens(x, integers, token_scales)
    for weight, scale, rows in zip(weights, scales, map(slice, bounds, bounds[1:]), strict=True):
        multiply_integers(integers[rows], weight.T, scale, token_scales[rows], None, out[rows])


def multiply_integers(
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
    sums = x1.double() @ x2.double()
    result = (sums if bias is None else sums + bias) * scale
    if pertoken_scale is not None:
        result *= pertoken_scale[:, None]
    out.copy_(_saturate(result) if out.dtype == torch.int8 else result)


def _saturate(values: Tensor) -> Tensor:
    return values.round().clamp(-128, 127)


_launch_quantization = define_kernel("npu", quantize, writes=["out"])
_launch_dynamic = define_kernel("npu", quantize_tokens, writes=["out", "scales"])
_launch_product = define_kernel("npu", multiply_integers, writes=["out"])
_launch_groups = define_kernel("npu", _grouped_product, writes=["out"])
