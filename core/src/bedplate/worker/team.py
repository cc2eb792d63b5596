"""Reaching an engine's workers, wherever they run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from bedplate.plugin import BedplateError, Progress, Step
from bedplate.worker.launch import Launch
from bedplate.worker.plan import Plan
from bedplate.worker.worker import Worker

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Finished: TypeAlias = "tuple[int, Sequence[NDArray[np.float32] | None]]"
"""A replica, and what each of its ranks returned for its oldest step."""


class Team(ABC):
    """Once no replica is left, its methods raise the last one's failure."""

    lost: Mapping[int, BedplateError] = {}
    """The replicas that have failed, and why."""

    @property
    @abstractmethod
    def counters(self) -> Mapping[str, int]:
        """The sums of the ranks'. Only this is for other threads."""

    @abstractmethod
    def start(self, progress: Progress) -> Sequence[Plan]:
        """A start that fails leaves nothing to close."""

    @abstractmethod
    def call(
        self,
        method: str,
        *arguments: object,
        progress: Progress | None = None,
        replica: int | None = None,
    ) -> Sequence[Any]:
        """Call a method of `Worker` on the ranks of one replica, or of all that are left."""

    @abstractmethod
    def submit(self, replica: int, step: Step) -> None:
        """A replica runs its steps and calls in the order in which they were given."""

    @abstractmethod
    def collect(self, wait_s: float) -> Sequence[Finished]:
        """Return the steps that have finished, waiting up to this long for news."""

    @abstractmethod
    def close(self) -> None: ...


class InProcess(Team):
    """One worker, on the caller's thread."""

    def __init__(self, launch: Launch) -> None:
        self._worker = Worker(launch)
        self._finished: list[Finished] = []

    @property
    def counters(self) -> Mapping[str, int]:
        return self._worker.counters

    def start(self, progress: Progress) -> Sequence[Plan]:
        return [self._worker.start(progress)]

    def call(
        self,
        method: str,
        *arguments: object,
        progress: Progress | None = None,
        replica: int | None = None,
    ) -> Sequence[Any]:
        return [
            getattr(self._worker, method)(*arguments, *([] if progress is None else [progress]))
        ]

    def submit(self, replica: int, step: Step) -> None:
        self._finished.append((replica, [self._worker.run(step)]))

    def collect(self, wait_s: float) -> Sequence[Finished]:
        finished, self._finished = self._finished, []
        return finished

    def close(self) -> None:
        self._worker.close()
