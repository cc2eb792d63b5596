"""The ops that put weights on the card, in bfloat16 or in FP8, and take them off."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from bedplate.plugin import Config, Ops, PortableWeight, Weight, WeightSpec
from bedplate_hpu.device import HpuDevice
from bedplate_hpu.errors import explaining_memory
from bedplate_hpu.fp8 import weights
from bedplate_hpu.fp8.modules import module_of
from bedplate_hpu.fp8.plan import Fp8Plan
from bedplate_hpu.fp8.recorder import Recorder
from bedplate_hpu.fp8.weights import Fp8Weight
from bedplate_hpu.variables import read_options

_UNQUANTISED = "kept-bfloat16"
"""A weight that a recipe left out, and that a load without that recipe must leave out too."""


class PackingOps(Ops):
    def __init__(self, fallback: Ops, config: Config, device: HpuDevice) -> None:
        super().__init__(fallback)
        self._config, self._torch_device = config, device.torch_device
        self._halves = read_options(config).halve_fp8
        self._plan = Fp8Plan(config, device.card)
        self._in_fp8: dict[str, bool] = {}
        """For each FP8 weight, whether the scales of its inputs are static."""
        given = self._plan.quant_config
        is_measuring = given and given.recipe.mode == "measure"
        self.recorder = Recorder(config, given) if given and is_measuring else None
        if config.settings.quantization or config.scheme == weights.PUBLISHED:
            device.prepare_for_fp8()

    def describe(self) -> Mapping[str, str]:
        if self.recorder:
            return {"FP8": f"measuring, into {self.recorder.path}"}
        count, num_static = len(self._in_fp8), sum(self._in_fp8.values())
        fact = f"{count} weights up to {self._plan.format.largest}; {num_static} have static scales"
        return {"FP8": fact} if count else {}

    def pack(self, spec: WeightSpec, tensor: Tensor) -> Any:
        if choice := self._plan.choose(spec):
            return self._upload(spec, weights.quantise(tensor, choice, self._plan.format))
        with _explaining(spec):
            return self.fallback.pack(spec, tensor)

    def unpack(self, weight: Weight) -> Tensor:
        if isinstance(weight.data, Fp8Weight):
            return weights.dequantise(weight.data.to("cpu"))
        return self.fallback.unpack(weight)

    def export(self, weight: Weight) -> PortableWeight | None:
        if isinstance(weight.data, Fp8Weight):
            return weights.export(weight.data)
        if self._config.settings.quantization and module_of(weight.spec, self._config):
            return PortableWeight(scheme=_UNQUANTISED, tensors={"weight": self.unpack(weight)})
        return None

    def adopt(self, spec: WeightSpec, portable: PortableWeight) -> Any | None:
        form = self._plan.format
        if portable.scheme == _UNQUANTISED:
            with _explaining(spec):
                return self.fallback.pack(spec, portable.tensor("weight", "bfloat16", *spec.shape))
        if portable.scheme == weights.SAVED:
            return self._upload(spec, weights.from_saved(portable, spec, form))
        if portable.scheme != weights.PUBLISHED or not module_of(spec, self._config):
            return None
        if self._plan.quant_config and not self.recorder:  # Its recipe chooses the scales anew.
            return None
        published = weights.from_published(portable, spec, form, halves=self._halves)
        return published and self._upload(spec, published)

    def _upload(self, spec: WeightSpec, weight: Fp8Weight) -> Fp8Weight:
        self._in_fp8[spec.name] = weight.input_scales is not None
        with _explaining(spec):
            return weight.to(self._torch_device)


def find_recorder(ops: Ops) -> Recorder | None:
    """Return the device's own, from beneath the ops of any add-ons."""
    while not isinstance(ops, PackingOps):
        ops = ops.fallback
    return ops.recorder


def _explaining(spec: WeightSpec) -> AbstractContextManager[None]:
    return explaining_memory(f"for the weight {spec.name}", "Use fp8, or a smaller model.")
