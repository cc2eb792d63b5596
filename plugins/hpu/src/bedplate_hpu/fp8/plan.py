"""Which parts of a model become FP8, and with what scales for their inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bedplate.plugin import Config, SettingsError, WeightSpec
from bedplate_hpu.fp8.methods import Method, Rule
from bedplate_hpu.fp8.modules import Module, cache_modules, module_of
from bedplate_hpu.fp8.scales import GAUDI2, format_of, scales_for
from bedplate_hpu.slots import Scaling
from bedplate_hpu.variables import read_options

_WITHOUT_A_RECIPE = Method(weight=Rule(granularity="pcs"), activation=Rule(granularity="pcs"))


class Choice(NamedTuple):
    method: Method
    input_scales: Tensor | None = None
    """One, or one for each expert. None if each token has its own."""


def cache_scaling(config: Config, layer: int) -> Scaling:
    """Return "none" for a layer whose keys and values stay in bfloat16."""
    if config.kv_cache_dtype != "fp8":
        return "none"
    options = read_options(config)
    if options.quant_config is None:
        return "dynamic"
    recipe, modules = options.quant_config.recipe, cache_modules(layer, config)
    if not all(map(recipe.covers, modules)):
        return "none"
    if options.dynamic_kv_scales or recipe.dynamic_quantization:
        return "dynamic"
    nodes = options.quant_config.nodes_of(config)
    is_unmeasured = recipe.needs_measurements and any(x.name not in nodes for x in modules)
    return "none" if is_unmeasured and recipe.ignore_modules_wo_measures else "static"


class Fp8Plan:
    def __init__(self, config: Config, card: str) -> None:
        self._config = config
        self.quant_config = given = read_options(config).quant_config
        self._nodes = given.nodes_of(config) if given else {}
        is_for_gaudi2 = given and given.recipe.device_for_scales == "gaudi2"
        self.format = GAUDI2 if is_for_gaudi2 else format_of(card)

    def choose(self, spec: WeightSpec) -> Choice | None:
        """Return None for a weight that is not to be quantised."""
        module = module_of(spec, self._config)
        if module is None or self._config.settings.quantization is None:
            return None
        if self.quant_config is None:
            return None if spec.role == "head" else Choice(_WITHOUT_A_RECIPE)
        recipe = self.quant_config.recipe
        if not recipe.covers(module):
            return None
        method = recipe.scale_method.of(*module)
        if recipe.dynamic_quantization:
            return Choice(method)
        num_experts = spec.shape[0] if spec.name.endswith("experts_down") else None
        scales = self._input_scales(module, num_experts)
        return None if scales is None else Choice(method, scales)

    def cache_scales(self, layer: int) -> Sequence[float] | None:
        """Return the scales of a layer's keys and values, if they are static."""
        if cache_scaling(self._config, layer) != "static":
            return None
        scales = (self._input_scales(module) for module in cache_modules(layer, self._config))
        return [1 if each is None else float(each) for each in scales]

    def _input_scales(self, module: Module, num_experts: int | None = None) -> Tensor | None:
        assert self.quant_config
        recipe = self.quant_config.recipe
        node = next(filter(None, map(self._nodes.get, module.names)), None)
        rule, count = recipe.scale_method.of(*module).activation, num_experts or 1
        if rule.scale_value_type == "fixed_value":
            return scales_for(torch.ones(count), rule, self.format)
        peaks = (node.outputs[1:] if num_experts else node.inputs[:1]) if node else ()
        if len(peaks) == count and all(0 <= peak < math.inf for peak in peaks):
            return scales_for(torch.tensor(peaks), rule, self.format)
        if recipe.ignore_modules_wo_measures:
            return None
        raise SettingsError(
            f"{self.quant_config.file_of(self._config)} has no measurement of {module.name} that "
            f"fits this model. Measure again, or put it on the blocklist in "
            f"{self.quant_config.path}."
        )
