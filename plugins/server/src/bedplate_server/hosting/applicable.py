"""Decides which settings and adapters apply to a model, by previewing it with them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from bedplate import ModelError, Preview, SettingsError, UnsupportedError, preview
from bedplate.cli import EngineFlags
from bedplate.plugin import Logger, Progress
from bedplate_server.config.merge import ModelEntry, combine

_NAMING = ("speculative", "kv_connector")
_FOR_GENERATING = {
    *_NAMING,
    *("chat_template", "max_adapters", "max_adapter_rank", "max_images"),
    *("kv_cache_memory_bytes", "kv_cache_dtype", "mamba_cache_dtype", "max_state_snapshots"),
    *("enable_prefix_caching", "enable_chunked_prefill"),
}
# A model's shape or its checkpoint may rule these out.
_TRIED = (
    *("max_model_len", "max_num_batched_tokens", "quantization"),
    *("tensor_parallel_size", "pipeline_parallel_size"),
)
_REFUSALS = (ModelError, SettingsError, UnsupportedError)

_log = Logger("server")


def resolve(
    entry: ModelEntry, takes_adapters: bool, progress: Progress
) -> tuple[EngineFlags, Preview]:
    """Return the model's arguments, and what an engine would make of them."""

    def look(flags: EngineFlags) -> Preview:
        arguments = {**flags.settings, "options": flags.options, "adapters": flags.adapters}
        return preview(entry.source, progress=progress, **arguments)

    own, shared = entry.own, entry.shared
    if not (shared.settings or shared.options or shared.adapters):
        return own, look(own)
    try:
        found = look(_without(combine(own, shared), _FOR_GENERATING))
    except _REFUSALS:
        found = look(_without(combine(own, _without(shared, _TRIED)), _FOR_GENERATING))
        for name in [name for name in _TRIED if name in shared.settings]:
            later = _TRIED[_TRIED.index(name) + 1 :]
            try:
                look(_without(combine(own, _without(shared, later)), _FOR_GENERATING))
            except _REFUSALS as error:
                report = _log.warning if "generate" in found.tasks else _log.info
                report(f"{name} does not apply to {entry.names[0]}. {error}")
                shared = _without(shared, [name])
    generates = "generate" in found.tasks
    if not generates:
        shared = _without(shared, _FOR_GENERATING)
    adapters = entry.shared.adapters if generates and takes_adapters else {}
    flags = combine(own, replace(shared, adapters=adapters))
    return flags, look(flags)


def find_lost(source: str, adapters: Mapping[str, str], arguments: Mapping[str, Any]) -> list[str]:
    """Return the adapters that no longer load. Raises if the model itself does not."""
    preview(source, **arguments)
    lost = []
    for name, path in adapters.items():
        try:
            preview(source, adapters={name: path}, **arguments)
        except _REFUSALS as error:
            _log.warning(f"The adapter {name!r} no longer loads, so it is dropped. {error}")
            lost.append(name)
    return lost


def _without(flags: EngineFlags, settings: Collection[str]) -> EngineFlags:
    """Leave out these settings, the options of the plugins that they name, and the adapters."""
    plugins = {flags.settings.get(name) for name in _NAMING if name in settings}
    return EngineFlags(
        settings={key: value for key, value in flags.settings.items() if key not in settings},
        options={k: v for k, v in flags.options.items() if k.rpartition(".")[0] not in plugins},
    )
