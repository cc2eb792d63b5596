"""Builds a `QuantizedMatrix` from checked codes and a grid of scales."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from bedplate.plugin import Plane, QuantizedMatrix
from bedplate_formats.quantized import words
from bedplate_formats.quantized.grid import Grid
from bedplate_formats.quantized.parts import FLOATS, INDICES, Parts, damaged

_LARGEST_BLOCK = 256
_EXPONENTS = ("U8", "F8_E8M0")
# The E2M1 floats are doubled and their scales halved, so that kernels for integers can take them.
_DOUBLED_E2M1 = tuple(float(sign * x) for sign in (1, -1) for x in (0, 1, 2, 3, 4, 6, 8, 12))


def read_scales(parts: Parts, suffix: str, shape: Sequence[int]) -> Tensor:
    """Return scales that are stored as floats."""
    return _finite(parts, suffix, parts.read(suffix, FLOATS, shape))


def read_powers(parts: Parts, suffix: str, shape: Sequence[int], bias: int = 127) -> Tensor:
    """Return scales that are stored as exponents of two, in bfloat16, which holds them all."""
    exponents = parts.read(suffix, _EXPONENTS, shape).view(torch.uint8)
    powers = _powers(bias).index_select(0, exponents.flatten().int())
    return _finite(parts, suffix, powers.view(exponents.shape))


def read_order(parts: Parts, suffix: str, grid: Grid) -> Tensor | None:
    """Return the inputs sorted by their groups in `g_idx`, or None if they are in that order."""
    inputs = grid.shape[-1]
    groups = parts.read(suffix, INDICES, (inputs,)).long()
    in_order = torch.arange(inputs, device="cpu") // grid.cell[1]
    if groups.equal(in_order):
        return None
    groups, order = groups.sort(stable=True)
    if not groups.equal(in_order):
        problem = f"does not put {grid.cell[1]} inputs in each of {grid.counts[-1]} groups"
        raise damaged(parts.require(suffix), problem)
    return order


def from_bytes(parts: Parts, grid: Grid, suffix: str, zeros: Tensor | None) -> QuantizedMatrix:
    """Return a matrix of int8 or FP8, whose scales have this suffix."""
    codes = parts.read("", ("I8", "F8_E4M3"), grid.shape)
    stored = parts.require(suffix)
    is_power = stored.dtype in _EXPONENTS and codes.is_floating_point()
    scales = (read_powers if is_power else read_scales)(parts, suffix, stored.shape)
    plane = Plane(data=codes.view(torch.uint8).reshape(-1, 1, grid.shape[-1]), bits=8)
    matrix = _cut([plane], _byte_levels(codes.dtype), grid, scales, zeros)
    if not codes.is_floating_point():
        return matrix
    return replace(matrix, extras=_input_scale(parts, len(plane.data)))


def by_channel(codes: Tensor, scales: Tensor, extras: Mapping[str, Tensor]) -> QuantizedMatrix:
    """Return a matrix of int8 that has a scale for each output."""
    plane = Plane(data=codes.view(torch.uint8)[:, None], bits=8)
    grid = Grid(tuple(codes.shape), (1, codes.shape[1]))
    return replace(_cut([plane], _byte_levels(codes.dtype), grid, scales, None), extras=extras)


def from_words(
    codes: Tensor, bits: int, grid: Grid, scales: Tensor, zeros: Tensor | None, order: Tensor | None
) -> QuantizedMatrix:
    """Return a matrix from codes in `[words, outputs]`. The zeros count from the middle code."""
    codes = words.align(codes, bits)
    if order is not None:
        codes = words.reorder(codes, words.field_bits(bits), order)
    matrix = _cut(words.planes(codes, bits), _centred_levels(bits), grid, scales, zeros)
    return matrix if order is None else replace(matrix, positions=order.argsort())


def from_awq(codes: Tensor, grid: Grid, scales: Tensor, zeros: Tensor) -> QuantizedMatrix:
    """Return a matrix from AWQ's three tensors, as they are stored."""
    plane = words.awq_plane(codes)
    return _cut([plane], _centred_levels(4), grid, scales.T, words.awq_zeros(zeros) - 8)


def from_mxfp4(parts: Parts, codes: Tensor, suffix: str, grid: Grid) -> QuantizedMatrix:
    """Return a matrix of E2M1 floats, two in a byte, whose exponents have this suffix."""
    scales = read_powers(parts, suffix, grid.counts, bias=128)
    plane = Plane(data=codes.reshape(-1, 1, grid.shape[-1] // 2), bits=4)
    return _cut([plane], _DOUBLED_E2M1, grid, scales, None)


def _cut(
    planes: Sequence[Plane],
    levels: tuple[float, ...],
    grid: Grid,
    scales: Tensor,
    zeros: Tensor | None,
) -> QuantizedMatrix:
    """Cut whole rows into the largest blocks that each lie within one cell of the grid."""
    *_, outputs, inputs = grid.shape
    size = math.gcd(grid.cell[1], inputs, _LARGEST_BLOCK)

    def spread(factor: Tensor) -> Tensor:
        factor = factor.reshape(-1, *grid.counts[-2:])
        for axis, count, repeats in (
            (2, inputs // size, grid.cell[1] // size),
            (1, outputs, grid.cell[0]),
        ):
            if repeats > 1 and factor.shape[axis] > 1:
                factor = factor.index_select(axis, torch.arange(count, device="cpu") // repeats)
        return factor.expand(-1, outputs, inputs // size).reshape(-1, inputs // size, 1)

    return QuantizedMatrix(
        planes=tuple(replace(x, data=x.data.view(len(x.data), inputs // size, -1)) for x in planes),
        levels=levels,
        scales=spread(scales),
        zeros=spread(zeros.to(torch.int8)) if zeros is not None and zeros.any() else None,
    )


def _input_scale(parts: Parts, num_rows: int) -> dict[str, Tensor]:
    """Return the static scale of a matrix's inputs, or those of a stack's, for each row."""
    inputs = replace(parts, stem=parts.name.removesuffix("weight"))
    stored, count = inputs.get("input_scale"), math.prod(parts.codes.shape[:-2])
    if stored is None or math.prod(stored.shape) not in (1, count):
        return {}
    scales = read_scales(inputs, "input_scale", stored.shape).float().flatten()
    return {"input_scale": scales.repeat_interleave(num_rows // len(scales))}


def _finite(parts: Parts, suffix: str, scales: Tensor) -> Tensor:
    if not scales.abs().amax().isfinite():
        raise damaged(parts.require(suffix), "holds a scale that is not finite")
    return scales


@cache
def _powers(bias: int) -> Tensor:
    powers = [2.0 ** (exponent - bias) for exponent in range(255)]
    return torch.tensor([*powers, math.nan], dtype=torch.bfloat16, device="cpu")


@cache
def _byte_levels(dtype: torch.dtype) -> tuple[float, ...]:
    return tuple(torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float().tolist())


@cache
def _centred_levels(bits: int) -> tuple[float, ...]:
    return tuple(float(code - (1 << bits - 1)) for code in range(1 << bits))
