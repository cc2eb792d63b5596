"""Which layers and heads a rank gets."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from bedplate.models.shares.cuts import find_cut
from bedplate.plugin import (
    Config,
    LayerSpec,
    Model,
    Placement,
    SettingsError,
    UnsupportedError,
)

_COUNTS_OF_HEADS = ("num_heads", "num_kv_heads", "num_groups")


def check_division(model_class: type[Model], config: Config) -> None:
    model = config.model
    size, stages = config.settings.tensor_parallel_size, config.settings.pipeline_parallel_size
    if size * stages > 1 and not model_class.is_divisible:
        raise UnsupportedError(
            f"The plugin's class for {model.architecture} cannot be divided among ranks. "
            "Leave out tensor_parallel_size and pipeline_parallel_size."
        )
    if stages > len(model.layers):
        raise SettingsError(
            f"pipeline_parallel_size is {stages}, but this model has only {len(model.layers)} "
            "layers. Set it to that or less."
        )
    if size == 1:
        return
    cuts = (find_cut(weight, model) for weight in model_class.weight_specs(config))
    units = dict.fromkeys(section.units for cut in cuts if cut for section in cut.sections)
    if misfit := next((each for each in units if not each.suit(size)), None):
        most = min(each.number for each in units if not each.may_repeat)
        fitting = [n for n in range(1, most + 1) if all(each.suit(n) for each in units)]
        raise SettingsError(
            f"tensor_parallel_size is {size}, which does not divide this model's {misfit.number} "
            f"{misfit.noun}. Choose from: {', '.join(map(str, fitting))}."
        )


def config_of_rank(config: Config, placement: Placement) -> Config:
    config, whole = replace(config, placement=placement), config.model
    size, stages = config.settings.tensor_parallel_size, config.settings.pipeline_parallel_size
    if size * stages == 1:
        return config
    experts = whole.experts
    share = replace(
        whole,
        vocab_size=-(-whole.vocab_size // size),
        intermediate_size=whole.intermediate_size // size,
        layers=tuple(_divided(whole.layers[index], size) for index in layer_range(config)),
        experts=experts and replace(experts, intermediate_size=experts.intermediate_size // size),
        share_of=whole,
        feeds_stage=placement.pipeline_rank < stages - 1,
    )
    return replace(config, model=share)


def whole_config(config: Config) -> Config:
    return replace(config, model=config.model.whole)


def rank_in_replica(config: Config) -> int:
    placement = config.placement
    return placement.pipeline_rank * config.settings.tensor_parallel_size + placement.tensor_rank


def layer_range(config: Config) -> range:
    """Where they do not divide evenly, the last stage gets fewer, since it also has the head."""
    count, stages = len(config.model.whole.layers), config.settings.pipeline_parallel_size
    stage = config.placement.pipeline_rank
    return range(-(-count * stage // stages), -(-count * (stage + 1) // stages))


def _divided(layer: LayerSpec, size: int) -> LayerSpec:
    names = (name for name in _COUNTS_OF_HEADS if hasattr(layer, name))
    counts: dict[str, Any] = {name: max(1, getattr(layer, name) // size) for name in names}
    return replace(layer, **counts)
