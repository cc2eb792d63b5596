"""The vendor's norm, SwiGLU and rotary calls, and the product that warms ATB up.

Each call checks its operands, then launches a kernel that computes in float32.
"""

from __future__ import annotations

import torch
from torch import Tensor

from bedplate_ascend.simulator.chip import active_chip
from bedplate_ascend.simulator.operands import FLOATS, HALVES, expect
from bedplate_testing.simulation import define_kernel, require


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    expect("input", input, FLOATS)
    expect("gamma", gamma, input.dtype, input.shape[-1:])
    normed = input.new_empty(input.shape)
    rstd = input.new_empty((*input.shape[:-1], 1), dtype=torch.float32)
    _launch_norm(input, gamma, epsilon, normed, rstd)
    return normed, rstd


def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    expect("x1", x1, FLOATS)
    expect("x2", x2, x1.dtype, x1.shape)
    total = x1 + x2
    return *npu_rms_norm(total, gamma, epsilon), total


def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    expect("input", input, FLOATS)
    multiple = 32 if active_chip().is_310p else 2
    width = input.shape[dim]
    require(width % multiple == 0, f"SwiGLU needs a width that divides by {multiple}, not {width}.")
    gate, up = input.chunk(2, dim)
    out = input.new_empty(gate.shape)
    _launch_swiglu(gate, up, out)
    return out


def npu_apply_rotary_pos_emb(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    layout: str = "BSND",
    rotary_mode: str = "half",
) -> tuple[Tensor, Tensor]:
    require(layout == "BSND", "Rotary takes only the layout BSND.")
    require(rotary_mode in ("half", "interleave"), f"Rotary has no mode {rotary_mode!r}.")
    expect("query", query, FLOATS, [None] * 4)
    batch, tokens, _, head_size = query.shape
    require(head_size in (64, 128), f"Rotary needs a head size of 64 or 128, not {head_size}.")
    expect("key", key, query.dtype, [batch, tokens, None, head_size])
    expect("cos", cos, query.dtype, [batch, tokens, 1, head_size])
    expect("sin", sin, query.dtype, cos.shape)
    _launch_rotation([query, key], cos, sin, rotary_mode == "half")
    return query, key


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox_style: bool,
) -> None:
    expect("positions", positions, (torch.int32, torch.int64), [None])
    expect("query", query, HALVES, [len(positions), None], contiguous=True)
    expect("key", key, query.dtype, [len(positions), None], contiguous=True)
    expect("cos_sin_cache", cos_sin_cache, query.dtype, [None, head_size])
    chip = active_chip()
    if chip.first_rotary_table is None:
        chip.first_rotary_table = cos_sin_cache.clone()
    cos, sin = (
        half.repeat(1, 1, 2) if is_neox_style else half.repeat_interleave(2, dim=-1)
        for half in chip.first_rotary_table[positions, None].chunk(2, dim=-1)
    )
    parts = [heads.view(len(heads), -1, head_size) for heads in (query, key)]
    _launch_rotation(parts, cos, sin, is_neox_style)


def matmul_add_fp32(x: Tensor, weight: Tensor, C: Tensor) -> None:  # noqa: N803
    """Add `x.T @ weight` to `C`."""
    require(not active_chip().is_310p, "LinearOperation CreateOperation failed! No such 310P op.")
    expect("x", x, HALVES, [None, None])
    expect("weight", weight, x.dtype, [len(x), None])
    expect("C", C, torch.float32, [x.shape[1], weight.shape[1]], contiguous=True)
    C.addmm_(x.float().T, weight.float())


def _norm(x: Tensor, gamma: Tensor, epsilon: float, normed: Tensor, rstd: Tensor) -> None:
    rstd.copy_((x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt())
    normed.copy_(x.float() * rstd * gamma.float())


def _swiglu(gate: Tensor, up: Tensor, out: Tensor) -> None:
    out.copy_(gate.float() * gate.float().sigmoid() * up.float())


def _rotate(parts: list[Tensor], cos: Tensor, sin: Tensor, pairs_halves: bool) -> None:
    """Feature i pairs with feature i + size / 2, or else with its neighbour."""
    sizes, axis = ((2, -1), -2) if pairs_halves else ((-1, 2), -1)
    for heads in parts:
        x = heads.float()
        first, second = torch.unflatten(x, -1, sizes).unbind(axis)
        turned = torch.stack((-second, first), axis).flatten(-2)
        heads.copy_(x * cos.float() + turned * sin.float())


_launch_norm = define_kernel("npu", _norm, writes=["normed", "rstd"])
_launch_swiglu = define_kernel("npu", _swiglu, writes=["out"])
_launch_rotation = define_kernel("npu", _rotate, writes=["parts"])
