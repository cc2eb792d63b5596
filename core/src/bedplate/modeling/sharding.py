"""Shards a model among ranks: which layers each one gets, and which part of each weight."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from bedplate.modeling.canonical import canonical_sharding
from bedplate.plugin import (
    Config,
    Model,
    ModelError,
    ModelSpec,
    Placement,
    Section,
    SettingsError,
    Sharding,
    Split,
    UnsupportedError,
    WeightSpec,
)

if TYPE_CHECKING:
    from torch import Tensor

INFLOW = "inflow"
_LAYER_WEIGHT = re.compile(r"layers\.(\d+)\.(.+)")


def check_division(model_class: type[Model], config: Config) -> None:
    """Raise unless the model can be sharded among as many ranks as the settings ask for."""
    model = config.model
    size, stages = config.settings.tensor_parallel_size, config.settings.pipeline_parallel_size
    if size * stages > 1 and not model_class.is_divisible:
        raise UnsupportedError(
            f"The plugin's class for {model.architecture} cannot be divided among ranks. "
            "Leave out tensor_parallel_size and pipeline_parallel_size."
        )
    if stages > max(1, len(model.layers)):
        raise SettingsError(
            f"pipeline_parallel_size is {stages}, but this model has only {len(model.layers)} "
            "layers. Set it to that or less."
        )
    if size == 1:
        return
    shardings = (_sharding_of(weight, model) for weight in model_class.weight_specs(config))
    sections = [part for each in shardings if isinstance(each, Split) for part in each.sections]
    if misfit := next((each for each in sections if not _divides(each, size)), None):
        most = min((each.count for each in sections if not each.may_repeat), default=size)
        fitting = [n for n in range(1, most + 1) if all(_divides(each, n) for each in sections)]
        raise SettingsError(
            f"tensor_parallel_size is {size}, which does not divide this model's {misfit.count} "
            f"{misfit.noun}. Choose from: {', '.join(map(str, fitting))}."
        )


def config_of_rank(config: Config, placement: Placement) -> Config:
    """Return the config whose `model` describes only this rank's shard."""
    config, whole = replace(config, placement=placement), config.model
    size, stages = config.settings.tensor_parallel_size, config.settings.pipeline_parallel_size
    if size * stages == 1:
        return config
    experts = whole.experts
    shard = replace(
        whole,
        vocab_size=-(-whole.vocab_size // size),
        intermediate_size=whole.intermediate_size // size,
        layers=tuple(whole.layers[index].sharded(size) for index in config.layer_range),
        experts=experts and replace(experts, intermediate_size=experts.intermediate_size // size),
        share_of=whole,
        feeds_stage=placement.pipeline_rank < stages - 1,
    )
    return replace(config, model=shard)


def whole_config(config: Config) -> Config:
    return replace(config, model=config.model.whole)


def rank_in_replica(config: Config) -> int:
    placement = config.placement
    return placement.pipeline_rank * config.settings.tensor_parallel_size + placement.tensor_rank


def weights_of_rank(model_class: type[Model], config: Config) -> Sequence[WeightSpec]:
    """Return this rank's weights, with its shard's shapes and its layers numbered from 0."""
    import torch

    specs = model_class.weight_specs(whole_config(config))
    if config.model.share_of is None:
        return specs
    first = config.layer_range.start
    is_tied = all(spec.name != "embedding" for spec in specs)
    ours = [
        replace(_spec_of_shard(spec, config), name=_renumbered(spec.name, -first))
        for spec in specs
        if _is_in_stage(spec, config, is_tied)
    ]
    if config.placement.pipeline_rank:
        shape = config.settings.max_num_batched_tokens, config.model.hidden_size
        zeros = partial(torch.zeros, shape, dtype=torch.float32, device="cpu")
        ours.append(WeightSpec(name=INFLOW, role="inflow", shape=shape, compute=zeros))
    return ours


def saved_name(name: str, config: Config) -> str:
    """Return the name that one of this rank's weights has in the whole model."""
    return _renumbered(name, config.layer_range.start)


def take_shard(whole: Tensor, sharding: Sharding | None, config: Config) -> Tensor:
    """Return this rank's part of a weight's values."""
    import torch

    rank = config.placement.tensor_rank
    if config.settings.tensor_parallel_size == 1:
        return whole
    if isinstance(sharding, Split):
        pieces = [whole.narrow(sharding.axis, *span) for span in _spans(sharding, config)]
        return torch.cat(pieces, sharding.axis)
    if sharding == "vocabulary":
        count = config.model.vocab_size
        rows = whole[rank * count : (rank + 1) * count]
        if len(rows) == count:
            return rows
        # The driver drops the logits of the padding.
        return torch.cat([rows, rows.new_zeros(count - len(rows), *rows.shape[1:])])
    return torch.zeros_like(whole) if sharding == "first_rank" and rank else whole


def _sharding_of(weight: WeightSpec, model: ModelSpec) -> Sharding:
    """Return the sharding that the weight states, or that its name implies. Refuse a wrong one."""
    found = _LAYER_WEIGHT.fullmatch(weight.name)
    name, layer = (found[2], model.layers[int(found[1])]) if found else (weight.name, None)
    sharding = weight.sharding or canonical_sharding(name, weight, layer)
    culprit = f"The weight {weight.name!r} of {model.architecture}"
    if isinstance(sharding, Split):
        size = sum(section.count * section.width for section in sharding.sections)
        if not 0 <= sharding.axis < len(weight.shape) or size != weight.shape[sharding.axis]:
            raise ModelError(
                f"{culprit} has the shape {list(weight.shape)}, but its sharding covers {size} "
                f"along axis {sharding.axis}. Correct the `sharding` of its WeightSpec."
            )
    elif sharding not in ("replicated", "first_rank", "vocabulary"):
        raise ModelError(
            f"{culprit} does not say how it is sharded among tensor ranks. Set the `sharding` of "
            "its WeightSpec to a Split, 'replicated', 'first_rank' or 'vocabulary', or leave out "
            "tensor_parallel_size."
        )
    return sharding


def _spec_of_shard(spec: WeightSpec, config: Config) -> WeightSpec:
    if config.settings.tensor_parallel_size == 1:
        return spec
    sharding, shape = _sharding_of(spec, config.model.whole), list(spec.shape)
    if isinstance(sharding, Split):
        shape[sharding.axis] = sum(length for _, length in _spans(sharding, config))
    elif sharding == "vocabulary":
        shape[0] = config.model.vocab_size
    whole = spec.compute
    compute = whole and (lambda: take_shard(whole(), sharding, config))
    return replace(spec, shape=tuple(shape), sharding=sharding, compute=compute)


def _divides(section: Section, ranks: int) -> bool:
    return section.count % ranks == 0 or (section.may_repeat and ranks % section.count == 0)


def _spans(split: Split, config: Config) -> Iterator[tuple[int, int]]:
    """Yield the start and the length of this rank's piece of each section."""
    rank, ranks = config.placement.tensor_rank, config.settings.tensor_parallel_size
    start = 0
    for section in split.sections:
        count, width = section.count, section.width
        yield start + rank * count // ranks * width, max(1, count // ranks) * width
        start += count * width


def _renumbered(name: str, shift: int) -> str:
    found = _LAYER_WEIGHT.fullmatch(name)
    return f"layers.{int(found[1]) + shift}.{found[2]}" if found else name


def _is_in_stage(spec: WeightSpec, config: Config, is_tied: bool) -> bool:
    if found := _LAYER_WEIGHT.fullmatch(spec.name):
        return int(found[1]) in config.layer_range
    is_first, is_last = config.placement.pipeline_rank == 0, not config.model.feeds_stage
    if spec.name == "head":
        return is_last or (is_first and is_tied)
    if spec.name.startswith(("final_norm", "classifier")):
        return is_last
    return is_first or spec.role == "rotary_table"
