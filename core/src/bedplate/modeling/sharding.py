"""Which layers and heads a rank gets."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from bedplate.plugin import (
    AttentionSpec,
    Batch,
    Config,
    EncoderAttentionSpec,
    GatedDeltaSpec,
    LatentAttentionSpec,
    LayerSpec,
    Model,
    ModelSpec,
    Ops,
    Placement,
    RecurrentSpec,
    SettingsError,
    UnsupportedError,
    Weight,
    WeightSpec,
)

if TYPE_CHECKING:
    from torch import Tensor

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


LAYER_WEIGHT = re.compile(r"layers\.(\d+)\.(.+)")


class Units(NamedTuple):
    """Things that no cut goes through."""

    number: int
    noun: str
    may_repeat: bool = False
    """Where there are fewer than ranks, neighbours get copies of one."""

    def suit(self, ranks: int) -> bool:
        return self.number % ranks == 0 or (self.may_repeat and ranks % self.number == 0)


class Section(NamedTuple):
    units: Units
    width: int = 1
    """Of one unit."""


class Cut(NamedTuple):
    axis: int
    sections: Sequence[Section]
    """They lie end to end along the axis, and a rank gets its share of each."""

    def spans(self, rank: int, ranks: int) -> Iterator[tuple[int, int]]:
        """Give the start and the length of each of a rank's pieces."""
        start = 0
        for (count, _, _), width in self.sections:
            yield start + rank * count // ranks * width, max(1, count // ranks) * width
            start += count * width


def find_cut(weight: WeightSpec, model: ModelSpec) -> Cut | None:
    """A bias has the cut of its matrix, even one along the inputs, an axis that it lacks."""
    if not (found := LAYER_WEIGHT.fullmatch(weight.name)):
        return None
    layer, name = model.layers[int(found[1])], found[2].removesuffix("_bias")
    if weight.role == "bias" and name in ("attention_output", "recurrent_output", "down"):
        return Cut(1, ())
    return _cut_of_mlp(name, weight.shape) or _cut_of_mixer(name, weight.shape, layer)


def _cut_of_mlp(name: str, shape: Sequence[int]) -> Cut | None:
    axes_and_parts = {
        "gate_up": (0, 2),
        "up": (0, 1),
        "down": (1, 1),
        "experts_gate_up": (1, 2),
        "experts_down": (2, 1),
    }
    if name not in axes_and_parts:
        return None
    axis, parts = axes_and_parts[name]
    return Cut(axis, [Section(Units(shape[axis] // parts, "features in an MLP"))] * parts)


def _cut_of_mixer(name: str, shape: Sequence[int], layer: LayerSpec) -> Cut | None:
    if isinstance(layer, RecurrentSpec):
        return _cuts_of_recurrence(layer).get(name)
    if not isinstance(layer, AttentionSpec | EncoderAttentionSpec | LatentAttentionSpec):
        return None
    heads = Units(layer.num_heads, "attention heads")
    if name == "attention_output":
        return Cut(1, [Section(heads, shape[1] // heads.number)])
    if isinstance(layer, LatentAttentionSpec):
        plain = Section(heads, shape[0] // heads.number - layer.rope_size)
        by_head = Cut(0, [Section(heads)])
        query = Cut(0, [plain, Section(heads, layer.rope_size)])
        return {"query": query, "key_up": by_head, "value_up": by_head}.get(name)
    if name != "qkv":
        return None
    kv_heads = heads
    if isinstance(layer, AttentionSpec):
        kv_heads = Units(layer.num_kv_heads, "KV heads", may_repeat=True)
    is_gated = shape[0] > (heads.number + 2 * kv_heads.number) * layer.head_size
    parts = [heads, kv_heads, kv_heads, *[heads] * is_gated]
    return Cut(0, [Section(units, layer.head_size) for units in parts])


def _cuts_of_recurrence(layer: RecurrentSpec) -> dict[str, Cut]:
    heads = Units(layer.num_heads, "recurrent heads")
    groups = Units(layer.num_groups, "groups of recurrent heads", may_repeat=True)
    keys, values, rate = (
        Section(groups, layer.key_size),
        Section(heads, layer.value_size),
        Section(heads),
    )
    if isinstance(layer, GatedDeltaSpec):
        convolved, rates = [keys, keys, values], [rate, rate]
    else:
        convolved, rates = [values, keys, keys], [rate]
    return {
        "recurrent_input": Cut(0, [values, *convolved, *rates]),
        "taps": Cut(1, convolved),
        "rates": Cut(1, [rate]),
        "recurrent_output": Cut(1, [values]),
    }


INFLOW = "inflow"


def build_model(
    model_class: type[Model], config: Config, weights: Mapping[str, Weight], ops: Ops
) -> Model:
    overrides: dict[str, object] = {}
    if config.placement.pipeline_rank:
        overrides["embed"] = _read_inflow
    if config.model.feeds_stage:
        overrides["final_norm"] = overrides["logits"] = _hand_on
    if overrides:
        model_class = type(model_class.__name__, (model_class,), overrides)
    return model_class(config, weights, ops)


def _read_inflow(model: Model, batch: Batch) -> Tensor:
    return model.ops.embed(batch.token_ids, model.weights[INFLOW])


def _hand_on(model: Model, hidden: Tensor) -> Tensor:
    return hidden


def weights_of_rank(model_class: type[Model], config: Config) -> Sequence[WeightSpec]:
    import torch

    specs = model_class.weight_specs(whole_config(config))
    if config.model.share_of is None:
        return specs
    first = layer_range(config).start
    is_tied = all(spec.name != "embedding" for spec in specs)
    ours = [
        replace(_cut(spec, config), name=_shifted(spec.name, -first))
        for spec in specs
        if _is_in_stage(spec, config, is_tied)
    ]
    if config.placement.pipeline_rank:
        shape = config.settings.max_num_batched_tokens, config.model.hidden_size
        zeros = partial(torch.zeros, shape, dtype=torch.float32, device="cpu")
        ours.append(WeightSpec(name=INFLOW, role="inflow", shape=shape, compute=zeros))
    return ours


def saved_name(name: str, config: Config) -> str:
    """A checkpoint numbers the layers as the whole model does."""
    return _shifted(name, layer_range(config).start)


def _shifted(name: str, layers: int) -> str:
    found = LAYER_WEIGHT.fullmatch(name)
    return f"layers.{int(found[1]) + layers}.{found[2]}" if found else name


def _is_in_stage(spec: WeightSpec, config: Config, is_tied: bool) -> bool:
    if found := LAYER_WEIGHT.fullmatch(spec.name):
        return int(found[1]) in layer_range(config)
    is_first, is_last = config.placement.pipeline_rank == 0, not config.model.feeds_stage
    if spec.name == "head":
        return is_last or (is_first and is_tied)
    if spec.name.startswith("final_norm"):
        return is_last
    return is_first or spec.role == "rotary_table"


def _cut(spec: WeightSpec, config: Config) -> WeightSpec:
    import torch

    rank, ranks = config.placement.tensor_rank, config.settings.tensor_parallel_size
    if ranks == 1:
        return spec
    if spec.name in ("embedding", "head"):
        count = config.model.vocab_size
        return _taking(spec, (count, spec.shape[1]), partial(_padded_rows, rank * count, count))
    if (cut := find_cut(spec, config.model.whole)) is None:
        return spec
    if not cut.sections:  # The ranks' outputs are summed, so only one may add the bias.
        return _taking(spec, spec.shape, torch.zeros_like) if rank else spec
    axis, spans = cut.axis, list(cut.spans(rank, ranks))
    shape = (*spec.shape[:axis], sum(length for _, length in spans), *spec.shape[axis + 1 :])
    return _taking(spec, shape, lambda x: torch.cat([x.narrow(axis, *at) for at in spans], axis))


def _taking(
    spec: WeightSpec, shape: tuple[int, ...], take: Callable[[Tensor], Tensor]
) -> WeightSpec:
    def arrange(stacked: Tensor) -> Tensor:
        return take((spec.arrange(stacked) if spec.arrange else stacked).reshape(spec.shape))

    compute = spec.compute
    return replace(
        spec, shape=shape, arrange=arrange, compute=compute and (lambda: arrange(compute()))
    )


def _padded_rows(first: int, count: int, table: Tensor) -> Tensor:
    """A vocabulary need not divide. The driver drops the logits of the added rows."""
    import torch

    rows = table[first : first + count]
    return (
        rows
        if len(rows) == count
        else torch.cat([rows, rows.new_zeros(count - len(rows), rows.shape[1])])
    )
