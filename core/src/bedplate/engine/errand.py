"""Work for the engine's thread that is not a request, such as a sleep or a load."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from bedplate.engine.station import Station
from bedplate.plugin import EngineError, Progress

ResultT = TypeVar("ResultT")


class Errand(Generic[ResultT]):
    """A caller that stops waiting cancels it: at once or, if it has begun, at its next report."""

    def __init__(
        self,
        work: Callable[[Station, Progress], ResultT],
        progress: Progress | None = None,
        *,
        in_turn: bool = False,
        needs_quiet: bool = False,
    ) -> None:
        self.in_turn = in_turn or needs_quiet
        """It does not overtake an errand that is waiting."""
        self.needs_quiet = needs_quiet
        """Open requests finish before it, and later ones wait for it."""
        self._work = work
        self._progress = progress
        self._future: Future[ResultT] = Future()
        self._is_abandoned = False

    @property
    def is_cancelled(self) -> bool:
        return self._future.cancelled()

    def run(self, station: Station, is_closing: Callable[[], bool]) -> None:
        def report(task: str, done: int, total: int) -> None:
            if self._is_abandoned or is_closing():
                raise EngineError("It was cancelled.")
            if self._progress:
                self._progress(task, done, total)

        if self._future.set_running_or_notify_cancel():
            try:
                result = self._work(station, report)
            except BaseException as error:
                station.dispatcher.publish()
                self._future.set_exception(error)
            else:
                station.dispatcher.publish()
                self._future.set_result(result)

    def fail(self, error: EngineError) -> None:
        if self._future.set_running_or_notify_cancel():
            self._future.set_exception(error)

    def result(self) -> ResultT:
        try:
            return self._future.result()
        finally:
            self._abandon()

    async def awaited_result(self) -> ResultT:
        import asyncio  # It would slow the start of every program that does not use it.

        try:
            return await asyncio.wrap_future(self._future)
        finally:
            self._abandon()

    def _abandon(self) -> None:
        self._is_abandoned = True
        self._future.cancel()
