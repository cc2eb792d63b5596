"""The engine's thread: it starts the worker, runs steps while there is work, and closes it."""

from __future__ import annotations

import atexit
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from queue import Empty, SimpleQueue

from loguru import logger

from bedplate.engine.batcher import Batcher
from bedplate.engine.outputs import Stats
from bedplate.engine.request import Request
from bedplate.engine.speculation import Speculator
from bedplate.plugin import EngineError, Progress
from bedplate.worker.executor import make_executor
from bedplate.worker.launch import Launch
from bedplate.worker.plan import Plan

_Command = Callable[[Batcher], None]

_IDLE_CHECK_S = 1.0

_loops: weakref.WeakSet[Loop] = weakref.WeakSet()


class Loop:
    """Other threads reach it only through a queue that takes no lock, so finalisers may too.

    It refers to no engine and no stream, which can therefore be collected while it runs.
    """

    plan: Plan

    def __init__(self, launch: Launch, progress: Progress) -> None:
        """Return once the worker is ready. An interrupt cancels it, and waits for its clean-up."""
        self.is_closed = False
        make_drafter = launch.hooks.drafter(launch.config)
        self._speculator = Speculator(launch.config, make_drafter) if make_drafter else None
        self._progress: Progress | None = progress
        self._failure: BaseException | None = None
        self._inbox: SimpleQueue[_Command] = SimpleQueue()
        self._ended = threading.Event()
        started: SimpleQueue[BaseException | None] = SimpleQueue()
        # The interpreter waits for other threads before it runs the exit handler that stops this.
        self._thread = threading.Thread(
            target=self._main, args=(launch, started), name="bedplate-engine", daemon=True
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
        return replace(self._batcher.stats, counters=self._worker.counters)

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue requests, to start in the same step. Each is sure of a result or an error."""
        if threading.current_thread() is self._thread:
            raise EngineError("A plugin called the engine from inside a step, which cannot finish.")
        self.check_open()
        self._inbox.put(lambda batcher: batcher.add(requests))
        # The thread empties the inbox after it sets the flag, so one of us sees the other.
        self.check_open()

    def check_open(self) -> None:
        if self.is_closed:
            raise self._make_error()
        if not self._thread.is_alive():
            raise EngineError("An engine does not survive a fork. Create one in each process.")

    def abort(self, requests: Sequence[Request]) -> None:
        if not self.is_closed:
            self._inbox.put(lambda batcher: batcher.abort(requests))

    def stop(self) -> None:
        """Have the thread end after its present step, without waiting for that."""
        self.is_closed = True
        self._inbox.put(lambda batcher: None)

    def close(self) -> None:
        self.stop()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            # An interrupted `join` can take a live thread for dead, so the long wait is not one.
            self._ended.wait()
            self._thread.join()

    def _main(self, launch: Launch, started: SimpleQueue[BaseException | None]) -> None:
        try:
            try:
                worker = self._worker = make_executor(launch, lambda: self.is_closed)
                self.plan = worker.start(self._report)
            except BaseException as error:
                started.put(error)
                return
            finally:
                self._progress = None  # It may refer to whatever owns the engine.
            self._batcher = Batcher(
                self.plan.config, self.plan.num_blocks, worker.run, self._speculator
            )
            started.put(None)
            self._serve()
            try:
                worker.close()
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
        batcher = self._batcher
        try:
            while not self.is_closed:
                if batcher.is_idle or not self._inbox.empty():
                    self._await_command()(batcher)
                    self._obey()
                    batcher.publish()
                if not (batcher.is_idle or self.is_closed):
                    batcher.step()
                    batcher.publish()
        except BaseException as error:
            logger.opt(exception=error).error("The worker failed, so the engine is closing")
            self._failure = error
            self.is_closed = True
            batcher.fail_all(self._make_error)
        self._obey()
        batcher.fail_all(self._make_error)
        batcher.publish()

    def _await_command(self) -> _Command:
        """An idle engine should not look healthy once its worker has died."""
        while True:
            try:
                return self._inbox.get(timeout=_IDLE_CHECK_S)
            except Empty:
                self._worker.check_alive()

    def _obey(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()(self._batcher)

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
