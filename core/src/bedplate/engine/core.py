"""`EngineCore`: the engine thread, which turns requests into steps and steps into outputs."""

from __future__ import annotations

import atexit
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from loguru import logger

from bedplate.engine.commands import Command, ResultT
from bedplate.engine.request import Request, RequestOutput, deliver
from bedplate.engine.scheduler import Scheduler
from bedplate.engine.served_model import ServedModel, no_model_error, sum_stats
from bedplate.engine.tracing import StepTimer, Tracer
from bedplate.executor.base import ModelExecutor, StepOutput
from bedplate.plugin import BedplateError, EngineError, GroupShape

_IDLE_CHECK_S = 1.0
# While a replica or a stage is free, new requests should not have to wait for the busy ones.
_BRIEF_WAIT_S, _LONG_WAIT_S = 0.005, 0.1

_cores: weakref.WeakSet[EngineCore] = weakref.WeakSet()


class EngineCore:
    """Routes requests to replicas and steps them, on the engine thread.

    Other threads may read its attributes and call `start`, `submit`, `send`, `abort`, `stop` and
    `close`. Those use a queue that takes no lock, so finalisers may call them too. It refers to
    no engine and no stream, which can therefore be collected while it runs.
    """

    executor: ModelExecutor
    tracer: Tracer

    def __init__(self) -> None:
        self.model: ServedModel | None = None
        self.is_closed = False
        self.stats = sum_stats([])
        """Updated before outputs are delivered, so it is never behind what a caller has seen."""
        self.outputs: list[RequestOutput] = []
        """What callers will get at the next `publish`. The schedulers add to it."""
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._pending: deque[Command[Any] | Sequence[Request]] = deque()
        """Commands and requests that have left the inbox, in the order that they will start."""
        self._finished: list[StepOutput] = []
        self._failure: BaseException | None = None
        self._ended = threading.Event()
        # A daemon, or the interpreter would wait for it before the exit handler that stops it.
        self._thread = threading.Thread(target=self._main, name="bedplate-engine", daemon=True)

    def step(self, model: ServedModel) -> None:
        """Start every step that can start, then update the schedulers with those that finished."""
        if model.in_lockstep:
            self._submit_in_lockstep(model)
        else:
            for replica, scheduler in model.schedulers.items():
                while step := scheduler.schedule(self._step_timer(model, replica)):
                    self.executor.submit(replica, step)
        for replica, result in self._collect(model):
            model.schedulers[replica].update(*result)

    def publish(self) -> None:
        """Update `stats`, then deliver the outputs."""
        self.stats = self.model.stats() if self.model else sum_stats([])
        outputs, self.outputs[:] = self.outputs[:], []
        if outputs and (unheard := deliver(outputs)):
            self._abort(unheard)
            self.publish()

    def start(self, command: Command[None]) -> None:
        """Start the thread with the command that loads the first model, and wait for that.

        An interrupt cancels the command, and waits for its clean-up.
        """
        _cores.add(self)
        self._pending.append(command)
        try:
            self._thread.start()
            command.result()
        except BaseException:
            self.close()
            raise
        # The last handler runs first, and this one must precede those of torch and the SDK.
        atexit.unregister(_close_all)
        atexit.register(_close_all)

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue requests, to start in the same step. Each will get a result or an error."""
        self._post(partial(self._pending.append, requests))

    def send(self, command: Command[ResultT]) -> Command[ResultT]:
        """Queue a command, and return it. It will get a result or an error."""
        self._post(partial(self._queue_command, command))
        return command

    def abort(self, requests: Sequence[Request]) -> None:
        if not self.is_closed:
            self._inbox.put(partial(self._abort, requests))

    def stop(self) -> None:
        """Have the thread end after its present step, without waiting for that."""
        self.is_closed = True
        self._inbox.put(lambda: None)

    def close(self) -> None:
        """Stop the thread, and wait until it has closed the workers."""
        self.stop()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            # An interrupted `join` can take a live thread for dead, so the long wait is not one.
            self._ended.wait()
            self._thread.join()

    def check_open(self) -> None:
        if self.is_closed:
            raise self._closed_error()
        if not self._thread.is_alive():
            raise EngineError("An engine does not survive a fork. Create one in each process.")

    def need_model(self) -> ServedModel:
        if (model := self.model) is None:
            raise no_model_error()
        return model

    def _post(self, action: Callable[[], object]) -> None:
        if threading.current_thread() is self._thread:
            raise EngineError("A plugin called the engine from inside a step, which cannot finish.")
        self.check_open()
        self._inbox.put(action)
        # The thread empties the inbox after it sets the flag, so one of us sees the other.
        self.check_open()

    def _main(self) -> None:
        try:
            self._run_first_command()
            if self.model:
                self._serve()
                self._fail_everything()
                self._close_workers()
        finally:
            self._ended.set()

    def _run_first_command(self) -> None:
        command = self._pending.popleft()
        assert isinstance(command, Command)
        command.run(self)

    def _serve(self) -> None:
        """The engine's loop: take what callers have sent, run a step, and deliver the outputs."""
        try:
            while not self.is_closed:
                if self._is_idle and not self._pending:
                    self._wait_for_inbox()
                self._empty_inbox()
                if self._pending:
                    self._start_pending()
                    self.publish()
                if self.model and not (self._is_idle or self.is_closed):
                    with self.tracer.around_step(self.model):
                        self.step(self.model)
                self.publish()
        except BaseException as error:
            logger.opt(exception=error).error("The worker failed, so the engine is closing")
            self._failure = error
            self.is_closed = True

    @property
    def _schedulers(self) -> dict[int, Scheduler]:
        return self.model.schedulers if self.model else {}

    @property
    def _is_idle(self) -> bool:
        return all(scheduler.is_idle for scheduler in self._schedulers.values())

    def _wait_for_inbox(self) -> None:
        """Wait for work. Meanwhile, give back spare memory and notice a worker's death."""
        while True:
            try:
                action = self._inbox.get(timeout=_IDLE_CHECK_S)
            except Empty:
                for replica, scheduler in self._schedulers.items():
                    if shrinkage := scheduler.cache.pool.shrink():
                        self.executor.call("shrink_cache", *shrinkage, replica=replica)
                self._poll()
                self.publish()
            else:
                action()
                return

    def _empty_inbox(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()

    def _queue_command(self, command: Command[Any]) -> None:
        """Queue a command. A reading, such as `memory`, overtakes a sleep or load that waits."""
        pending = self._pending
        ordered = (i for i, x in enumerate(pending) if isinstance(x, Command) and x.keeps_order)
        position = len(pending) if command.keeps_order else next(ordered, len(pending))
        pending.insert(position, command)

    def _start_pending(self) -> None:
        """Admit requests and run commands, up to a command that has to wait for open requests."""
        while self._pending and not self.is_closed:
            first = self._pending[0]
            if not isinstance(first, Command):
                self._admit(first)
                self._pending.popleft()
            elif first.needs_idle and not (self._is_idle or first.is_cancelled):
                return
            else:
                self._pending.popleft()
                first.run(self)
                if not self.is_closed:
                    self._poll()  # The command may have lost a replica, or the last.

    def _admit(self, requests: Sequence[Request]) -> None:
        self._poll()  # None should go to a replica that is known to be lost.
        for request in requests:
            if not request.sequences:
                continue  # It was aborted while it waited.
            if self.model is None:
                self._refuse(request, no_model_error())
            elif refusal := self.model.refusal(request.inputs):
                self._refuse(request, refusal)
            else:
                self.model.add(request)

    def _refuse(self, request: Request, error: EngineError) -> None:
        request.sequences = []
        self.outputs.append((request, error))

    def _abort(self, requests: Iterable[Request]) -> None:
        for request in requests:
            for scheduler in self._schedulers.values():
                scheduler.abort(request)
            request.sequences = []  # It may not have reached a scheduler yet.

    def _step_timer(self, model: ServedModel, replica: int) -> StepTimer | None:
        if not (timeline := self.tracer.timeline):
            return None
        depth = model.settings.pipeline_parallel_size
        lane = replica * depth + model.schedulers[replica].num_scheduled % depth
        return StepTimer(timeline, model.num_scheduled, lane)

    def _submit_in_lockstep(self, model: ServedModel) -> None:
        """Give every replica a step or none: their collectives wait for each other."""
        if model.num_in_flight:
            return
        steps = {
            replica: scheduler.schedule(self._step_timer(model, replica))
            for replica, scheduler in model.schedulers.items()
        }
        if real := [step for step in steps.values() if step]:
            group = GroupShape(
                most_tokens=max(len(step.token_ids) for step in real),
                is_decode=all(step.is_decode for step in real),
            )
            for replica, step in steps.items():
                self.executor.submit(replica, replace(step or model.idle_step, group=group))

    def _collect(self, model: ServedModel) -> list[StepOutput]:
        """Wait a little for steps to finish, and return those that a scheduler is waiting for."""
        if not (num_in_flight := model.num_in_flight):
            for scheduler in model.schedulers.values():
                scheduler.wait_for_parked()
        # A step in lockstep has not ended until the idle replicas' has too.
        num_needed = len(model.schedulers) if model.in_lockstep else 1
        if not num_in_flight or len(self._finished) >= num_needed:
            self._poll()
        else:
            capacity = model.settings.pipeline_parallel_size * len(model.schedulers)
            self._poll(_BRIEF_WAIT_S if num_in_flight < capacity else _LONG_WAIT_S)
        if len(self._finished) < num_needed:
            return []
        finished, self._finished = self._finished, []
        busy = {replica for replica, each in model.schedulers.items() if each.in_flight}
        return [(replica, result) for replica, result in finished if replica in busy]

    def _poll(self, wait_s: float = 0) -> None:
        """Take finished steps from the executor, and drop the replicas that it has lost."""
        self._finished += self.executor.collect(wait_s)
        if self.model and self.executor.lost:
            self._drop_lost_replicas(self.model)

    def _drop_lost_replicas(self, model: ServedModel) -> None:
        unstarted = []
        self._finished = [each for each in self._finished if each[0] not in self.executor.lost]
        for replica, cause in self.executor.lost.items():
            if scheduler := model.schedulers.pop(replica, None):
                # A request that has been in a step may be what killed it, and would kill the next.
                unstarted += scheduler.take_unstarted()
                scheduler.fail_all(partial(_lost_replica_error, replica, cause))
        for request in unstarted:
            model.add(request)

    def _fail_everything(self) -> None:
        for scheduler in self._schedulers.values():
            scheduler.fail_all(self._closed_error)
        self._empty_inbox()
        while self._pending:
            first = self._pending.popleft()
            if isinstance(first, Command):
                first.fail(self._closed_error())
            else:
                for request in first:
                    self._refuse(request, self._closed_error())
        self.publish()

    def _close_workers(self) -> None:
        if self.model and self.model.speculator:
            self.model.speculator.follow(is_awake=False)
        try:
            try:
                self.tracer.close()
            finally:
                self.executor.close()
        except Exception:
            logger.exception("The worker failed to close")

    def _closed_error(self) -> EngineError:
        """Return a new error each time, since raising one writes its traceback."""
        if self._failure is None:
            return EngineError("The engine is closed. Create a new one.")
        error = EngineError(
            f"The worker failed, which closed the engine: {type(self._failure).__name__}: "
            f"{self._failure}"
        )
        error.__cause__ = self._failure
        return error


def _lost_replica_error(replica: int, cause: BedplateError) -> EngineError:
    error = EngineError(
        f"Replica {replica} failed, but others are serving, so send the request again. {cause}"
    )
    error.__cause__ = cause
    return error


@atexit.register
def _close_all() -> None:
    """Close every engine: a thread that is inside torch when Python ends aborts the process."""
    for core in list(_cores):
        core.close()
