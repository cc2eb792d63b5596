"""The driver sends an assignment, then steps and calls, then None to exit. The rest are answers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from bedplate.plugin import BedplateError, Placement
from bedplate.worker.placing import Rendezvous
from bedplate.worker.spawn.packing import PackedLaunch

BEAT_INTERVAL_S = 0.5


class Listen(NamedTuple):
    """Before its assignment, a group's first rank opens a port at which the others can meet it."""

    address: str


class Assignment(NamedTuple):
    launch: PackedLaunch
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
