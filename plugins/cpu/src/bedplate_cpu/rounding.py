"""Rounding a matrix so that its products with given inputs change least.

This is GPTQ, in the form that QuIP calls LDLQ: columns are rounded in turn, and each first takes up
what it can of the errors so far.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from bedplate_cpu import _native

BLOCK = 64
"""Inputs that are rotated together."""

_DAMPING = 0.1
"""The share of their mean that is added to the inputs' variances, for inputs not yet seen."""
_LOUDEST_TOKEN = 3
"""In typical lengths. A first token's inputs may be a thousand, and would decide everything."""
_PANEL = 512


class Rounded(NamedTuple):
    codes: Tensor
    """uint8, `[outputs, padded inputs]`."""
    scales: Tensor


def round_calibrated(weight: Tensor, input_scales: Tensor, inputs: Tensor, bits: int) -> Rounded:
    """`weight` is `[outputs, features]`, and `inputs` is `[tokens, features]`."""
    rotated = rotate(weight.float() / input_scales)
    scales = _choose_scales(rotated, bits)
    moments = _second_moments(inputs, input_scales)
    # The inputs that matter most are rounded first, while all the others can make up for them.
    order = moments.diagonal().argsort(stable=True)
    feedback = torch.linalg.cholesky(moments[order][:, order])
    feedback /= feedback.diagonal().clone()
    columns = (rotated / scales[:, None]).T[order]
    codes = _round_in_turn(columns, feedback, bits)[order.argsort()]
    return Rounded(codes.T.contiguous(), scales / BLOCK)


def rotate(x: Tensor) -> Tensor:
    """Pad the rows to whole blocks, and multiply each block by the Hadamard matrix."""
    if missing := -x.shape[1] % BLOCK:
        x = torch.nn.functional.pad(x, (0, missing))
    return (x.reshape(-1, BLOCK) @ _hadamard()).view(x.shape)


@cache
def _hadamard() -> Tensor:
    signs = [[(-1.0) ** (i & j).bit_count() for j in range(BLOCK)] for i in range(BLOCK)]
    return torch.tensor(signs, dtype=torch.float32)


def _choose_scales(rotated: Tensor, bits: int) -> Tensor:
    """Return each row's scale, by the rule of `choose_scale` in `native/kernels/low_bits.h`."""
    levels, deviation = _native.levels_of(bits)
    sizes, coarsening = rotated.abs(), rotated.shape[1] / 4 ** (bits + 1)
    tops = (rotated.square().mean(dim=1).sqrt() * max(levels) / deviation).clamp(min=1e-18)
    for _ in range(4):
        is_clipped = sizes > tops[:, None]
        balanced = (sizes * is_clipped).sum(dim=1) / (is_clipped.sum(dim=1) + coarsening)
        tops = torch.where(balanced > 1.05 * tops, balanced, tops)
    return tops / max(levels)


def _second_moments(inputs: Tensor, input_scales: Tensor) -> Tensor:
    """Return the damped second moments of the inputs, as the kernels meet them."""
    x = inputs * input_scales
    lengths = x.norm(dim=1, keepdim=True).clamp(min=1e-30)
    typical = lengths.median()
    x *= (_LOUDEST_TOKEN * typical).clamp(max=lengths) / lengths / typical
    size = x.shape[1]
    moments = x.new_empty(size, size)
    for start in range(0, size, _PANEL):  # It is symmetric, so half of the products will do.
        panel = x[:, start : start + _PANEL].T @ x[:, start:]
        moments[start : start + _PANEL, start:] = panel
        moments[start:, start : start + _PANEL] = panel.T
    moments = rotate(rotate(moments).T)
    moments.diagonal().add_(_DAMPING * moments.diagonal().mean() + 1e-20)
    return moments


def _round_in_turn(columns: Tensor, feedback: Tensor, bits: int) -> Tensor:
    """Return the codes of `[inputs, outputs]`, from the last input to the first."""
    levels = torch.tensor(_native.levels_of(bits)[0], dtype=torch.float32)
    halves = torch.arange(256) / 2 - 63.75
    nearest = (halves[:, None] - levels).abs().argmin(dim=1)
    level_of_half = levels[nearest]
    errors, chosen = torch.zeros_like(columns), torch.empty(columns.shape, dtype=torch.uint8)
    for end in range(len(columns), 0, -BLOCK):
        block = slice(end - BLOCK, end)
        targets = torch.addmm(columns[block], feedback[end:, block].T, errors[end:]) * 2 + 128
        within = 2 * feedback[block, block].T.contiguous()
        own, values, places = errors[block], columns[block], chosen[block]
        for i in reversed(range(BLOCK)):
            half = targets[i].addmv_(own[i + 1 :].T, within[i, i + 1 :]).clamp_(0, 255).int()
            torch.sub(values[i], level_of_half.index_select(0, half), out=own[i])
            places[i] = half
    return nearest.to(torch.uint8)[chosen.int()]
