"""Choosing scales. A real value is a stored one times its scale."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from bedplate_hpu.fp8.methods import Rule

FP8 = torch.float8_e4m3fn


class Format(NamedTuple):
    """FP8 on one generation of cards. torch's `finfo` says 448 for both."""

    largest: int
    aligned_exponents: range
    """The scales that the matrix engine applies for free, as powers of two."""


GAUDI2 = Format(240, range(-8, 5, 4))
GAUDI3 = Format(448, range(-55, 8))


def format_of(card: str) -> Format:
    return GAUDI2 if card.upper().startswith("GAUDI2") else GAUDI3


def scales_for(peaks: Tensor, rule: Rule, form: Format) -> Tensor:
    """Return the scale for each peak, rounded up as the rule says."""
    aligned = _powers(form.aligned_exponents)
    if rule.scale_value_type == "fixed_value":
        return torch.full_like(peaks, float(aligned[0]) if "hw" in rule.rounding_method else 1)
    # What was never above zero may be anything in use, so it gets no extreme scale.
    scales = (peaks / (form.largest * rule.backoff)).where(peaks > 0, 1).clamp(min=2**-100)
    if rule.rounding_method == "hw_aligned":
        return aligned[torch.bucketize(scales, aligned).clamp(max=len(aligned) - 1)]
    return scales.log2().ceil().exp2() if rule.rounding_method == "pow2" else scales


def weight_scales(weight: Tensor, rule: Rule, form: Format) -> Tensor:
    """Return the scales of a float32 matrix: `[1, 1]`, or `[outputs, 1]` by channel."""
    axes = 1 if rule.granularity == "pcs" else (0, 1)
    if rule.scale_value_type != "opt":
        return scales_for(weight.abs().amax(axes, keepdim=True), rule, form)
    # These are the candidates that Neural Compressor tries.
    exponents = range(-3, 5) if rule.granularity == "pcs" else range(-10, 10)
    tried = _powers(form.aligned_exponents if "hw" in rule.rounding_method else exponents)
    errors = [
        (encode(weight / x, form).float() * x - weight).square().sum(axes, keepdim=True)
        for x in tried
    ]
    return tried[torch.stack(errors).argmin(0)]


def encode(values: Tensor, form: Format) -> Tensor:
    return values.clamp(-form.largest, form.largest).to(FP8)


def _powers(exponents: range) -> Tensor:
    return torch.tensor([2.0**exponent for exponent in exponents])
