"""The driver sends a launch, then steps and calls, then None to close. The rest are answers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from bedplate.plugin import BedplateError


class Call(NamedTuple):
    """Of a method of `Worker`. The child outlives its failure."""

    method: str
    arguments: tuple[Any, ...]
    takes_progress: bool


class Done(NamedTuple):
    result: Any
    counters: Mapping[str, int]


class Failed(NamedTuple):
    error: BedplateError
    traceback: str
    is_fatal: bool = True


class Progressed(NamedTuple):
    """The child waits to hear whether it should go on."""

    task: str
    done: int
    total: int


class Logged(NamedTuple):
    level: str
    text: str
    traceback: str


class WorkerError(Exception):
    """Stands for an exception in the child, whose own class the driver may be unable to import."""
