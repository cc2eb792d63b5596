"""`ModelExecutor`, through which the engine reaches its workers, and the in-process one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from bedplate.plugin import BedplateError, Progress, Step
from bedplate.worker.config import WorkerConfig, runs_in_process
from bedplate.worker.plan import Plan
from bedplate.worker.worker import StepResult, Worker

StepOutput: TypeAlias = tuple[int, StepResult]
"""A replica, and the result of its oldest step."""


class ModelExecutor(ABC):
    """Runs steps and calls on an engine's workers, one worker for each rank.

    Once no replica is left, its methods raise the failure of the last.
    """

    lost: Mapping[int, BedplateError] = {}
    """The replicas that have failed, and why."""

    @property
    @abstractmethod
    def counters(self) -> Mapping[str, int]:
        """The runners' counters, summed over the ranks. Other threads may read only this."""

    @abstractmethod
    def start(self, progress: Progress) -> Sequence[Plan]:
        """Start the workers, and return each one's plan. A failure leaves nothing to close."""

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
        """Start a step. A replica runs its steps and calls in the order that they were given."""

    @abstractmethod
    def collect(self, wait_s: float) -> Sequence[StepOutput]:
        """Return the finished steps, waiting up to `wait_s` for one. It also updates `lost`."""

    @abstractmethod
    def close(self) -> None:
        """Close the workers, which frees their devices."""


class InProcessExecutor(ModelExecutor):
    """Runs one worker, on the calling thread."""

    def __init__(self, config: WorkerConfig) -> None:
        self._worker = Worker(config)
        self._finished: list[StepOutput] = []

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
        if progress is not None:
            arguments = (*arguments, progress)
        return [getattr(self._worker, method)(*arguments)]

    def submit(self, replica: int, step: Step) -> None:
        result = self._worker.run(step)
        assert result is not None
        self._finished.append((replica, result))

    def collect(self, wait_s: float) -> Sequence[StepOutput]:
        finished, self._finished = self._finished, []
        return finished

    def close(self) -> None:
        self._worker.close()


def create_executor(config: WorkerConfig, is_closing: Callable[[], bool]) -> ModelExecutor:
    """Return the executor that the settings ask for. It stops waiting once `is_closing()`."""
    if runs_in_process(config.config.settings, config.hooks):
        return InProcessExecutor(config)
    from bedplate.executor.multiproc import MultiprocExecutor

    return MultiprocExecutor(config, is_closing)
