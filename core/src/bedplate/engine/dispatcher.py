"""Shares requests among the replicas, and keeps each supplied with steps."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from bedplate.engine.batcher import Batcher, Exchange
from bedplate.engine.outbox import Outbox
from bedplate.engine.outputs import Stats
from bedplate.engine.pacing import Pacer
from bedplate.engine.request import Request
from bedplate.engine.sampler import Floats
from bedplate.engine.speculation import Speculator
from bedplate.engine.timeline import StepTimer, Timeline
from bedplate.plugin import BedplateError, Config, EngineError, GroupShape, Step
from bedplate.worker.workers import Workers

# While a replica or a stage is free, new requests should not have to wait for the busy ones.
_BRIEF_WAIT_S, _LONG_WAIT_S = 0.005, 0.1


class Dispatcher:
    """It lives on the engine's thread.

    Callers hear nothing until `publish`, so `stats` is never behind what they have heard.
    """

    def __init__(
        self,
        config: Config,
        num_blocks: int,
        workers: Workers,
        speculator: Speculator | None = None,
        *,
        in_step: bool = False,
        max_idle_blocks: int | None = None,
    ) -> None:
        settings = config.settings
        self._workers = workers
        self._outbox = Outbox()
        self._depth = settings.pipeline_parallel_size
        self._idle_step = _idle_step(config, num_blocks) if in_step else None
        self._finished: list[tuple[int, Floats]] = []
        self._everyone = [
            Batcher(
                config,
                num_blocks,
                self._outbox,
                speculator,
                self._exchange(config, replica),
                max_idle_blocks,
            )
            for replica in range(settings.data_parallel_size)
        ]
        self._living = dict(enumerate(self._everyone))
        shared = Pacer()
        self._pacers = [shared if in_step else Pacer() for _ in self._everyone]
        self._stopwatches: list[deque[Callable[[], None]]] = [deque() for _ in self._everyone]
        """For each replica's steps in flight, what tells its pacer that the step has run."""
        self._num_begun = 0
        self.num_steps = 0
        """Those that have finished."""
        self.timeline: Timeline | None = None
        self._drop_lost()
        self.stats = self._count()

    @property
    def is_idle(self) -> bool:
        return all(batcher.is_idle for batcher in self._everyone)

    def add(self, request: Request) -> None:
        min(self._living.values(), key=lambda batcher: batcher.num_sequences).add(request)

    def abort(self, requests: Iterable[Request]) -> None:
        for request in requests:
            for batcher in self._everyone:
                batcher.abort(request)
            request.members = []  # It may not have come this far yet.

    def refuse(self, request: Request, error: EngineError) -> None:
        request.members = []
        self._outbox.post(request, error)

    def forget_prefixes(self) -> None:
        for batcher in self._everyone:
            batcher.forget_prefixes()

    def shrink_caches(self) -> None:
        """Give back the memory that a burst of requests made resident."""
        for replica, batcher in self._living.items():
            if shrinkage := batcher.shrink_cache():
                self._workers.shrink_cache(replica, *shrinkage)

    def fail_all(self, make_error: Callable[[], EngineError]) -> None:
        for batcher in self._everyone:
            batcher.fail_all(make_error)

    def step(self) -> None:
        """Start what steps can be started, and wait a little for any to finish."""
        if self._idle_step:
            self._begin_together(self._idle_step)
        else:
            for replica, batcher in self._living.items():
                while len(batcher.flights) < self._depth and (step := self._begin(replica)):
                    self._workers.submit(replica, step)
        num_flights = sum(len(batcher.flights) for batcher in self._everyone)
        if not num_flights:
            for batcher in self._everyone:
                batcher.waiting_room.wait_briefly()
        has_room = num_flights < self._depth * len(self._living)
        self.collect((_BRIEF_WAIT_S if has_room else _LONG_WAIT_S) if num_flights else 0)

    def collect(self, wait_s: float = 0) -> None:
        """Take in finished steps, and news of workers that have died."""
        self._finished += self._workers.collect(wait_s)
        self._drop_lost()
        if self._idle_step and len(self._finished) < len(self._living):
            return  # A step that all take together has not ended until the idle ones' has too.
        finished, self._finished = self._finished, []
        for replica, logits in finished:
            if self._everyone[replica].flights:
                self._stopwatches[replica].popleft()()
                self._everyone[replica].finish(logits)
                self.num_steps += 1

    def publish(self) -> None:
        """Update `stats`, then send callers their news."""
        self.stats = self._count()
        if unheard := self._outbox.flush():
            self.abort(unheard)
            self.stats = self._count()

    def _begin(self, replica: int) -> Step | None:
        batcher, timer = self._everyone[replica], None
        if self.timeline:
            lane = replica * self._depth + batcher.num_begun % self._depth
            timer = StepTimer(self.timeline, self._num_begun, lane)
        pacer = self._pacers[replica]
        held_up = list(self._living.values()) if self._idle_step else [batcher]
        num_decoding = sum(each.num_decoding for each in held_up)
        # A lone caller holds up only itself, so its steps are full, and the same in every run.
        is_paced = num_decoding and sum(each.num_callers for each in held_up) > 1
        step = batcher.begin(timer, pacer.allowance(num_decoding) if is_paced else None)
        if step:
            self._num_begun += 1
            spans = ((chunk.start, chunk.end) for chunk in batcher.flights[-1].chunks)
            self._stopwatches[replica].append(pacer.start(spans, num_decoding))
        return step

    def _begin_together(self, idle_step: Step) -> None:
        if any(batcher.flights for batcher in self._everyone):
            return
        steps = [self._begin(replica) for replica in self._living]
        if real := [step for step in steps if step]:
            group = GroupShape(
                most_tokens=max(len(step.token_ids) for step in real),
                is_decode=all(step.is_decode for step in real),
            )
            for replica, step in enumerate(steps):
                self._workers.submit(replica, replace(step or idle_step, group=group))

    def _drop_lost(self) -> None:
        untouched = []
        for replica, cause in self._workers.lost.items():
            if batcher := self._living.pop(replica, None):
                # One that has been in a step may be what killed it, and would kill the next.
                untouched += batcher.take_untouched()
                batcher.fail_all(partial(_loss, replica, cause))
        for request in untouched:
            self.add(request)

    def _exchange(self, config: Config, replica: int) -> Exchange | None:
        if config.settings.kv_connector is None:
            return None
        workers = self._workers
        return Exchange(
            partial(workers.load_blocks, replica), partial(workers.save_blocks, replica)
        )

    def _count(self) -> Stats:
        if len(self._everyone) == 1:
            return self._everyone[0].count()
        counts = [vars(batcher.count()) for batcher in self._everyone]
        sums: dict[str, Any] = {
            name: sum(each[name] for each in counts) for name in counts[0].keys() - {"counters"}
        }
        return replace(Stats(**sums), total_blocks=counts[0]["total_blocks"] * len(self._living))


def _idle_step(config: Config, num_blocks: int) -> Step:
    """One token in the scratch block and slot, which follow the others."""
    return Step(
        token_ids=[0],
        query_lens=[1],
        cached_lens=[0],
        block_tables=[[num_blocks]],
        rows=[],
        state_slots=[config.num_state_slots],
        kind="dummy",
    )


def _loss(replica: int, cause: BedplateError) -> EngineError:
    error = EngineError(
        f"Replica {replica} failed, but others are serving, so send the request again. {cause}"
    )
    error.__cause__ = cause
    return error
