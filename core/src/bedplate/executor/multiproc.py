"""`MultiprocExecutor`: the driver's side of workers that run in other processes."""

from __future__ import annotations

import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import Any

import cloudpickle
import numpy as np
from loguru import logger

from bedplate.executor.base import ModelExecutor, StepOutput
from bedplate.executor.handle import HealthMonitor, PendingCall, WorkerHandle
from bedplate.executor.messages import (
    Assignment,
    Call,
    Failed,
    Listen,
    Logged,
    Objection,
    StepDone,
    WorkerError,
    pack,
)
from bedplate.executor.process import ChildProcess, LocalExecutor
from bedplate.hooks.guard import clean_up
from bedplate.plugin import (
    BedplateError,
    DeviceError,
    EngineError,
    Placement,
    Progress,
    Step,
    UnsupportedError,
)
from bedplate.worker.config import WorkerConfig
from bedplate.worker.phases import ignore_progress
from bedplate.worker.plan import Plan
from bedplate.worker.ranks import LOOPBACK, Rendezvous, place_ranks
from bedplate.worker.worker import StepResult

_POLL_S = 0.1
_GRACE_S = 10.0
"""How long a closing engine waits for a step to finish, and then for a child to exit."""
_DEATH_NOTICE_S = 1.0
"""How much later than the failures that it causes in other ranks a death may be noticed."""


class MultiprocExecutor(ModelExecutor):
    """Starts a process for each rank, sends them steps and calls, and makes sure that they end.

    Ranks that compute together form a group, and are lost together. A group is one replica, or
    all of them if they are in lockstep.
    """

    lost: dict[int, BedplateError]

    def __init__(self, config: WorkerConfig, is_closing: Callable[[], bool]) -> None:
        settings = config.config.settings
        self.lost = {}
        self._worker_config = config
        self._is_closing = is_closing
        self._world_size = settings.world_size
        self._group_size = self._world_size if config.replicas_in_step else settings.replica_size
        self._workers: list[WorkerHandle] = []
        self._living: list[WorkerHandle] = []
        self._inbox: SimpleQueue[tuple[WorkerHandle, object]] = SimpleQueue()
        self._finished: list[StepOutput] = []
        self._call: PendingCall | None = None
        self._monitor = HealthMonitor(settings.distributed_timeout_seconds)
        self._has_started = False
        self._fatal_error: BaseException | None = None
        """Why no worker is left."""
        is_local = settings.executor in (None, "mp")
        self._spawner = LocalExecutor() if is_local else config.hooks.executor(config.config)

    @property
    def counters(self) -> Mapping[str, int]:
        sums: Counter[str] = Counter()
        for worker in self._workers:
            sums.update(worker.counters)
        return dict(sums)

    def start(self, progress: Progress) -> Sequence[Plan]:
        try:
            packed = pack(self._worker_config)
            if not self._workers:
                self._spawn(progress)
            places = self._arrange_rendezvous()
            messages = {
                worker: pickle.dumps(Assignment(packed, worker.placement, places.get(worker)))
                for worker in self._living
            }
            plans = self._run_call(messages, progress, patience_s=0)
        except BaseException:
            self._end(self._living, 0)
            clean_up(self._spawner.close)
            raise
        self._has_started = True
        return plans

    def call(
        self,
        method: str,
        *arguments: object,
        progress: Progress | None = None,
        replica: int | None = None,
    ) -> Sequence[Any]:
        pickled = cloudpickle.dumps(Call(method, arguments, takes_progress=progress is not None))
        workers = self._living if replica is None else self._ranks_of(replica)
        # A call that reports progress is long, so a closing engine does not wait for it.
        patience_s = 0 if progress else _GRACE_S
        is_brief = replica is not None and not progress  # It is part of a step, or as quick.
        messages = dict.fromkeys(workers, pickled)
        return self._run_call(messages, progress, patience_s, is_brief=is_brief)

    def submit(self, replica: int, step: Step) -> None:
        pickled = pickle.dumps(step)
        for worker in self._ranks_of(replica):
            worker.num_steps_running += 1
            worker.send(pickled)

    def collect(self, wait_s: float) -> Sequence[StepOutput]:
        self._receive(0 if self._finished else wait_s)
        finished, self._finished = self._finished, []
        return finished

    def close(self) -> None:
        with ExitStack() as undo:
            undo.callback(self._spawner.close)
            undo.callback(lambda: self._end(self._living, _GRACE_S))
            if self._living:
                # Let the steps finish, as any call does. A closed stage would cut off the next.
                if any(worker.num_steps_running for worker in self._living):
                    self.call("held")
                self.call("close")

    def respawn(self, replica: int, config: WorkerConfig) -> MultiprocExecutor:
        """Return an executor with new processes for a lost replica. Any one thread may start it."""
        if not isinstance(self._spawner, LocalExecutor):
            raise UnsupportedError("Only the executor 'mp' restarts a replica. Start a new engine.")
        fresh = MultiprocExecutor(config, self._is_closing)
        placements = [x.placement for x in self._workers if x.placement.data_rank == replica]
        fresh._spawn(ignore_progress, placements)
        return fresh

    def adopt(self, fresh: MultiprocExecutor) -> None:
        """Take over the workers of an executor that `respawn` gave, once it has started."""
        for worker in fresh._living:
            worker.inbox, self._workers[worker.placement.rank] = self._inbox, worker
            self.lost.pop(worker.placement.data_rank, None)
        self._living = [x for x in self._workers if x.placement.data_rank not in self.lost]
        fresh._living = []
        while not fresh._inbox.empty():
            self._inbox.put(fresh._inbox.get())

    def _spawn(self, progress: Progress, placements: Sequence[Placement] = ()) -> None:
        settings, count = self._worker_config.config.settings, len(placements) or self._world_size
        try:
            processes = self._spawner.start(count, ChildProcess, progress)
        except OSError as error:
            raise DeviceError(
                f"Cannot start {count} worker processes: {error}. Use fewer ranks, or "
                "raise the system's limits."
            ) from error
        placements = placements or place_ranks(settings, [process.machine for process in processes])
        self._workers = self._living = [
            WorkerHandle(process, placement, settings.device, self._inbox)
            for process, placement in zip(processes, placements, strict=True)
        ]

    def _arrange_rendezvous(self) -> dict[WorkerHandle, Rendezvous]:
        """Have each group's first rank open a port, and return where each rank finds it."""
        if self._group_size == 1:
            return {}
        addresses = {}
        for first in self._living[:: self._group_size]:
            machines = {worker.process.machine for worker in self._group_of(first)}
            addresses[first] = LOOPBACK if len(machines) == 1 else first.process.address
        orders = {first: pickle.dumps(Listen(address)) for first, address in addresses.items()}
        return {
            worker: Rendezvous(self._group_size, addresses[first], port)
            for first, port in zip(addresses, self._run_call(orders, None, 0), strict=True)
            for worker in self._group_of(first)
        }

    def _run_call(
        self,
        messages: Mapping[WorkerHandle, bytes],
        progress: Progress | None,
        patience_s: float,
        *,
        is_brief: bool = False,
    ) -> list[Any]:
        """Send the messages and wait for the answers. A closing engine waits only `patience_s`."""
        self._call = call = PendingCall(messages, progress, is_brief)
        for worker, pickled in messages.items():
            worker.send(pickled)
        deadline = None
        try:
            self._receive(0)
            while not call.is_done:
                if self._is_closing():
                    deadline = deadline or time.monotonic() + patience_s
                    if time.monotonic() >= deadline:
                        raise EngineError(
                            "The engine closed while a worker was busy, and ended it."
                        )
                self._receive(_POLL_S)
        except BaseException as failure:
            self._fatal_error = failure
            self._end(self._living, 0)
            raise
        finally:
            self._call = None
        return call.results()

    def _receive(self, wait_s: float) -> None:
        """Handle every message that has come, waiting up to `wait_s` for the first."""
        if self._fatal_error:
            raise self._fatal_error
        with suppress(Empty):
            self._handle(*self._inbox.get(timeout=wait_s))
            while True:
                self._handle(*self._inbox.get_nowait())
        if self._world_size > 1 and (late := self._monitor.find_late(self._living, self._call)):
            self._lose(*late)

    def _handle(self, worker: WorkerHandle, message: object) -> None:
        if worker not in self._living:
            return
        match message:
            case StepDone(result, counters):
                worker.counters, worker.awaited_s = counters, 0
                worker.num_steps_running -= 1
                worker.results.append(result)
                self._join_results(worker.placement.data_rank)
            case Logged(level, text, traceback):
                cause = WorkerError(traceback) if traceback else None
                origin = f"Rank {worker.placement.rank}: " if self._world_size > 1 else ""
                logger.opt(exception=cause).log(level, "{}{}", origin, text)
            case DeviceError():
                self._lose(worker, message)
            case Failed(is_fatal=True):
                self._fail(worker, message)
            case Objection(failure) if not self._has_started:
                self._fail(worker, failure)
            case _ if self._call:
                self._call.handle(worker, message)

    def _join_results(self, replica: int) -> None:
        """Finish the replica's oldest step, if all of its ranks have run it."""
        ranks = self._ranks_of(replica)
        if all(worker.results for worker in ranks):
            result, *others = filter(None, [worker.results.popleft() for worker in ranks])
            if others:
                result = StepResult(np.concatenate([x.logits for x in (result, *others)], axis=1))
            self._finished.append((replica, result))

    def _fail(self, worker: WorkerHandle, failure: Failed) -> None:
        """Lose a worker that has failed. If a peer has died, that is the likelier cause."""
        if self._world_size == 1:
            worker.process.end(_GRACE_S)  # Give it time to close its device.
        others = [each for each in self._group_of(worker) if each is not worker]
        deadline = time.monotonic() + _DEATH_NOTICE_S
        while others and time.monotonic() < deadline and not any(x.death for x in others):
            time.sleep(0.01)
        self._lose(worker, next((x.death for x in others if x.death), failure.with_cause()))

    def _lose(self, culprit: WorkerHandle, error: BedplateError) -> None:
        """End the culprit's group, or every worker during the start. Raise if none is left."""
        doomed = self._group_of(culprit) if self._has_started else self._living
        self._end(doomed, 0)
        for worker in doomed:
            self.lost[worker.placement.data_rank] = error
            if self._call:
                self._call.drop(worker, error)
        if not self._living:
            self._fatal_error = error
            raise error
        logger.error("Replica {} is lost. The others go on. {}", culprit.placement.data_rank, error)

    def _end(self, workers: Iterable[WorkerHandle], grace_s: float) -> None:
        deadline = time.monotonic() + grace_s
        for worker in workers:
            self._living = [each for each in self._living if each is not worker]
            worker.end(max(0, deadline - time.monotonic()))

    def _ranks_of(self, replica: int) -> list[WorkerHandle]:
        return [worker for worker in self._living if worker.placement.data_rank == replica]

    def _group_of(self, worker: WorkerHandle) -> list[WorkerHandle]:
        group = worker.placement.rank // self._group_size
        return [x for x in self._workers if x.placement.rank // self._group_size == group]
