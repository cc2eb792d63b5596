"""W8A8 matrices on the host: int8 with a scale for each output, as ModelSlim publishes them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from bedplate.plugin import PortableWeight, QuantizedMatrix, QuantizedWeight, Split, WeightSpec

PUBLISHED, STATIC, DYNAMIC = "w8a8", "static-int8", "row-scaled"
"""The schemes of a ModelSlim checkpoint, and of the two kinds of matrix that are saved from it."""

_INT8 = torch.iinfo(torch.int8)


class Calibration(NamedTuple):
    """How a static matrix's inputs are rounded, and what is added to its sums."""

    input_scale: Tensor
    input_offset: Tensor
    quant_bias: Tensor
    """It includes the model's own bias."""
    is_sparse: bool

    def tensors(self, deq_scale: Tensor) -> dict[str, Tensor]:
        """Return copies, with the names and types that the vendor's compressor keeps."""
        tensors = {
            "input_scale": self.input_scale.clone(),
            "input_offset": self.input_offset.to(torch.int8),
            "deq_scale": packed(deq_scale),
            "quant_bias": self.quant_bias.clone(),
        }
        return tensors | {"sparse": torch.ones(1, dtype=torch.int8)} if self.is_sparse else tensors


class Matrix(NamedTuple):
    values: Tensor
    """int8, in the weight's shape."""
    scales: Tensor
    """Each output's, in float32. In a static matrix it includes `input_scale`."""
    calibration: Calibration | None
    """None if each token is rounded by its own peak."""

    def export(self) -> PortableWeight:
        if self.calibration is None:
            tensors = {"weight": self.values, "scales": self.scales.clone()}
            return PortableWeight(scheme=DYNAMIC, tensors=tensors)
        tensors = {"weight": self.values, **self.calibration.tensors(self.scales)}
        return PortableWeight(scheme=STATIC, tensors=tensors)

    def dequantise(self) -> Tensor:
        divisor = 1 if self.calibration is None else self.calibration.input_scale
        return self.values * (self.scales / divisor)[..., None]


def read_matrix(spec: WeightSpec, portable: PortableWeight, tensor_rank: int) -> Matrix | None:
    """Return None unless one product of integers can serve the whole weight."""
    stored = portable.tensors.get("weight")
    if portable.scheme == PUBLISHED:
        return _join(spec, QuantizedWeight.from_portable(portable, spec.shape), tensor_rank)
    if portable.scheme not in (STATIC, DYNAMIC) or stored is None or stored.dtype != torch.int8:
        return None
    values = portable.tensor("weight", "int8", *spec.shape)
    if portable.scheme == DYNAMIC:
        return Matrix(values, portable.tensor("scales", "float32", *spec.shape[:-1]).clone(), None)
    return Matrix(values, *read_calibration(spec, portable, tensor_rank))


def read_calibration(
    spec: WeightSpec, portable: PortableWeight, tensor_rank: int
) -> tuple[Tensor, Calibration]:
    """Undo `Calibration.tensors`."""
    outputs = spec.shape[0]
    calibration = Calibration(
        portable.tensor("input_scale", "float32", 1).clone(),
        portable.tensor("input_offset", "int8", 1).float(),
        _share_of_bias(portable.tensor("quant_bias", "int32", outputs), spec, tensor_rank),
        is_sparse="sparse" in portable.tensors,
    )
    return portable.tensor("deq_scale", "int64", outputs).int().view(torch.float32), calibration


def packed(scales: Tensor) -> Tensor:
    """Return float32 scales as the matrix unit reads them: their bits, in an int64's low half."""
    return scales.contiguous().view(torch.int32).long() & 0xFFFFFFFF


def _join(spec: WeightSpec, weight: QuantizedWeight, tensor_rank: int) -> Matrix | None:
    parts = [part for part in weight.parts if isinstance(part, QuantizedMatrix)]
    if len(parts) < len(weight.parts) or len({frozenset(part.extras) for part in parts}) > 1:
        return None
    values = torch.cat([_codes(part) for part in parts]).view(spec.shape)
    extras = {name: torch.cat([part.extras[name] for part in parts]) for name in parts[0].extras}
    if not extras:
        scales = torch.cat([part.scales[:, 0, 0].float() for part in parts])
        return Matrix(values, scales.view(spec.shape[:-1]), None)
    if len(spec.shape) != 2 or not _has_one_rounding(extras):
        return None
    calibration = Calibration(
        extras["input_scale"][:1].clone(),
        extras["input_offset"][:1].clone(),
        _share_of_bias(extras["quant_bias"], spec, tensor_rank),
        is_sparse="sparse" in extras,
    )
    return Matrix(values, extras["deq_scale"], calibration)


def _codes(part: QuantizedMatrix) -> Tensor:
    codes = part.planes[0].data.flatten(1).view(torch.int8)
    return codes if part.positions is None else codes[:, part.positions]


def _has_one_rounding(extras: Mapping[str, Tensor]) -> bool:
    """One rounded input serves all the outputs. The kernels take its factors in 16 bits."""
    scales, offsets = extras["input_scale"], extras["input_offset"]
    whole_offset = offsets[0].round().clamp(_INT8.min, _INT8.max)
    is_one = (scales == scales[0]).all() and (offsets == whole_offset).all()
    return bool(is_one and (1 / scales[0]).half().isfinite())


def _share_of_bias(quant_bias: Tensor, spec: WeightSpec, tensor_rank: int) -> Tensor:
    """The outputs of a matrix that is cut by its inputs are summed, so one rank adds the bias."""
    is_summed = isinstance(spec.sharding, Split) and spec.sharding.axis == 1
    return torch.zeros_like(quant_bias) if is_summed and tensor_rank else quant_bias.clone()
