"""How much of the host's memory the cache may take."""

from __future__ import annotations

from bedplate.plugin import BudgetItem, CacheCost, Config, MemoryBudget, MemoryLimit, MemoryReading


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


def limit_to_need(config: Config, cost: CacheCost) -> MemoryLimit | None:
    settings = config.settings
    if settings.kv_cache_memory_bytes is not None or not cost.bytes_per_block:
        return None
    return MemoryLimit(
        cache_bytes=cost.total_bytes(settings.max_num_seqs * config.max_blocks_per_seq),
        reason=f"{settings.max_num_seqs} sequences of {config.max_model_len} tokens need no more",
    )
