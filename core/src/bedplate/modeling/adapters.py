"""The slots that hold LoRA adapters on a rank: their weights, and how an adapter fills one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from bedplate.modeling.sharding import saved_name, take_shard
from bedplate.plugin import (
    AdapterSlots,
    Config,
    Ops,
    Split,
    Weight,
    WeightRole,
    WeightSource,
    WeightSpec,
)

if TYPE_CHECKING:
    from torch import Tensor

    from bedplate.plugin.experimental import LowRank

_ROLES: tuple[WeightRole, ...] = ("adapter_down", "adapter_up")


def takes_adapters(spec: WeightSpec) -> bool:
    """Whether it is the head or a layer's matrix, and made of its sources' rows as they are."""
    is_product = spec.name == "head" or (spec.role == "linear" and spec.name.startswith("layers."))
    is_plain = all(len(each.shape) == 2 and not each.interleaved for each in spec.sources)
    return is_product and is_plain and bool(spec.sources) and spec.arrange is None


def matrix_shape(source: WeightSource, *, is_lookup: bool) -> tuple[int, ...]:
    """Return the outputs and inputs of a source. An embedding's inputs are its rows."""
    return source.shape[::-1] if source.transposed != is_lookup else source.shape


def slot_specs(specs: Sequence[WeightSpec], config: Config) -> Iterator[WeightSpec]:
    """Yield the weights of the slots, for a rank that has these weights of its own."""
    import torch

    zero, settings = torch.zeros((), device="cpu"), config.settings
    for target, spec in _targets(specs, config):
        # Each part of a fused matrix has an adapter of its own.
        rank = settings.max_adapter_rank * len(spec.sources)
        sizes = spec.shape if target == "embedding" else spec.shape[::-1]
        for role, size in zip(_ROLES, sizes, strict=True):
            shape = settings.max_adapters or 0, rank, size
            zeros = partial(zero.expand, shape)
            yield WeightSpec(name=f"{role}.{target}", role=role, shape=shape, compute=zeros)


def attach_slots(weights: Mapping[str, Weight], config: Config) -> None:
    for target, spec in _targets([each.spec for each in weights.values()], config):
        slots = AdapterSlots(*(weights[f"{role}.{target}"] for role in _ROLES))
        if target == "embedding":
            weights[spec.name].embedding_adapters = slots
        else:
            weights[spec.name].adapters = slots


def write_adapter(
    weights: Mapping[str, Weight],
    config: Config,
    ops: Ops,
    slot: int,
    changes: Mapping[str, Mapping[str, LowRank]],
) -> None:
    """Fill one slot of every weight with this rank's shard of an adapter."""
    for target, spec in _targets([each.spec for each in weights.values()], config):
        is_lookup = target == "embedding"
        down, up = _fuse(spec, changes.get(saved_name(target, config), {}), is_lookup=is_lookup)
        if is_lookup:
            down = take_shard(down.T, spec.sharding, config).T
        elif isinstance(spec.sharding, Split) and spec.sharding.axis == 1:
            down = take_shard(down, spec.sharding, config)  # The ranks' outputs are then summed.
        else:
            up = take_shard(up, spec.sharding, config)
        for role, values in zip(_ROLES, (down, up.T), strict=True):
            weight = weights[f"{role}.{target}"]
            padded = values.new_zeros(weight.spec.shape[1:])
            padded[: len(values)] = values
            ops.write_slot(weight, slot, padded)


def _targets(specs: Sequence[WeightSpec], config: Config) -> Iterator[tuple[str, WeightSpec]]:
    """Yield what this rank's adapters can change, each with the weight that it belongs to."""
    if "adapters" not in config.features:
        return
    table = "head" if config.model.tied_embeddings else "embedding"
    for spec in specs:
        if spec.name == table and not config.placement.pipeline_rank:
            yield "embedding", spec
        if takes_adapters(spec) and not (spec.name == "head" and config.model.feeds_stage):
            yield spec.name, spec


def _fuse(
    spec: WeightSpec, pairs: Mapping[str, LowRank], *, is_lookup: bool
) -> tuple[Tensor, Tensor]:
    """Return one `down` and one `up` for the whole weight, given those of some of its sources."""
    import torch

    downs, ups = [], []
    empty = partial(torch.empty, dtype=torch.float32, device="cpu")
    for source in spec.sources:
        outputs, inputs = matrix_shape(source, is_lookup=is_lookup)
        pair = pairs.get(source.name)
        downs.append(torch.from_numpy(pair.down) if pair else empty(0, inputs))
        ups.append(torch.from_numpy(pair.up) if pair else empty(outputs, 0))
    up = torch.block_diag(*ups)  # type: ignore[no-untyped-call]
    return torch.cat(downs), up if spec.row_order is None else up[list(spec.row_order)]
