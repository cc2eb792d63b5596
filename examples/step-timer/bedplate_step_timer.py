"""Caps the KV cache and times steps, on any device. It answers no hook; it only wraps two."""

from __future__ import annotations

import time
from collections.abc import Generator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import ByteSize, Field

from bedplate.plugin import (
    VERSION_1_FEATURES,
    BudgetItem,
    Config,
    Device,
    Logger,
    Manifest,
    MemoryBudget,
    Options,
    Runner,
    Step,
    hookimpl,
)

if TYPE_CHECKING:
    from torch import Tensor


class TimerOptions(Options):
    cache_cap: ByteSize = Field(
        default=ByteSize(1 << 30), ge=1, description="Most memory for the KV cache, such as 256MiB."
    )


manifest = Manifest(
    contract=1,
    options=TimerOptions,
    features=VERSION_1_FEATURES | {"sampling", "adapters", "images", "image-attention"},
)
_log = Logger("step-timer")


class Timer(Runner):
    def __init__(self, inner: Runner, device: Device) -> None:
        super().__init__(inner)
        self._device = device
        self._steps = self._total_ns = 0

    def run(self, step: Step) -> Tensor:
        if step.kind != "real":
            return self.inner.run(step)
        started_ns = time.perf_counter_ns()
        logits = self.inner.run(step)
        self._device.synchronize()  # Until now, a card has only queued the work.
        self._total_ns += time.perf_counter_ns() - started_ns
        self._steps += 1
        return logits

    def counters(self) -> Mapping[str, int]:
        return {**super().counters(), "timed_steps": self._steps, "step_ns": self._total_ns}

    def close(self) -> None:
        if self._steps:
            _log.info(f"{self._steps} steps, {self._total_ns / self._steps / 1e6:.2f} ms each")
        super().close()


@hookimpl(wrapper=True)
def bedplate_wrap_graph(config: Config, device: Device) -> Generator[None, Runner, Runner]:
    runner = yield
    # A simulator's speed says nothing about the card's.
    return runner if config.settings.simulate else Timer(runner, device)


@hookimpl(wrapper=True)
def bedplate_determine_memory(config: Config) -> Generator[None, MemoryBudget, MemoryBudget]:
    budget = yield
    excess_bytes = budget.cache_bytes - int(config.options(TimerOptions).cache_cap)
    if excess_bytes <= 0:
        return budget
    # As an item, the cap shows in `bedplate plan`, and the budget still adds up.
    item = BudgetItem(name="kept free (step-timer.cache_cap)", size_bytes=excess_bytes)
    return replace(budget, items=(*budget.items, item))
