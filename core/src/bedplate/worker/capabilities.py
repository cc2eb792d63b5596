"""Refusing, before any weight loads, what the device says that it cannot do."""

from __future__ import annotations

from collections.abc import Sequence

from bedplate.plugin import Capabilities, Config, PluginError, UnsupportedError
from bedplate.worker.plugins import Plugin


def check_capabilities(offered: Capabilities, config: Config, plugins: Sequence[Plugin]) -> None:
    device = config.settings.device
    wishes: list[tuple[str, str | None, Sequence[str]]] = [
        ("dtype", config.dtype, offered.dtypes),
        ("kv_cache_dtype", config.kv_cache_dtype, offered.kv_cache_dtypes),
        ("quantization", config.settings.quantization, offered.quantizations),
    ]
    for setting, wanted, supported in wishes:
        if wanted is not None and wanted not in supported:
            remedy = f"Choose from: {', '.join(supported)}." if supported else "Leave it out."
            raise UnsupportedError(
                f"Device {device!r} does not support {setting}={wanted!r}. {remedy}"
            )

    for layer in config.model.layers:
        if not isinstance(layer, tuple(offered.layers)):
            raise UnsupportedError(
                f"Device {device!r} does not run {config.model.architecture}, which has a "
                f"{type(layer).__name__} layer. Update its plugin, or choose another device."
            )

    for plugin in plugins:
        layouts = plugin.manifest.cache_layouts
        if plugin.error or layouts is None or offered.cache_layout in layouts:
            continue
        mismatch = PluginError(
            plugin.name,
            f"needs the cache layout {' or '.join(layouts)}, but device {device!r} has "
            f"{offered.cache_layout}.",
        )
        if plugin.required:
            raise UnsupportedError(f"{mismatch} Choose another device, or leave the plugin out.")
        plugin.leave_out(mismatch)
