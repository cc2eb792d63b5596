"""An FP8 weight: made from floats or from a checkpoint's codes, exported, and multiplied."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bedplate.plugin import (
    ModelError,
    PortableWeight,
    QuantizedMatrix,
    QuantizedWeight,
    WeightSpec,
)
from bedplate_hpu.fp8.methods import Rule
from bedplate_hpu.fp8.plan import Choice
from bedplate_hpu.fp8.scales import FP8, GAUDI3, Format, encode, weight_scales

PUBLISHED = "fp8"
SAVED = "scaled-e4m3"


class Fp8Weight(NamedTuple):
    """Its scales are tensors, so that layers that differ only in those share a graph."""

    values: Tensor
    """`[outputs, inputs]`, or a stack of those."""
    scales: Tensor
    """float32: for each matrix, one or `[outputs]`."""
    input_scales: Tensor | None
    """float32: one, or one for each expert. None if each token has its own."""
    largest: int
    rounds_scales: bool = False
    """Whether a token's scale is a power of two."""

    def to(self, torch_device: str) -> Fp8Weight:
        values, scales, inputs = (
            None if x is None else x.contiguous().to(torch_device, copy=True) for x in self[:3]
        )
        assert values is not None
        assert scales is not None
        return self._replace(values=values, scales=scales, input_scales=inputs)


def quantise(weight: Tensor, choice: Choice, form: Format) -> Fp8Weight:
    """Return a host weight."""
    codes, scales = _round(weight, choice.method.weight, form)
    rounds_scales = choice.method.activation.rounding_method != "identity"
    return Fp8Weight(codes, scales, choice.input_scales, form.largest, rounds_scales)


def from_published(
    portable: PortableWeight, spec: WeightSpec, form: Format, *, halves: bool
) -> Fp8Weight | None:
    """Return a host weight, or None unless all of it is in E4M3."""
    stored = QuantizedWeight.from_portable(portable, spec.shape)
    parts = [x for x in stored.parts if isinstance(x, QuantizedMatrix) and _is_e4m3(x)]
    if len(parts) < len(stored.parts):
        return None
    if all(x.positions is None and (x.scales == x.scales[:, :1]).all() for x in parts):
        codes = torch.cat([x.planes[0].data.flatten(1) for x in parts]).view(FP8).view(spec.shape)
        scales = torch.cat([x.scales[:, 0, 0].float() for x in parts]).view(spec.shape[:-1])
    else:  # The matrix engine has no scale for a block.
        values = stored.values().view(spec.shape)
        codes, scales = _round(values, Rule(granularity="pcs"), GAUDI3 if halves else form)
    weight = Fp8Weight(codes, _shared(scales), _input_scales(parts, spec), form.largest)
    if form.largest < GAUDI3.largest and halves:
        return _halved(weight)
    if codes.float().abs().max() > form.largest:
        raise ModelError(
            f"{spec.name} has FP8 values above {form.largest}, where this card's range ends. "
            "Leave hpu.halve_fp8 on, and unset VLLM_SCALE_ADJUSTMENT."
        )
    return weight


def export(weight: Fp8Weight) -> PortableWeight:
    tensors = {
        "weight": weight.values.cpu().view(torch.uint8),
        "scales": weight.scales.cpu(),
        "format": torch.tensor([weight.largest, weight.rounds_scales]),
    }
    if weight.input_scales is not None:
        tensors["input_scales"] = weight.input_scales.cpu()
    return PortableWeight(scheme=SAVED, tensors=tensors)


def from_saved(portable: PortableWeight, spec: WeightSpec, form: Format) -> Fp8Weight:
    """Return a host weight. One from a Gaudi 3 is halved for a Gaudi 2."""
    *stack, outputs, _ = spec.shape
    codes = portable.tensor("weight", "uint8", *spec.shape).view(FP8)
    is_shared = portable.tensors.get("scales", codes).shape[-1:] == (1,)
    scales = portable.tensor("scales", "float32", *stack, 1 if is_shared else outputs)
    largest, rounds_scales = portable.tensor("format", "int64", 2).tolist()
    inputs = None
    if "input_scales" in portable.tensors:
        inputs = portable.tensor("input_scales", "float32", _num_input_scales(spec))
    weight = Fp8Weight(codes, scales, inputs, min(largest, form.largest), bool(rounds_scales))
    return _halved(weight) if largest > form.largest else weight


def dequantise(weight: Fp8Weight) -> Tensor:
    return weight.values.float() * weight.scales[..., None]


def round_inputs(x: Tensor, weight: Fp8Weight, *, is_static: bool) -> tuple[Tensor, Tensor]:
    """Return tokens in FP8, and their one scale or each one's."""
    if is_static and weight.input_scales is not None:
        scales = weight.input_scales
    else:
        scales = (x.abs().amax(dim=1, keepdim=True).float() + 1e-8) / weight.largest
        scales = scales.log2().ceil().exp2() if weight.rounds_scales else scales
    return torch.ops.hpu.cast_to_fp8_v2(x, 1 / scales, False, False, FP8)[0], scales


def multiply(x: Tensor, weight: Fp8Weight, bias: Tensor | None) -> Tensor:
    codes, scales = round_inputs(x, weight, is_static=True)
    # It wants the plain scales, whatever its arguments are called.
    product: Tensor = torch.ops.hpu.fp8_gemm_v2(
        codes, False, weight.values, True, None, x.dtype, scales, weight.scales, bias, False
    )
    return product


def _round(weight: Tensor, rule: Rule, form: Format) -> tuple[Tensor, Tensor]:
    """One matrix at a time, since a stack in float32 may be gigabytes."""
    codes, scales = torch.empty(weight.shape, dtype=FP8), []
    shape = (-1, *weight.shape[-2:])
    for matrix, rounded in zip(weight.reshape(shape), codes.view(shape), strict=True):
        scales.append(weight_scales(matrix.float(), rule, form))
        rounded.copy_(encode(matrix / scales[-1], form))
    return codes, torch.stack(scales).view(*weight.shape[:-2], -1)


def _halved(weight: Fp8Weight) -> Fp8Weight:
    inputs = weight.input_scales
    return weight._replace(
        values=(weight.values.half() / 2).to(FP8),
        scales=2 * weight.scales,
        input_scales=None if inputs is None else 2 * inputs,
    )


def _is_e4m3(matrix: QuantizedMatrix) -> bool:
    return matrix.bits == 8 and matrix.levels[126] == GAUDI3.largest and len(matrix.factors) == 1


def _shared(scales: Tensor) -> Tensor:
    return scales[..., :1] if (scales == scales[..., :1]).all() else scales


def _num_input_scales(spec: WeightSpec) -> int:
    """All experts read the same tokens, but each has its own inner ones."""
    return spec.shape[0] if spec.name.endswith("experts_down") else 1


def _input_scales(parts: Sequence[QuantizedMatrix], spec: WeightSpec) -> Tensor | None:
    if any("input_scale" not in part.extras for part in parts):
        return None
    by_row = torch.cat([part.extras["input_scale"] for part in parts])
    scales = by_row.view(_num_input_scales(spec), -1).amax(dim=1)
    return scales if (scales > 0).all() else None
