"""The engine's thread: it starts the worker, runs steps while there is work, and closes it."""

from __future__ import annotations

import atexit
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any

from loguru import logger

from bedplate.engine.errand import Errand, ResultT
from bedplate.engine.intake import Intake
from bedplate.engine.outputs import Stats
from bedplate.engine.request import Request
from bedplate.engine.station import Station
from bedplate.plugin import EngineError, Progress
from bedplate.worker.workers import Workers

_IDLE_CHECK_S = 1.0

_loops: weakref.WeakSet[Loop] = weakref.WeakSet()


class Loop:
    """Other threads reach it only through a queue that takes no lock, so finalisers may too.

    It refers to no engine and no stream, which can therefore be collected while it runs.
    """

    station: Station

    def __init__(self, intake: Intake, progress: Progress) -> None:
        """Return once the worker is ready. An interrupt cancels it, and waits for its clean-up."""
        self.is_closed = False
        self._progress: Progress | None = progress
        self._failure: BaseException | None = None
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._line: deque[Errand[Any] | Sequence[Request]] = deque()
        """What has yet to reach the station, in order. Only the engine's thread touches it."""
        self._ended = threading.Event()
        started: SimpleQueue[BaseException | None] = SimpleQueue()
        # The interpreter waits for other threads before it runs the exit handler that stops this.
        # A thread holds its arguments to its end, so it gets a list that it can empty.
        self._thread = threading.Thread(
            target=self._main, args=([intake], started), name="bedplate-engine", daemon=True
        )
        _loops.add(self)
        try:
            self._thread.start()
            if error := started.get():
                raise error
        except BaseException:
            self.close()
            raise
        # The last handler runs first, and this one must precede those of torch and the SDK.
        atexit.unregister(_close_all)
        atexit.register(_close_all)

    @property
    def stats(self) -> Stats:
        return replace(self.station.dispatcher.stats, counters=self.station.workers.counters)

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue requests, to start in the same step. Each is sure of a result or an error."""
        self._post(lambda: self._line.append(requests))

    def send(self, errand: Errand[ResultT]) -> Errand[ResultT]:
        """Queue an errand. It too is sure of a result or an error."""
        self._post(lambda: self._queue_errand(errand))
        return errand

    def check_open(self) -> None:
        if self.is_closed:
            raise self._make_error()
        if not self._thread.is_alive():
            raise EngineError("An engine does not survive a fork. Create one in each process.")

    def abort(self, requests: Sequence[Request]) -> None:
        if not self.is_closed:
            self._inbox.put(lambda: self.station.dispatcher.abort(requests))

    def stop(self) -> None:
        """Have the thread end after its present step, without waiting for that."""
        self.is_closed = True
        self._inbox.put(lambda: None)

    def close(self) -> None:
        self.stop()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            # An interrupted `join` can take a live thread for dead, so the long wait is not one.
            self._ended.wait()
            self._thread.join()

    def _post(self, command: Callable[[], object]) -> None:
        if threading.current_thread() is self._thread:
            raise EngineError("A plugin called the engine from inside a step, which cannot finish.")
        self.check_open()
        self._inbox.put(command)
        # The thread empties the inbox after it sets the flag, so one of us sees the other.
        self.check_open()

    def _main(self, first: list[Intake], started: SimpleQueue[BaseException | None]) -> None:
        try:
            try:
                station = Station(Workers(first[0].launch, lambda: self.is_closed))
                station.start(first.pop(), self._report)
            except BaseException as error:
                started.put(error)
                return
            finally:
                self._progress = None  # It may refer to whatever owns the engine.
            self.station = station
            started.put(None)
            self._serve()
            try:
                station.close()
            except Exception:
                logger.exception("The worker failed to close")
        finally:
            self._ended.set()

    def _report(self, task: str, done: int, total: int) -> None:
        if self.is_closed:
            raise EngineError("The engine's start was cancelled.")
        if self._progress:
            self._progress(task, done, total)

    def _serve(self) -> None:
        station = self.station
        try:
            while not self.is_closed:
                if not self._inbox.empty() or (station.dispatcher.is_idle and not self._line):
                    self._await_command()()
                    self._obey()
                if self._line:
                    self._advance_line()
                    station.dispatcher.publish()
                if not (station.dispatcher.is_idle or self.is_closed):
                    station.step()
                station.dispatcher.publish()
        except BaseException as error:
            logger.opt(exception=error).error("The worker failed, so the engine is closing")
            self._failure = error
            self.is_closed = True
            station.dispatcher.fail_all(self._make_error)
        self._obey()
        while self._line:
            waiting = self._line.popleft()
            if isinstance(waiting, Errand):
                waiting.fail(self._make_error())
            else:
                for request in waiting:
                    station.dispatcher.refuse(request, self._make_error())
        station.dispatcher.fail_all(self._make_error)
        station.dispatcher.publish()

    def _await_command(self) -> Callable[[], object]:
        """Wait for a command. Meanwhile, give back spare memory and notice a worker's death."""
        while True:
            try:
                return self._inbox.get(timeout=_IDLE_CHECK_S)
            except Empty:
                self.station.dispatcher.shrink_caches()
                self.station.dispatcher.collect()
                self.station.dispatcher.publish()

    def _obey(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()

    def _queue_errand(self, errand: Errand[Any]) -> None:
        line = self._line
        waits = (i for i, each in enumerate(line) if isinstance(each, Errand) and each.in_turn)
        line.insert(len(line) if errand.in_turn else next(waits, len(line)), errand)

    def _advance_line(self) -> None:
        station = self.station
        while self._line and not self.is_closed:
            waiting = self._line[0]
            if not isinstance(waiting, Errand):
                # One that was aborted while it waited has no members.
                station.admit([request for request in waiting if request.members])
            elif waiting.needs_quiet and not (station.dispatcher.is_idle or waiting.is_cancelled):
                return
            self._line.popleft()
            if isinstance(waiting, Errand):
                station.dispatcher.publish()  # A load replaces the dispatcher.
                waiting.run(station, lambda: self.is_closed)
                if not self.is_closed:
                    station.dispatcher.collect()

    def _make_error(self) -> EngineError:
        """Return a new error each time, since raising one writes its traceback."""
        if self._failure is None:
            return EngineError("The engine is closed. Create a new one.")
        error = EngineError(
            f"The worker failed, which closed the engine: {type(self._failure).__name__}: "
            f"{self._failure}"
        )
        error.__cause__ = self._failure
        return error


@atexit.register
def _close_all() -> None:
    """A thread that is still inside torch when the interpreter ends aborts the process."""
    for loop in list(_loops):
        loop.close()
