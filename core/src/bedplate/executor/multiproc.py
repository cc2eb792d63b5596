"""The driver's side: it starts the workers, speaks for them, and makes sure that they end."""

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
from bedplate.executor.handle import Link, Round, Watch
from bedplate.executor.messages import (
    Assignment,
    Call,
    Failed,
    Listen,
    Logged,
    Objection,
    Ran,
    WorkerError,
    pack,
)
from bedplate.executor.process import ChildProcess, LocalExecutor
from bedplate.plugin import BedplateError, DeviceError, EngineError, Progress, Step
from bedplate.worker.config import WorkerConfig
from bedplate.worker.phases import clean_up
from bedplate.worker.plan import Plan
from bedplate.worker.ranks import LOOPBACK, Rendezvous, place_ranks, replica_size, world_size

_POLL_S = 0.1
_GRACE_S = 10.0
"""How long a closing engine waits for a step to finish, and then for a child to exit."""
_INQUEST_S = 1.0
"""How long the news of a rank's death may lag behind the failures that it causes in others."""


class MultiprocExecutor(ModelExecutor):
    """A crew is the ranks that compute together, and so fail together."""

    lost: dict[int, BedplateError]

    def __init__(self, launch: WorkerConfig, is_closing: Callable[[], bool]) -> None:
        settings = launch.config.settings
        self.lost = {}
        self._launch = launch
        self._is_closing = is_closing
        self._size = world_size(settings)
        self._crew_size = self._size if launch.replicas_in_step else replica_size(settings)
        self._everyone: list[Link] = []
        self._living: list[Link] = []
        self._inbox: SimpleQueue[tuple[Link, object]] = SimpleQueue()
        self._finished: list[StepOutput] = []
        self._round: Round | None = None
        self._watch = Watch(settings.distributed_timeout_seconds)
        self._has_started = False
        self._fatality: BaseException | None = None
        is_ours = settings.executor in (None, "mp")
        self._executor = LocalExecutor() if is_ours else launch.hooks.executor(launch.config)

    @property
    def counters(self) -> Mapping[str, int]:
        sums: Counter[str] = Counter()
        for link in self._everyone:
            sums.update(link.counters)
        return dict(sums)

    def start(self, progress: Progress) -> Sequence[Plan]:
        try:
            packed = pack(self._launch)
            self._spawn(progress)
            places = self._arrange_rendezvous()
            messages = {
                link: pickle.dumps(Assignment(packed, link.placement, places.get(link)))
                for link in self._living
            }
            plans = self._ask(messages, progress, patience_s=0)
        except BaseException:
            self._end(self._living, 0)
            clean_up(self._executor.close)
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
        links = self._living if replica is None else self._ranks_of(replica)
        # What reports its progress is long, and can be given up.
        patience_s = 0 if progress else _GRACE_S
        is_brief = replica is not None and not progress
        return self._ask(dict.fromkeys(links, pickled), progress, patience_s, is_brief=is_brief)

    def submit(self, replica: int, step: Step) -> None:
        pickled = pickle.dumps(step)
        for link in self._ranks_of(replica):
            link.num_steps_owed += 1
            link.send(pickled)

    def collect(self, wait_s: float) -> Sequence[StepOutput]:
        self._listen(0 if self._finished else wait_s)
        finished, self._finished = self._finished, []
        return finished

    def close(self) -> None:
        with ExitStack() as undo:
            undo.callback(self._executor.close)
            undo.callback(lambda: self._end(self._living, _GRACE_S))
            if self._living:
                # Any call waits for the steps. A stage that closed first would cut off the next.
                if any(link.num_steps_owed for link in self._living):
                    self.call("held")
                self.call("close")

    def _spawn(self, progress: Progress) -> None:
        settings = self._launch.config.settings
        try:
            processes = self._executor.start(self._size, ChildProcess, progress)
        except OSError as error:
            raise DeviceError(
                f"Cannot start {self._size} worker processes: {error}. Use fewer ranks, or raise "
                "the system's limits."
            ) from error
        placements = place_ranks(settings, [process.machine for process in processes])
        self._everyone = self._living = [
            Link(process, placement, settings.device, self._inbox)
            for process, placement in zip(processes, placements, strict=True)
        ]

    def _arrange_rendezvous(self) -> dict[Link, Rendezvous]:
        if self._crew_size == 1:
            return {}
        addresses = {}
        for first in self._living[:: self._crew_size]:
            is_local = all(x.process.machine == first.process.machine for x in self._crew_of(first))
            addresses[first] = LOOPBACK if is_local else first.process.address
        orders = {first: pickle.dumps(Listen(address)) for first, address in addresses.items()}
        return {
            link: Rendezvous(self._crew_size, addresses[first], port)
            for first, port in zip(addresses, self._ask(orders, None, 0), strict=True)
            for link in self._crew_of(first)
        }

    def _ask(
        self,
        messages: Mapping[Link, bytes],
        progress: Progress | None,
        patience_s: float,
        *,
        is_brief: bool = False,
    ) -> list[Any]:
        """Once the engine is closing, workers have `patience_s` to answer."""
        self._round = this = Round(messages, progress, is_brief)
        for link, pickled in messages.items():
            link.send(pickled)
        deadline = None
        try:
            self._listen(0)
            while not this.is_over:
                if self._is_closing():
                    deadline = deadline or time.monotonic() + patience_s
                    if time.monotonic() >= deadline:
                        raise EngineError(
                            "The engine closed while a worker was busy, and ended it."
                        )
                self._listen(_POLL_S)
        except BaseException as failure:
            self._fatality = failure
            self._end(self._living, 0)
            raise
        finally:
            self._round = None
        return this.results()

    def _listen(self, wait_s: float) -> None:
        if self._fatality:
            raise self._fatality
        with suppress(Empty):
            self._hear(*self._inbox.get(timeout=wait_s))
            while True:
                self._hear(*self._inbox.get_nowait())
        if self._size > 1 and (late := self._watch.find_late(self._living, self._round)):
            self._lose(*late)

    def _hear(self, link: Link, message: object) -> None:
        if link not in self._living:
            return
        match message:
            case Ran(logits, counters):
                link.counters, link.awaited_s = counters, 0
                link.num_steps_owed -= 1
                link.logits.append(logits)
                replica = link.placement.data_rank
                if all(each.logits for each in self._ranks_of(replica)):
                    parts = [each.logits.popleft() for each in self._ranks_of(replica)]
                    shares = [part for part in parts if part is not None]
                    joined = shares[0] if len(shares) == 1 else np.concatenate(shares, axis=1)
                    self._finished.append((replica, joined))
            case Logged(level, text, traceback):
                cause = WorkerError(traceback) if traceback else None
                origin = f"Rank {link.placement.rank}: " if self._size > 1 else ""
                logger.opt(exception=cause).log(level, "{}{}", origin, text)
            case DeviceError():
                self._lose(link, message)
            case Failed(is_fatal=True):
                self._fail(link, message)
            case Objection(failure) if not self._has_started:
                self._fail(link, failure)
            case _ if self._round:
                self._round.hear(link, message)

    def _fail(self, link: Link, failure: Failed) -> None:
        if self._size == 1:
            link.process.end(_GRACE_S)  # It is giving its device back.
        others = [each for each in self._crew_of(link) if each is not link]
        deadline = time.monotonic() + _INQUEST_S
        while others and time.monotonic() < deadline and not any(x.death for x in others):
            time.sleep(0.01)
        self._lose(link, next((x.death for x in others if x.death), failure.with_cause()))

    def _lose(self, culprit: Link, error: BedplateError) -> None:
        doomed = self._crew_of(culprit) if self._has_started else self._living
        self._end(doomed, 0)
        for link in doomed:
            self.lost[link.placement.data_rank] = error
            if self._round:
                self._round.drop(link, error)
        if not self._living:
            self._fatality = error
            raise error
        logger.error("Replica {} is lost. The others go on. {}", culprit.placement.data_rank, error)

    def _end(self, links: Iterable[Link], grace_s: float) -> None:
        deadline = time.monotonic() + grace_s
        for link in links:
            self._living = [each for each in self._living if each is not link]
            link.end(max(0, deadline - time.monotonic()))

    def _ranks_of(self, replica: int) -> list[Link]:
        return [link for link in self._living if link.placement.data_rank == replica]

    def _crew_of(self, link: Link) -> list[Link]:
        first = link.placement.rank // self._crew_size * self._crew_size
        return self._everyone[first : first + self._crew_size]
