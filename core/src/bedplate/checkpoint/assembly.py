"""Makes one rank's share of a weight from the stored tensors, as its `WeightSpec` says."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bedplate.modeling.sharding import take_shard
from bedplate.plugin import Config, QuantizedWeight, Sharding, Split, WeightSource, WeightSpec


def assemble(
    whole: WeightSpec,
    sharding: Sharding | None,
    sources: Sequence[Tensor | QuantizedWeight],
    config: Config,
) -> Tensor | QuantizedWeight:
    """Return the share. It stays quantised if that takes no more than moving rows and columns."""
    only_moves = (
        whole.arrange is None
        and sharding != "first_rank"
        and all(not x.transposed and x.shape[-1:] == whole.shape[-1:] for x in whole.sources)
    )
    if only_moves and any(isinstance(source, QuantizedWeight) for source in sources):
        return _shard_of_quantized(_stack_quantized(whole, sources), whole.shape, sharding, config)
    return take_shard(_stack_values(whole, sources), sharding, config).contiguous()


def values_of(stored: Tensor | QuantizedWeight, shape: Sequence[int]) -> Tensor:
    return stored.values().reshape(shape) if isinstance(stored, QuantizedWeight) else stored


def _stack_values(spec: WeightSpec, sources: Sequence[Tensor | QuantizedWeight]) -> Tensor:
    parts = []
    for source, stored in zip(spec.sources, sources, strict=True):
        part = values_of(stored, source.shape)
        part = part.mT if source.transposed and part.ndim > 1 else part
        parts.append(part[..., _halves(part.shape[-2]), :] if source.interleaved else part)
    if len({part.shape[1:] for part in parts}) > 1:
        parts = [part.flatten() for part in parts]
    stacked = parts[0] if len(parts) == 1 else torch.cat(parts)
    if spec.row_order is not None:
        stacked = stacked[list(spec.row_order)]
    return (spec.arrange(stacked) if spec.arrange else stacked).reshape(spec.shape)


def _stack_quantized(
    spec: WeightSpec, sources: Sequence[Tensor | QuantizedWeight]
) -> QuantizedWeight:
    each = map(_in_order, spec.sources, sources)
    stacked = QuantizedWeight([part for weight in each for part in weight.parts])
    if spec.row_order is None:
        return stacked
    # The order is along the first axis, and a stack has a whole matrix at each place there.
    rows = torch.arange(sum(part.shape[0] for part in stacked.parts), device="cpu")
    places = rows.view(-1, math.prod(spec.sources[0].shape[1:-1]))
    return stacked.select_rows(places[list(spec.row_order)].flatten())


def _in_order(source: WeightSource, stored: Tensor | QuantizedWeight) -> QuantizedWeight:
    if not isinstance(stored, QuantizedWeight):
        stored = QuantizedWeight([stored.flatten(0, -2)])
    if not source.interleaved:
        return stored
    rows = torch.arange(math.prod(source.shape[:-1]), device="cpu").view(source.shape[:-1])
    return stored.select_rows(rows[..., _halves(source.shape[-2])].flatten())


def _halves(count: int) -> list[int]:
    return [*range(0, count, 2), *range(1, count, 2)]


def _shard_of_quantized(
    weight: QuantizedWeight, shape: tuple[int, ...], sharding: Sharding | None, config: Config
) -> QuantizedWeight:
    """Shard the numbers of the rows or the columns, and select those.

    So a vocabulary is padded with copies of its first row, whose logits the driver drops.
    """
    if config.settings.tensor_parallel_size == 1:
        return weight
    if isinstance(sharding, Split) and sharding.axis == len(shape) - 1:
        columns = torch.arange(shape[-1], device="cpu")
        return weight.select_columns(take_shard(columns, replace(sharding, axis=0), config))
    rows = torch.arange(math.prod(shape[:-1]), device="cpu").view(shape[:-1])
    return weight.select_rows(take_shard(rows, sharding, config).flatten())
