"""The core's default answers to hooks, used where no plugin gives one."""

from __future__ import annotations

from bedplate.checkpoint.plain import PlainCheckpoint, open_plain
from bedplate.plugin import (
    PLAIN_LAYOUT,
    Cache,
    CacheCost,
    Config,
    Device,
    Ops,
    PluginError,
    Runner,
    hookimpl,
)
from bedplate.plugin.experimental import Repository

CORE = "core"
"""Stands for a plugin's name in the adjustments and limits that the core makes."""


@hookimpl(trylast=True)
def bedplate_checkpoint(repository: Repository) -> PlainCheckpoint:
    return open_plain(repository)


@hookimpl(trylast=True)
def bedplate_ops(fallback: Ops) -> Ops:
    return fallback


@hookimpl(trylast=True)
def bedplate_wrap_graph(runner: Runner) -> Runner:
    return runner


@hookimpl(trylast=True)
def bedplate_cache_cost(config: Config) -> CacheCost:
    from bedplate.reference.cache import reference_cache_cost

    return reference_cache_cost(config)


@hookimpl(trylast=True)
def bedplate_allocate_cache(config: Config, device: Device, num_blocks: int) -> Cache:
    from bedplate.reference.cache import ReferenceCache

    if (layout := device.capabilities.cache_layout) != PLAIN_LAYOUT:
        raise PluginError(
            str(config.settings.device),
            f"has the cache layout {layout!r}, so it must answer bedplate_allocate_cache.",
        )
    return ReferenceCache(config, device.torch_device, num_blocks)
