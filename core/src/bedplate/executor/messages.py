"""What the driver and a worker process send each other.

The driver sends an `Assignment`, then `Step`s and `Call`s, and at last None. Some of a worker's
messages are questions, after which it waits for a `Reply`.
"""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

# Unlike pickle, it carries classes of the main script without running that script again.
import cloudpickle

from bedplate.hooks.loader import Plugin, import_plugin
from bedplate.hooks.manager import Hooks
from bedplate.plugin import CONTRACT_VERSION, BedplateError, Manifest, Placement, PluginError
from bedplate.plugin.errors import summarise
from bedplate.worker.config import WorkerConfig
from bedplate.worker.ranks import Rendezvous
from bedplate.worker.worker import StepResult

HEARTBEAT_INTERVAL_S = 0.5


class PackedConfig(NamedTuple):
    """A `WorkerConfig` on its way to another process, which loads its plugins again."""

    plugins: list[tuple[Plugin, str | bytes]]
    """Each plugin without its code, and the import path or the pickle that gives the code."""
    rest: bytes
    """The other fields. They may hold the plugins' classes, so they are unpickled last."""

    def unpack(self) -> WorkerConfig:
        for plugin, source in self.plugins:
            if not plugin.error:
                problem = "cannot be loaded in the worker's process"
                advice = "Define it in the main script, or in a module that `sys.path` leads to."
                plugin.adopt(import_plugin(source, plugin.name, problem, advice))
        hooks = Hooks([plugin for plugin, _ in self.plugins])
        return WorkerConfig(**pickle.loads(self.rest), hooks=hooks)


def pack(config: WorkerConfig) -> PackedConfig:
    blank = Manifest(contract=CONTRACT_VERSION)
    plugins = [
        (replace(plugin, implementation=None, impls=[], manifest=blank), _source_of(plugin))
        for plugin in config.hooks.plugins
    ]
    rest = {
        "config": config.config,
        "checkpoint": config.checkpoint,
        "model_class": config.model_class,
    }
    return PackedConfig(plugins, cloudpickle.dumps(rest))


def _source_of(plugin: Plugin) -> str | bytes:
    try:
        return plugin.import_path or cloudpickle.dumps(plugin.implementation)
    except Exception as error:
        raise PluginError(
            plugin.name,
            f"cannot be sent to the worker's process: {summarise(error)}. Make it picklable, "
            "for instance by opening files and making locks inside its hooks.",
        ) from error


class Listen(NamedTuple):
    """Asks a group's first rank, before its assignment, to open the group's rendezvous port."""

    address: str


class Assignment(NamedTuple):
    """Tells a process which worker to start."""

    config: PackedConfig
    placement: Placement
    rendezvous: Rendezvous | None


class Call(NamedTuple):
    """Asks a worker to call one of its methods. The process survives a `BedplateError` there."""

    method: str
    arguments: tuple[Any, ...]
    takes_progress: bool


class Reply(NamedTuple):
    """The driver's answer to a worker's question."""

    value: Any


class CallDone(NamedTuple):
    """A worker's answer to `Listen`, `Assignment` or `Call`."""

    result: Any
    counters: Mapping[str, int]


class StepDone(NamedTuple):
    """A worker's answer to a `Step`, with its part of the result if it has one."""

    result: StepResult | None
    counters: Mapping[str, int]


class Failed(NamedTuple):
    """A worker's error. After a fatal one, the worker only waits to be ended."""

    error: BedplateError
    traceback: str
    is_fatal: bool = True

    def with_cause(self) -> BedplateError:
        self.error.__cause__ = WorkerError(self.traceback)
        return self.error


class Progressed(NamedTuple):
    """A question: the worker reports its progress, and asks whether to go on."""

    task: str
    done: int
    total: int


class Objection(NamedTuple):
    """A question: the worker has its failure noted, before that can make other ranks fail."""

    failure: Failed


class Vote(NamedTuple):
    """A question: the worker asks for the least of all ranks' values, or None if one failed."""

    value: int | None


class Logged(NamedTuple):
    """A worker's log record."""

    level: str
    text: str
    traceback: str


class Heartbeat(NamedTuple):
    """Shows that a rank's process has not been stopped or cut off."""


class WorkerError(Exception):
    """A worker's traceback, in place of an exception whose class the driver might not import."""
