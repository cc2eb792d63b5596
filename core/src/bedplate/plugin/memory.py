"""Sizing the KV cache: what a block costs, and how much memory is free for it."""

from __future__ import annotations

import sys
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class CacheCost:
    """The exact size of a cache in the device's layout, over all layers."""

    fixed_bytes: int
    """Paid whatever the number of blocks. The scratch block and recurrent state belong here."""
    bytes_per_block: int
    """Zero only if no layer has blocks."""

    def total_bytes(self, num_blocks: int) -> int:
        """Return the size of a cache with this many usable blocks."""
        return self.fixed_bytes + num_blocks * self.bytes_per_block

    def blocks_within(self, budget_bytes: int) -> int:
        """Return how many usable blocks fit. If they cost nothing, that is `sys.maxsize`."""
        if not self.bytes_per_block:
            return sys.maxsize if self.fixed_bytes <= budget_bytes else 0
        return max(0, (budget_bytes - self.fixed_bytes) // self.bytes_per_block)


@dataclass(frozen=True, kw_only=True)
class BudgetItem:
    """One use of the device's memory other than the cache, such as the weights."""

    name: str
    size_bytes: int


@dataclass(frozen=True, kw_only=True)
class MemoryBudget:
    """The device's total memory and its other uses. The cache may take the rest."""

    total_bytes: int
    items: tuple[BudgetItem, ...]

    @property
    def cache_bytes(self) -> int:
        """What is left for the cache, its fixed cost included. Never negative."""
        return max(0, self.total_bytes - sum(item.size_bytes for item in self.items))


@dataclass(frozen=True, kw_only=True)
class MemoryLimit:
    """A ceiling on the cache's size."""

    cache_bytes: int
    reason: str
    by: str = ""
    """The plugin's name. The core fills it in."""
    idle_bytes: int | None = None
    """How much to keep of prefixes that no request holds, beyond the longest sequence so far.

    It is for memory that costs nothing until it is used. None keeps them while there is room.
    """


def format_bytes(size_bytes: int) -> str:
    """Return a size as people read it, such as `1.5 GiB`."""
    for unit, shift in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size_bytes >= 1 << shift:
            return f"{size_bytes / (1 << shift):.1f} {unit}"
    return f"{size_bytes} B"
