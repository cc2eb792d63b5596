"""How much of a device's memory a model takes, and how large its cache may be beside others."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from bedplate import OutOfMemoryError, Plan, Preview
from bedplate.plugin import (
    DTYPE_BYTES,
    CacheCost,
    Config,
    Manifest,
    MemoryBudget,
    MemoryLimit,
    format_bytes,
    hookimpl,
)

# However many models there are, a cache holds this much of a default context. Below it, they had
# better take turns.
_FEWEST_TOKENS = 8192
# Estimates err upwards, so that a model which has yet to load finds the room that was kept for it.
_PACKING = 1.15
_STATES_FOR_A_TOKEN = 32


class Footprint(NamedTuple):
    """What an awake model may hold of its device."""

    weights_bytes: int
    activation_bytes: int
    cache_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.activation_bytes + self.cache_bytes


def estimate(found: Preview) -> Footprint:
    """Return the footprint of a model that has never loaded, with its smallest cache."""
    config, settings = found.config, found.config.settings
    shapes = (shape for layer in config.model.layers for shape in layer.token_shapes)
    value_bytes = DTYPE_BYTES.get(config.kv_cache_dtype, 2)  # type: ignore[call-overload]
    cache_bytes = sum(map(math.prod, shapes)) * value_bytes * _fewest_tokens(config)
    step_bytes = settings.max_num_batched_tokens * config.model.hidden_size * 4
    sizes = (
        weights_bytes(found) * _PACKING,
        step_bytes * _STATES_FOR_A_TOKEN,
        settings.kv_cache_memory_bytes or (cache_bytes + config.state_bytes) * _PACKING,
    )
    return Footprint(*(int(size * _sharers(config) / settings.replica_size) for size in sizes))


def weights_bytes(found: Preview) -> int:
    """Return the size of one copy of the weights, from that of their files."""
    config, stored_bytes = found.config, DTYPE_BYTES[found.config.model.dtype]
    if config.folder is None:  # They are quantised already, and stay so.
        return found.checkpoint_bytes
    wanted_bytes = 1 if config.settings.quantization else DTYPE_BYTES[config.dtype]
    return found.checkpoint_bytes * wanted_bytes // stored_bytes


def measure(plan: Plan) -> Footprint:
    sizes = *_own_bytes(plan.budget), plan.cache_bytes
    return Footprint(*(size * _sharers(plan.config) for size in sizes))


def room_alone(config: Config, budget: MemoryBudget) -> int:
    """Return what one model could have by itself, which is the default for all together."""
    return (budget.cache_bytes + sum(_own_bytes(budget))) * _sharers(config)


def too_large(size_bytes: int, budget_bytes: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"It needs {format_bytes(size_bytes)} or more, and the models' budget is "
        f"{format_bytes(budget_bytes)}. Raise --memory, or quantise the model."
    )


@dataclass(frozen=True, kw_only=True)
class CacheShare:
    """An engine plugin that gives the cache its least, and a share of what all models leave."""

    manifest: ClassVar[Manifest] = Manifest(contract=1, name="server-memory")

    budget_bytes: int | None
    """None if no size was given and this is the device's first model."""
    others_bytes: int
    num_caches: int
    """How many caches, this one included, are yet to be sized."""
    expected_weights_bytes: int
    disturbances: list[str] = field(default_factory=list)
    """The models that have woken or slept since this load began. That voids what it measures."""

    def footprint(self, plan: Plan) -> Footprint:
        measured, expected_bytes = measure(plan), self.expected_weights_bytes
        if not self.disturbances:
            return measured
        # If they came after the cache was sized, that rests on the measurement, and still fits.
        budget_bytes = self.budget_bytes or room_alone(plan.config, plan.budget)
        spare_bytes = budget_bytes - self.others_bytes - measured.total_bytes
        if spare_bytes >= 0:
            expected_bytes = min(expected_bytes, measured.weights_bytes + spare_bytes)
        return measured._replace(weights_bytes=expected_bytes)

    def cache_bytes(self, budget_bytes: int, fixed_bytes: int, least_bytes: int) -> int:
        spare_bytes = max(0, budget_bytes - self.others_bytes - fixed_bytes - least_bytes)
        return min(least_bytes + spare_bytes // self.num_caches, budget_bytes - fixed_bytes)

    @hookimpl
    def bedplate_limit_memory(
        self, config: Config, budget: MemoryBudget, cost: CacheCost
    ) -> MemoryLimit | None:
        sharers, given_bytes = _sharers(config), config.settings.kv_cache_memory_bytes
        budget_bytes = self.budget_bytes or room_alone(config, budget)
        weights, activations = (size * sharers for size in _own_bytes(budget))
        fixed_bytes = (self.expected_weights_bytes if self.disturbances else weights) + activations
        if (needed_bytes := fixed_bytes + (given_bytes or 0) * sharers) > budget_bytes:
            raise too_large(needed_bytes, budget_bytes)
        if given_bytes or not cost.bytes_per_block:
            return None
        least_bytes = cost.total_bytes(config.blocks_held(_fewest_tokens(config))) * sharers
        return MemoryLimit(
            cache_bytes=self.cache_bytes(budget_bytes, fixed_bytes, least_bytes) // sharers,
            reason=f"its share of the {format_bytes(budget_bytes)} for all models",
        )


def has_free_cache(config: Config) -> bool:
    """Whether the model has a cache whose size is ours to choose."""
    return config.model.has_blocks and not config.settings.kv_cache_memory_bytes


def _fewest_tokens(config: Config) -> int:
    is_given = "max_model_len" in config.given
    return config.max_model_len if is_given else min(config.max_model_len, _FEWEST_TOKENS)


def _own_bytes(budget: MemoryBudget) -> tuple[int, int]:
    """Return the weights' and the activations' sizes. The other items are not one model's."""
    sizes = {item.name: item.size_bytes for item in budget.items}
    weights = sizes.get("weights", 0) + sizes.get("image encoder", 0)
    return weights, sizes.get("activations", 0) + sizes.get("encoder cache", 0)


def _sharers(config: Config) -> int:
    """Return how many ranks draw on one memory: on cards each has its own, and on a host all do."""
    return config.settings.world_size if config.settings.device == "cpu" else 1
