"""Sizes the KV cache from a memory budget, and builds the step that measures that budget."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from loguru import logger

from bedplate.hooks.defaults import CORE
from bedplate.plugin import (
    DTYPE_BYTES,
    Adjustment,
    Cache,
    CacheCost,
    Config,
    Device,
    MemoryBudget,
    MemoryLimit,
    OutOfMemoryError,
    RowSampling,
    SequenceShape,
    Step,
    StepKind,
    WeightSpec,
    format_bytes,
)
from bedplate.worker.plan import Plan
from bedplate.worker.ranks import Peers


def largest_step(config: Config, cache: Cache, kind: StepKind) -> Step:
    """Return the step that needs the most memory: the most tokens, and the most logits."""
    step = Step.made_up(_largest_shapes(config), cache, kind)
    last_rows = set(step.rows)
    others = [row for row in range(len(step.token_ids)) if row not in last_rows]
    rows = sorted([*last_rows, *others][: config.max_rows])
    is_sampled = "sampling" in config.features and not config.model.feeds_stage
    costliest = RowSampling(temperature=1, top_p=0.9, draw=0.5)
    return replace(step, rows=rows, sampling=[costliest] * len(rows) if is_sampled else ())


def _largest_shapes(config: Config) -> list[SequenceShape]:
    """Return the most tokens in the most sequences, the first of which ends a full context."""
    settings, longest = config.settings, config.max_model_len
    tokens = min(settings.max_num_batched_tokens, settings.max_num_seqs * longest)
    shapes: list[SequenceShape] = []
    for waiting in reversed(range(min(settings.max_num_seqs, tokens))):
        query_len = min(longest, tokens - waiting)
        cached_len = 0 if shapes else longest - query_len
        shapes.append(SequenceShape(query_len=query_len, cached_len=cached_len))
        tokens -= query_len
    return shapes


def size_cache(
    config: Config,
    budget: MemoryBudget,
    limits: Sequence[MemoryLimit],
    cost: CacheCost,
    peers: Peers,
) -> tuple[int, tuple[MemoryLimit, ...]]:
    """Return the number of blocks, and the limits with any that the core has added.

    All ranks use the smallest count that any can fit, since one scheduler hands out their blocks.
    """
    if (wanted := config.settings.kv_cache_memory_bytes) is not None:
        if wanted > budget.cache_bytes:
            changes = (a for a in config.adjustments if a.setting == "kv_cache_memory_bytes")
            origin = "".join(f" ({change.reason})" for change in changes)
            raise OutOfMemoryError(
                f"kv_cache_memory_bytes asks for {format_bytes(wanted)}{origin}, but "
                f"{_explain_budget(config, budget)}. Ask for less, or raise memory_utilization."
            )
        limits = [*limits, MemoryLimit(cache_bytes=wanted, reason="kv_cache_memory_bytes", by=CORE)]

    tightest = min(limits, key=lambda limit: limit.cache_bytes, default=None)
    if tightest and tightest.cache_bytes <= budget.cache_bytes:
        cache_bytes = tightest.cache_bytes
        cause = f"{tightest.by} limits the cache to {format_bytes(cache_bytes)} ({tightest.reason})"
        remedy = "raise that limit"
    else:
        cache_bytes = budget.cache_bytes
        cause = _explain_budget(config, budget)
        remedy = "free some memory, raise memory_utilization or lower max_num_batched_tokens"

    num_blocks = cost.blocks_within(cache_bytes)
    if not cost.bytes_per_block:  # The scheduler still counts in blocks.
        num_blocks = min(num_blocks, config.settings.max_num_seqs * config.max_blocks_per_seq)
    if config.state_bytes:
        has_snapshots = "state-snapshots" in config.features
        cause = (
            f"{cause}, and the recurrent state of {config.settings.max_num_seqs} sequences"
            f"{' and the snapshots' if has_snapshots else ''} takes "
            f"{format_bytes(config.state_bytes)}"
        )
        remedy = f"lower max_num_seqs{' or max_state_snapshots' * has_snapshots}, or {remedy}"
    capacity = config.tokens_held(num_blocks)
    if capacity == 0:
        smallest = cost.total_bytes(config.blocks_held(1))
        raise OutOfMemoryError(
            f"The smallest KV cache needs {format_bytes(smallest)}, but {cause}. "
            f"Use a smaller model, or {remedy}."
        )
    if capacity < config.max_model_len:
        if "max_model_len" in config.given:
            needed = format_bytes(cost.total_bytes(config.blocks_held(config.max_model_len)))
            raise OutOfMemoryError(
                f"One sequence of {config.max_model_len} tokens needs a KV cache of {needed}, but "
                f"{cause}. Set max_model_len to {capacity} or less, or {remedy}."
            )
        logger.warning("The context is cut to {} tokens, because {}.", capacity, cause)
    if (agreed := peers.agree(num_blocks)) < num_blocks:
        reason = "another rank has room for no more blocks"
        limit = MemoryLimit(cache_bytes=cost.total_bytes(agreed), reason=reason, by=CORE)
        limits = [*limits, limit]
    return agreed, tuple(limits)


def fit_context(config: Config, num_blocks: int) -> tuple[int, tuple[Adjustment, ...]]:
    """Return the longest sequence that the cache holds, and the adjustments, including that cut."""
    capacity, wanted = config.tokens_held(num_blocks), config.max_model_len
    if capacity >= wanted:
        return wanted, config.adjustments
    reason = "the cache holds no more"
    cut = Adjustment(
        setting="max_model_len", value=capacity, previous=wanted, reason=reason, by=CORE
    )
    return capacity, (*config.adjustments, cut)


def max_idle_blocks(plan: Plan) -> int | None:
    """Return the least `MemoryLimit.idle_bytes` of any rank, in blocks, or None without one."""
    counts = (
        limit.idle_bytes // rank.cache_cost.bytes_per_block
        for rank in plan.ranks or [plan]
        for limit in rank.limits
        if limit.idle_bytes is not None and rank.cache_cost.bytes_per_block
    )
    return min(counts, default=None)


def check_room_for_slots(slots: Sequence[WeightSpec], config: Config, device: Device) -> None:
    """Refuse adapters' slots that exceed the free memory, before the host runs out of it."""
    if slots and _size_bytes(slots, config) > (free_bytes := device.memory().free_bytes):
        raise OutOfMemoryError(
            f"The adapters would have {describe_slots(slots, config)}, but only "
            f"{format_bytes(free_bytes)} is free. Lower max_adapters or max_adapter_rank."
        )


def describe_slots(slots: Sequence[WeightSpec], config: Config) -> str:
    settings, size = config.settings, format_bytes(_size_bytes(slots, config))
    return f"{settings.max_adapters} slots of rank {settings.max_adapter_rank}, {size} of weights"


def _size_bytes(specs: Sequence[WeightSpec], config: Config) -> int:
    return sum(math.prod(spec.shape) for spec in specs) * DTYPE_BYTES[config.dtype]


def _explain_budget(config: Config, budget: MemoryBudget) -> str:
    items = "".join(f"; {item.name} {format_bytes(item.size_bytes)}" for item in budget.items)
    return (
        f"device {config.settings.device!r} has {format_bytes(budget.cache_bytes)} left for it "
        f"(total {format_bytes(budget.total_bytes)}{items})"
    )
