"""The driver's view of its workers: a handle on each, the call in progress, and their health."""

from __future__ import annotations

import pickle
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from queue import SimpleQueue
from typing import Any

from bedplate.executor.messages import (
    HEARTBEAT_INTERVAL_S,
    CallDone,
    Failed,
    Heartbeat,
    Objection,
    Progressed,
    Reply,
    Vote,
)
from bedplate.plugin import BedplateError, DeviceError, Placement, Progress
from bedplate.plugin.errors import summarise
from bedplate.plugin.experimental import WorkerProcess
from bedplate.worker.worker import StepResult

_SILENCE_S = 30.0
"""How long a rank in a step may go without a heartbeat."""
_LONGEST_GAP_S = 1.5
"""The most time that counts between two checks: the driver itself may have been suspended."""


class WorkerHandle:
    """The connection to one worker. Two threads do the waiting, so a stuck one blocks nobody."""

    def __init__(
        self,
        process: WorkerProcess,
        placement: Placement,
        device: str | None,
        inbox: SimpleQueue[tuple[WorkerHandle, object]],
    ) -> None:
        """`inbox` gets the worker's messages, and at last its `death`."""
        self.process, self.placement = process, placement
        self.name = f"The worker process of device {device!r}"
        if placement.world_size > 1:
            self.name = (
                f"The worker of rank {placement.rank} (process {process.pid} on {process.machine})"
            )
        self.counters: Mapping[str, int] = {}
        self.num_steps_running = 0
        self.results: deque[StepResult | None] = deque()
        """The outputs of steps that this rank has finished, but its whole replica has not."""
        self.silent_s = 0.0
        """The time since its last message or heartbeat."""
        self.awaited_s = 0.0
        """How long it has spent on its present step, or on a call that should be as quick."""
        self.lagging_s = 0.0
        """How long other ranks have waited for it in a call, while it reported no progress."""
        self.death: DeviceError | None = None
        self.inbox = inbox
        self._outgoing: SimpleQueue[bytes | None] = SimpleQueue()
        name = f"bedplate-rank-{placement.rank}"
        for work in (self._write, self._read):
            threading.Thread(target=work, name=name, daemon=True).start()

    def send(self, pickled: bytes) -> None:
        self._outgoing.put(pickled)

    def reply(self, value: object) -> None:
        self.send(pickle.dumps(Reply(value)))

    def end(self, grace_s: float) -> None:
        """Tell the process to exit, and kill it if it has not within `grace_s`."""
        self.send(pickle.dumps(None))
        self._outgoing.put(None)
        self.process.end(grace_s)

    def _write(self) -> None:
        while (pickled := self._outgoing.get()) is not None:
            self.process.send(pickled)

    def _read(self) -> None:
        try:
            while True:
                message = pickle.loads(self.process.receive())
                self.silent_s = 0
                if not isinstance(message, Heartbeat):
                    self.lagging_s = 0
                    self.inbox.put((self, message))
        except EOFError as how:
            self.death = DeviceError(f"{self.name} {how}")
        except Exception as error:
            self.death = DeviceError(f"{self.name} cannot be heard: {summarise(error)}.")
        self.inbox.put((self, self.death))


class PendingCall:
    """A call that several workers are running: gathers their results, and counts their votes."""

    def __init__(
        self, workers: Iterable[WorkerHandle], progress: Progress | None, is_brief: bool
    ) -> None:
        self._workers = list(workers)
        self._progress = progress
        self._is_brief = is_brief
        self._results: dict[WorkerHandle, Any] = {}
        self._failures: list[tuple[WorkerHandle, BedplateError]] = []
        self._cancellation: BaseException | None = None
        self._votes: dict[WorkerHandle, int | None] = {}
        self._has_objection = False
        """Whether a rank has failed since the last vote."""

    @property
    def is_done(self) -> bool:
        return all(worker in self._results for worker in self._workers)

    def expects_soon(self, worker: WorkerHandle) -> bool:
        """Whether the worker owes an answer that should take no longer than a step."""
        return (self._is_brief or self._has_objection) and self._is_busy(worker)

    def is_held_up_by(self, worker: WorkerHandle) -> bool:
        """Whether the worker is busy while others have voted or finished."""
        return bool(self._votes or self._results) and self._is_busy(worker)

    def handle(self, worker: WorkerHandle, message: object) -> None:
        match message:
            case CallDone(result, counters):
                self._results[worker], worker.counters = result, counters
            case Failed():
                self._results[worker] = None
                self._failures.append((worker, message.with_cause()))
            case Objection(failure):
                self._has_objection = True
                self._failures.append((worker, failure.with_cause()))
                worker.reply(None)
            case Vote(value):
                self._votes[worker] = value
            case Progressed():
                try:
                    if self._progress and worker is self._workers[0]:
                        self._progress(*message)
                except BaseException as reason:
                    self._cancellation = reason
                worker.reply(not (self._cancellation or self._failures))
        self._count_votes()

    def drop(self, worker: WorkerHandle, error: BedplateError) -> None:
        """Go on without a lost worker. Its loss replaces any failure that it had reported."""
        if worker in self._workers:
            self._workers.remove(worker)
            self._failures = [(by, error if by is worker else was) for by, was in self._failures]
            self._count_votes()

    def results(self) -> list[Any]:
        """Return the results by rank, or raise the first failure unless only lost ranks failed."""
        if any(worker in self._workers for worker, _ in self._failures):
            raise self._cancellation or self._failures[0][1]
        return [self._results[worker] for worker in self._workers]

    def _is_busy(self, worker: WorkerHandle) -> bool:
        return worker in self._workers and worker not in self._votes and worker not in self._results

    def _count_votes(self) -> None:
        if any(map(self._is_busy, self._workers)):
            return
        values = [self._votes.get(worker) for worker in self._workers]
        numbers = [value for value in values if value is not None]
        for worker in self._workers:
            if worker in self._votes:
                worker.reply(min(numbers) if len(numbers) == len(values) else None)
        self._votes, self._has_objection = {}, False


class HealthMonitor:
    """Finds ranks that have stopped, or that keep the others waiting for too long."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._last_check = time.monotonic()

    def find_late(
        self, workers: Sequence[WorkerHandle], call: PendingCall | None
    ) -> tuple[WorkerHandle, DeviceError] | None:
        """Advance the workers' clocks. If one has run out, return the likeliest culprit."""
        now = time.monotonic()
        elapsed_s, self._last_check = min(now - self._last_check, _LONGEST_GAP_S), now
        for worker in workers:
            is_awaited = worker.num_steps_running or (call and call.expects_soon(worker))
            is_lagging = call and call.is_held_up_by(worker)
            worker.awaited_s = worker.awaited_s + elapsed_s if is_awaited else 0
            worker.lagging_s = worker.lagging_s + elapsed_s if is_lagging else 0
            worker.silent_s += elapsed_s
        # Outside a step, an SDK may well keep Python from running for long.
        patience_s = max(_SILENCE_S, self._timeout_s)
        late = [
            worker
            for worker in workers
            if worker.awaited_s > self._timeout_s
            or worker.lagging_s > patience_s
            or worker.silent_s > (_SILENCE_S if worker.awaited_s else patience_s)
        ]
        if not late:
            return None
        # A stopped rank makes the others late too, since their collectives wait for it.
        quietest = max(workers, key=lambda worker: worker.silent_s)
        if quietest.silent_s > 3 * HEARTBEAT_INTERVAL_S + elapsed_s:
            return quietest, DeviceError(
                f"{quietest.name} timed out: it has given no sign of life for "
                f"{quietest.silent_s:.0f} s. Check that it is not stopped or cut off."
            )
        others = "".join(f", nor has rank {worker.placement.rank}" for worker in late[1:])
        return late[0], DeviceError(
            f"{late[0].name} timed out: it has not answered in {self._timeout_s:g} s{others}. "
            "If it is just that slow, raise distributed_timeout_seconds."
        )
