"""What the child sends back. The driver sends it a launch, then steps, then None to close it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from bedplate.plugin import BedplateError


class Done(NamedTuple):
    result: Any
    counters: Mapping[str, int]


class Failed(NamedTuple):
    error: BedplateError
    traceback: str


class Progressed(NamedTuple):
    task: str
    done: int
    total: int


class Logged(NamedTuple):
    level: str
    text: str
    traceback: str


class WorkerError(Exception):
    """Stands for an exception in the child, whose own class the driver may be unable to import."""
