"""How much of the host's memory the cache may take."""

from __future__ import annotations

from bedplate.plugin import BudgetItem, CacheCost, Config, MemoryBudget, MemoryLimit, MemoryReading

_IDLE_SHARE = 1 / 16


def itemise_memory(
    config: Config,
    memory: MemoryReading,
    weights_bytes: int,
    activation_bytes: int,
    share_bytes: int | None = None,
) -> MemoryBudget:
    """A host is shared, so `memory_utilization` is a share of what other programs leave.

    Beside other ranks, it may take only `share_bytes` of the free memory.
    """
    unused = min(memory.total_bytes, memory.free_bytes + memory.used_bytes)
    available = unused if share_bytes is None else min(unused, share_bytes + memory.used_bytes)
    sizes = {
        "other programs": memory.total_bytes - unused,
        **({} if share_bytes is None else {"left for other ranks": unused - available}),
        "kept free (memory_utilization)": int(available * (1 - config.settings.memory_utilization)),
        "rest of this process": max(0, memory.used_bytes - weights_bytes),
        "weights": weights_bytes,
        "activations": activation_bytes,
    }
    items = tuple(BudgetItem(name=name, size_bytes=size) for name, size in sizes.items())
    return MemoryBudget(total_bytes=memory.total_bytes, items=items)


def limit_cache(config: Config, budget: MemoryBudget, cost: CacheCost) -> MemoryLimit | None:
    """Return the default cache's size, and how much of it idle prefixes may keep resident."""
    settings = config.settings
    if settings.kv_cache_memory_bytes is not None or not cost.bytes_per_block:
        return None
    context, half_bytes = config.max_model_len, budget.cache_bytes // 2
    num_blocks = config.blocks_held(context)
    size_bytes = cost.total_bytes(settings.max_num_seqs * num_blocks)
    reason = f"{settings.max_num_seqs} sequences of {context} tokens need no more"
    if config.is_default("memory_utilization") and half_bytes < size_bytes:
        size_bytes, reason = half_bytes, "half of what is free is left to other programs"
        if half_bytes < (context_bytes := cost.total_bytes(num_blocks)):
            size_bytes, reason = context_bytes, f"one sequence of {context} tokens needs that much"
    idle_bytes = int(budget.cache_bytes * _IDLE_SHARE)
    return MemoryLimit(cache_bytes=size_bytes, reason=reason, idle_bytes=idle_bytes)
