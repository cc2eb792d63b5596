"""Carrying a `WorkerConfig` to another process, where its plugins are loaded again."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

# Unlike pickle, it carries classes of the main script without running that script again.
import cloudpickle

from bedplate.hooks.loader import Plugin, import_object
from bedplate.hooks.manager import Hooks
from bedplate.plugin import CONTRACT_VERSION, BedplateError, Manifest, Placement, PluginError
from bedplate.plugin.errors import summarise
from bedplate.worker.config import WorkerConfig
from bedplate.worker.ranks import Rendezvous


@dataclass(frozen=True, kw_only=True)
class PackedConfig:
    plugins: list[tuple[Plugin, bytes | None]]
    """Each without its code, which is pickled beside it unless it has an import path."""
    rest: bytes
    """It may hold the plugins' classes, so it is unpickled after them."""


def pack(launch: WorkerConfig) -> PackedConfig:
    blank = Manifest(contract=CONTRACT_VERSION)
    plugins = [
        (replace(plugin, implementation=None, impls=[], manifest=blank), _pickle(plugin))
        for plugin in launch.hooks.plugins
    ]
    rest = cloudpickle.dumps((launch.config, launch.folder, launch.model_class))
    return PackedConfig(plugins=plugins, rest=rest)


def unpack(packed: PackedConfig) -> WorkerConfig:
    for plugin, pickled in packed.plugins:
        if not plugin.error:
            plugin.adopt(_load(plugin, pickled))
    config, folder, model_class = pickle.loads(packed.rest)
    hooks = Hooks([plugin for plugin, _ in packed.plugins])
    return WorkerConfig(config=config, folder=folder, model_class=model_class, hooks=hooks)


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


BEAT_INTERVAL_S = 0.5


class Listen(NamedTuple):
    """Before its assignment, a group's first rank opens a port at which the others can meet it."""

    address: str


class Assignment(NamedTuple):
    launch: PackedConfig
    placement: Placement
    rendezvous: Rendezvous | None


class Call(NamedTuple):
    """Of a method of `Worker`. The child outlives its failure."""

    method: str
    arguments: tuple[Any, ...]
    takes_progress: bool


class Reply(NamedTuple):
    """To a message after which the child waits."""

    value: Any


class Done(NamedTuple):
    result: Any
    counters: Mapping[str, int]


class Ran(NamedTuple):
    logits: Any
    counters: Mapping[str, int]


class Failed(NamedTuple):
    error: BedplateError
    traceback: str
    is_fatal: bool = True

    def with_cause(self) -> BedplateError:
        self.error.__cause__ = WorkerError(self.traceback)
        return self.error


class Progressed(NamedTuple):
    """The child waits to hear whether it should go on."""

    task: str
    done: int
    total: int


class Objection(NamedTuple):
    """The child waits until this is noted, so the failures that it goes on to cause come second."""

    failure: Failed


class Vote(NamedTuple):
    """The child waits for the least of everyone's values, or for None if any has failed."""

    value: int | None


class Logged(NamedTuple):
    level: str
    text: str
    traceback: str


class Beat(NamedTuple):
    """The process has not been stopped."""


class WorkerError(Exception):
    """Stands for an exception in the child, whose own class the driver may be unable to import."""
