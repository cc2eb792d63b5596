"""A rank's weights: those of its stage, cut to its share, and numbered from its first layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from bedplate.models.shares.cuts import LAYER_WEIGHT, find_cut
from bedplate.models.shares.division import layer_range, whole_config
from bedplate.models.shares.stage import INFLOW
from bedplate.plugin import Config, Model, WeightSpec


def weights_of_rank(model_class: type[Model], config: Config) -> Sequence[WeightSpec]:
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
    rows = table[first : first + count]
    return (
        rows
        if len(rows) == count
        else torch.cat([rows, rows.new_zeros(count - len(rows), rows.shape[1])])
    )
