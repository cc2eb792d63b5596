"""Carrying a `Launch` to another process, where its plugins are loaded again."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, replace

# Unlike pickle, it carries classes of the main script without running that script again.
import cloudpickle

from bedplate.plugin import CONTRACT_VERSION, Manifest, PluginError
from bedplate.worker.hooks import Hooks
from bedplate.worker.launch import Launch
from bedplate.worker.plugins import Plugin, import_object, summarise


@dataclass(frozen=True, kw_only=True)
class PackedLaunch:
    plugins: list[tuple[Plugin, bytes | None]]
    """Each without its code, which is pickled beside it unless it has an import path."""
    rest: bytes
    """It may hold the plugins' classes, so it is unpickled after them."""


def pack(launch: Launch) -> PackedLaunch:
    blank = Manifest(contract=CONTRACT_VERSION)
    plugins = [
        (replace(plugin, implementation=None, impls=[], manifest=blank), _pickle(plugin))
        for plugin in launch.hooks.plugins
    ]
    rest = cloudpickle.dumps((launch.config, launch.folder, launch.model_class))
    return PackedLaunch(plugins=plugins, rest=rest)


def unpack(packed: PackedLaunch) -> Launch:
    for plugin, pickled in packed.plugins:
        if not plugin.error:
            plugin.adopt(_load(plugin, pickled))
    config, folder, model_class = pickle.loads(packed.rest)
    hooks = Hooks([plugin for plugin, _ in packed.plugins])
    return Launch(config=config, folder=folder, model_class=model_class, hooks=hooks)


def _pickle(plugin: Plugin) -> bytes | None:
    if plugin.import_path or plugin.error:
        return None
    try:
        pickled: bytes = cloudpickle.dumps(plugin.implementation)
    except Exception as error:
        raise PluginError(
            plugin.name,
            f"cannot be sent to the worker's process: {summarise(error)}. Make it picklable, "
            "for instance by opening files and making locks inside its hooks.",
        ) from error
    return pickled


def _load(plugin: Plugin, pickled: bytes | None) -> object:
    try:
        return pickle.loads(pickled) if pickled else import_object(str(plugin.import_path))
    except Exception as error:
        raise PluginError(
            plugin.name,
            f"cannot be loaded in the worker's process: {summarise(error)}. "
            "Define it in the main script, or in a module that `sys.path` leads to.",
        ) from error
