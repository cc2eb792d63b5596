"""`ServedModel`: the engine's side of the loaded model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

from bedplate.engine.encoder_cache import EncoderCache
from bedplate.engine.inputs import InputProcessor
from bedplate.engine.kv_transfer import KvTransfers
from bedplate.engine.outputs import Stats
from bedplate.engine.request import Request, RequestOutput
from bedplate.engine.scheduler import Scheduler
from bedplate.engine.speculative import Speculator
from bedplate.executor.base import ModelExecutor
from bedplate.plugin import Config, EngineError, MemoryTag, Step
from bedplate.worker.plan import ALL_TAGS


class ServedModel:
    """The input processor, the schedulers and what is awake. A load replaces it whole."""

    def __init__(
        self,
        inputs: InputProcessor,
        config: Config,
        num_blocks: int,
        executor: ModelExecutor,
        outputs: list[RequestOutput],
        *,
        speculator: Speculator | None = None,
        in_lockstep: bool = False,
        max_idle_blocks: int | None = None,
    ) -> None:
        self.inputs = inputs
        self.settings = settings = config.settings
        self.awake: frozenset[MemoryTag] = ALL_TAGS
        """What the workers have on their devices."""
        self.speculator = speculator
        self.in_lockstep = in_lockstep
        self.idle_step = _idle_step(config, num_blocks)
        """What a replica without work runs beside the others, if they are in lockstep."""
        self.schedulers: dict[int, Scheduler] = {}
        """A scheduler for each replica that has not been lost."""
        self._all_schedulers: list[Scheduler] = []
        """The totals go on counting what a lost replica did."""
        self._config, self._executor, self._outputs = config, executor, outputs
        for replica in range(settings.data_parallel_size):
            self.add_replica(replica, num_blocks, max_idle_blocks)
        if in_lockstep:
            for scheduler in self._all_schedulers:
                scheduler.pace_with(self._all_schedulers)

    def add_replica(self, replica: int, num_blocks: int, max_idle_blocks: int | None) -> None:
        config, settings, images = self._config, self.settings, None
        call = partial(self._executor.call, replica=replica)
        if config.images and (vision := self.inputs.worker_config.vision):
            images = EncoderCache(config.images, vision.cache_tokens, call)
        self.schedulers[replica] = Scheduler(
            config,
            num_blocks,
            self._outputs,
            speculator=self.speculator,
            transfers=KvTransfers(call, settings.block_size) if settings.kv_connector else None,
            max_idle_blocks=max_idle_blocks,
            write_adapter=partial(call, "write_adapter"),
            images=images,
        )
        self._all_schedulers.append(self.schedulers[replica])

    @property
    def num_scheduled(self) -> int:
        """How many steps have started, on all replicas."""
        return sum(scheduler.num_scheduled for scheduler in self._all_schedulers)

    @property
    def num_finished(self) -> int:
        return sum(scheduler.num_finished for scheduler in self._all_schedulers)

    @property
    def num_in_flight(self) -> int:
        return sum(len(scheduler.in_flight) for scheduler in self._all_schedulers)

    def refusal(self, inputs: object) -> EngineError | None:
        """Return why a request that this input processor made cannot run now, if it cannot."""
        if inputs is not self.inputs:
            return EngineError("The model was swapped before this request ran. Send it again.")
        if missing := sorted(ALL_TAGS - self.awake):
            return EngineError(
                f"The engine is asleep, without its {' and '.join(missing)}. Call wake() first."
            )
        return None

    def add(self, request: Request) -> None:
        """Give a request to the replica that has the fewest sequences."""
        min(self.schedulers.values(), key=lambda each: each.num_sequences).add(request)

    def forget_prefixes(self) -> None:
        """Record that the caches' contents are gone. No request may be open."""
        for scheduler in self._all_schedulers:
            scheduler.clear()

    def stats(self) -> Stats:
        each = [scheduler.stats() for scheduler in self._all_schedulers]
        if len(each) == 1:
            return each[0]
        return replace(
            sum_stats(each),
            total_blocks=sum(x.cache.pool.num_blocks for x in self.schedulers.values()),
            lost_replicas=self.settings.data_parallel_size - len(self.schedulers),
        )


def sum_stats(each: Sequence[Stats]) -> Stats:
    names = [field.name for field in fields(Stats) if field.name != "counters"]
    sums: dict[str, Any] = {name: sum(getattr(stats, name) for stats in each) for name in names}
    return Stats(**sums)


def no_model_error() -> EngineError:
    return EngineError("No model is loaded. Call load() first.")


def _idle_step(config: Config, num_blocks: int) -> Step:
    """Return a step of one token in the scratch block and slot, which follow the others."""
    return Step(
        token_ids=[0],
        query_lens=[1],
        cached_lens=[0],
        block_tables=[[num_blocks]],
        rows=[],
        state_slots=[config.num_state_slots],
        kind="dummy",
    )
