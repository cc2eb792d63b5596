"""How much of the card's memory the cache may take."""

from __future__ import annotations

from bedplate.plugin import BudgetItem, CacheCost, Config, MemoryBudget, MemoryLimit


def itemise_memory(
    *,
    total_bytes: int,
    free_bytes: int,
    weights_bytes: int,
    activation_bytes: int,
    utilization: float,
    graph_reserve: float,
) -> MemoryBudget:
    """The pad block is not an item here: it is the fixed part of the cache's cost."""
    spare = max(0, free_bytes - activation_bytes)
    usable = int(spare * utilization)
    sizes = {
        "weights": weights_bytes,
        "runtime": max(0, total_bytes - free_bytes - weights_bytes),
        "activations": activation_bytes,
        "left by memory_utilization": spare - usable,
        "graph reserve": usable - int(spare * utilization * (1 - graph_reserve)),
    }
    items = tuple(BudgetItem(name=name, size_bytes=size) for name, size in sizes.items() if size)
    return MemoryBudget(total_bytes=total_bytes, items=items)


def limit_to_need(config: Config, cost: CacheCost) -> MemoryLimit | None:
    """Blocks that nothing can use would still make contiguous mode's buckets larger."""
    settings = config.settings
    is_sized = settings.kv_cache_memory_bytes is not None or not cost.bytes_per_block
    if settings.enable_prefix_caching or is_sized:
        return None
    return MemoryLimit(
        cache_bytes=cost.total_bytes(settings.max_num_seqs * config.max_blocks_per_seq),
        reason="without prefix caching, max_num_seqs full sequences can use no more",
    )


def most_blocks(config: Config, cost: CacheCost, free_bytes: int) -> int:
    """Return a bound on the cache's blocks, on which the largest decode pass depends."""
    if not cost.bytes_per_block:
        return config.settings.max_num_seqs * config.max_blocks_per_seq
    ceilings = [int(free_bytes * config.settings.memory_utilization)]
    if config.settings.kv_cache_memory_bytes is not None:
        ceilings.append(config.settings.kv_cache_memory_bytes)
    if limit := limit_to_need(config, cost):
        ceilings.append(limit.cache_bytes)
    return max(1, cost.blocks_within(min(ceilings)))
