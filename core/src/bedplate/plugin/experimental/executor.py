"""Putting workers on machines. The core does all the talking to them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from bedplate.plugin.runner import Progress


class WorkerProcess(ABC):
    """A running worker, and the channel to it.

    One thread sends, another receives, and a third may end the worker meanwhile.
    """

    pid: int
    machine: str
    """Equal for workers that share cores and cards."""
    address: str
    """The IP address at which the other workers reach its machine."""

    @abstractmethod
    def send(self, message: bytes) -> None:
        """Deliver messages in order. Drop them if the worker has gone, which `receive` reports."""

    @abstractmethod
    def receive(self) -> bytes:
        """Wait for the worker's next message.

        Once the worker has gone, raise `EOFError` with the rest of a sentence that says how, such
        as "exited with status 1."
        """

    @abstractmethod
    def end(self, grace_s: float) -> None:
        """Give the worker this long to exit, then kill it. Repeats are harmless."""


Spawn: TypeAlias = Callable[[Mapping[str, str]], WorkerProcess]
"""Starts a worker on the caller's machine, with these variables added to its environment.

It can be pickled. The worker is killed when the calling thread ends.
"""


class Executor(ABC):
    """Starts the worker processes on machines of its choice. Runs on the engine thread."""

    @abstractmethod
    def start(self, count: int, spawn: Spawn, progress: Progress) -> Sequence[WorkerProcess]:
        """Return a process for each rank. Neighbours talk most, so keep those on one machine.

        Call `progress` during a wait, and let its exceptions pass: that cancels the start.
        """

    def close(self) -> None:
        """Give back what `start` took, even if that failed. The workers it returned have ended."""
