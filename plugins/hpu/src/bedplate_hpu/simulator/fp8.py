"""`torch.ops.hpu`'s casts and product for FP8. A Gaudi 2 has no value above 240."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from bedplate_hpu.simulator.arithmetic import fused
from bedplate_testing.simulation import active_device, define_kernel, require

FP8 = torch.float8_e4m3fn


def largest_value() -> int:
    device = active_device()
    assert device
    return 240 if device.module.get_device_name() == "GAUDI2" else 448


def encode(x: Tensor) -> Tensor:
    return x.clamp(-largest_value(), largest_value()).to(FP8)


def decode(x: Tensor) -> Tensor:
    """On a Gaudi 2, the highest exponent stands for infinity and NaN."""
    values = x.float()
    return values.where(values.abs() <= largest_value(), torch.nan)


def _check_cast(
    input: Tensor,
    scale: Tensor | None = None,
    stochastic_rounding: bool = False,
    is_amax: bool = False,
    dtype: torch.dtype | None = None,
    scale_shape: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    require(input.dtype in (torch.bfloat16, torch.float32), f"Cannot cast {input.dtype} to FP8.")
    require(dtype == FP8, f"The stand-in casts only to {FP8}, not {dtype}.")
    if stochastic_rounding or is_amax or scale_shape:
        raise NotImplementedError("The stand-in's cast only scales and rounds to the nearest.")
    return input.new_empty(input.shape, dtype=FP8), input.new_empty(0, dtype=torch.float32)


def _cast(
    input: Tensor,
    scale: Tensor | None = None,
    stochastic_rounding: bool = False,
    is_amax: bool = False,
    dtype: torch.dtype | None = None,
    scale_shape: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    out, peak = _check_cast(input, scale, stochastic_rounding, is_amax, dtype, scale_shape)
    return out.copy_(encode(input.float() * (1 if scale is None else scale))), peak


def _check_uncast(input: Tensor, scale: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    require(input.dtype == FP8, f"cast_from_fp8 takes FP8, not {input.dtype}.")
    return input.new_empty(input.shape, dtype=out_dtype)


def _uncast(input: Tensor, scale: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    return decode(input) * (1 if scale is None else scale)


def _check_product(
    a: Tensor,
    trans_a: bool,
    b: Tensor,
    trans_b: bool,
    d: Tensor | None,
    out_dtype: torch.dtype,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    bias: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    if d is not None or accumulate or a.ndim != 2 or b.ndim != 2:
        raise NotImplementedError("The stand-in multiplies two matrices, and accumulates nothing.")
    require(a.dtype == b.dtype == FP8, "fp8_gemm_v2 takes two FP8 matrices.")
    rows, inner = a.shape[::-1] if trans_a else a.shape
    other, columns = b.shape[::-1] if trans_b else b.shape
    require(inner == other, "The shapes of fp8_gemm_v2's matrices do not match.")
    for scale, shape in (a_scale, (rows, 1)), (b_scale, (columns,)):
        fits = scale is None or scale.shape == shape or scale.numel() == 1
        require(fits, "A's scales are one or (tokens, 1), and B's are one or (outputs,).")
    require(bias is None or bias.dtype == out_dtype, "The bias must have the result's dtype.")
    return a.new_empty(rows, columns, dtype=out_dtype)


def _product(
    a: Tensor,
    trans_a: bool,
    b: Tensor,
    trans_b: bool,
    d: Tensor | None,
    out_dtype: torch.dtype,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    bias: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    sums = decode(a.T if trans_a else a) @ decode(b.T if trans_b else b)
    for scale in a_scale, b_scale:
        sums = sums if scale is None else sums * scale
    return sums if bias is None else sums + bias


define_kernel("hpu", _cast, predict=_check_cast, name="cast_to_fp8_v2")
fused(_check_uncast, _uncast, "cast_from_fp8")
fused(_check_product, _product, "fp8_gemm_v2")
