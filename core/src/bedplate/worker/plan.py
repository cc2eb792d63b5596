"""What start-up decided and what it cost."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bedplate.hooks.selection import PluginStatus
from bedplate.plugin import (
    Adjustment,
    CacheCost,
    Config,
    MemoryBudget,
    MemoryLimit,
    MemoryTag,
    ReplyFormat,
    WarmUp,
)

ALL_TAGS: frozenset[MemoryTag] = frozenset({"weights", "kv_cache"})


@dataclass(frozen=True, kw_only=True)
class Phase:
    """One phase of start-up."""

    name: str
    seconds: float
    memory_bytes: int
    """How much the memory that this process holds on the device rose; negative if it fell."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How an engine was set up. `bedplate plan` prints it.

    With several ranks, the facts, sizes in bytes and times are those of the first.
    """

    config: Config
    folder: Path
    """The checkpoint's folder or, if it has none, its file. A hub model's is in the hub's cache."""
    files: tuple[Path, ...] = ()
    """The files that decide the weights."""
    device: str
    plugins: tuple[PluginStatus, ...]
    facts: Mapping[str, str]
    """What the device, its ops and the runners say of themselves."""
    adjustments: tuple[Adjustment, ...]
    """The adjustments in `config`, and any that the cache's size forced afterwards."""
    budget: MemoryBudget
    limits: tuple[MemoryLimit, ...]
    cache_cost: CacheCost
    num_blocks: int
    max_model_len: int
    """The context that requests get. It is below the config's only if the cache is too small."""
    warm_ups: tuple[WarmUp, ...]
    phases: tuple[Phase, ...]
    seed: int
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)
    """The checkpoint's values for sampling parameters that a request leaves out, by name."""
    reply_format: ReplyFormat | None = None
    """How a chat's replies are read. None without a chat template."""
    ranks: tuple[Plan, ...] = ()
    """Each rank's own plan, if there are several ranks."""
    kv_handshakes: Mapping[tuple[int, int], Mapping[str, Any]] = field(default_factory=dict)
    """What the KV connectors tell their peers, by pipeline rank and tensor rank."""

    @property
    def cache_bytes(self) -> int:
        """The size of the cache that was allocated."""
        return self.cache_cost.total_bytes(self.num_blocks)
