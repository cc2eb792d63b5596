"""An add-on that sees what an engine's hooks build, and lends the checks the engine's thread."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bedplate.plugin import (
    FEATURES,
    Cache,
    CacheCost,
    Config,
    Device,
    Manifest,
    MemoryBudget,
    MemoryLimit,
    MemoryReading,
    Model,
    Ops,
    Runner,
    RunStep,
    Sampled,
    Step,
    WarmUp,
    hookimpl,
)
from bedplate_testing.kit.own_models import OWN_MODELS

if TYPE_CHECKING:
    from torch import Tensor

OF_THE_SCHEDULER = ("cache-groups", "state-snapshots")
"""The features that steps get right only if the scheduler makes them."""


@dataclass(frozen=True, kw_only=True)
class Parts:
    """A started worker's objects. Touch them only on the engine's thread."""

    config: Config
    device: Device
    runner: Runner
    cache: Cache
    run_step: RunStep

    @property
    def ops(self) -> Ops:
        return self.runner.model.ops


def unpack_weights(parts: Parts) -> dict[str, Tensor]:
    """Return the values that the device computes with, in float32 on the host."""
    weights = parts.runner.model.weights
    return {name: parts.ops.unpack(weight).float() for name, weight in weights.items()}


class Observer(Runner):
    """Runs `job`, if there is one, in place of the next step."""

    def __init__(self, inner: Runner) -> None:
        super().__init__(inner)
        self.job: Callable[[], None] | None = None
        self.num_sampled = 0
        """How many tokens the device has chosen."""

    def sample(self, step: Step) -> Sampled:
        if self.job:
            return Sampled(tokens=[None] * len(step.rows), logits=self.run(step))
        sampled = self.inner.sample(step)
        if step.kind == "real":
            self.num_sampled += sum(token is not None for token in sampled.tokens)
        return sampled

    def run(self, step: Step) -> Tensor:
        job, self.job = self.job, None
        if job is None:
            return self.inner.run(step)
        import torch

        job()
        return torch.zeros(len(step.rows), self.model.config.model.output_size)


class Spy:
    parts: Parts
    observer: Observer
    weights_bytes: int
    shares_host_memory: bool
    memory_at_start: MemoryReading
    memory_at_budget: MemoryReading
    cache_growth_bytes: int
    """How much the device's used memory rose while the cache was allocated."""

    def __init__(
        self,
        size_cache: Callable[[Config, CacheCost], int] | None,
        around_warm_up: Callable[[Parts], AbstractContextManager[object]] = nullcontext,
        *,
        only_schedules: bool = False,
    ) -> None:
        """`size_cache` returns the most bytes for the cache. None leaves that to the device.

        With `only_schedules`, no check will write steps of its own.
        """
        features = FEATURES.keys() - (() if only_schedules else OF_THE_SCHEDULER)
        self.manifest = Manifest(contract=1, name="conformance-kit", features=features)
        self._size_cache = size_cache
        self._around_warm_up = around_warm_up

    @hookimpl
    def bedplate_models(self) -> Mapping[str, type[Model]]:
        return OWN_MODELS

    @hookimpl(wrapper=True)
    def bedplate_init_device(self) -> Generator[None, Device, Device]:
        device = yield
        self.shares_host_memory = device.shares_host_memory()
        self.memory_at_start = device.memory()
        return device

    @hookimpl
    def bedplate_wrap_graph(self, runner: Runner) -> Runner:
        self.observer = Observer(runner)
        return self.observer

    @hookimpl(wrapper=True)
    def bedplate_determine_memory(
        self, device: Device, weights_bytes: int
    ) -> Generator[None, MemoryBudget, MemoryBudget]:
        budget = yield
        self.weights_bytes, self.memory_at_budget = weights_bytes, device.memory()
        return budget

    @hookimpl
    def bedplate_limit_memory(self, config: Config, cost: CacheCost) -> MemoryLimit | None:
        if self._size_cache is None:
            return None
        return MemoryLimit(cache_bytes=self._size_cache(config, cost), reason="a check's size")

    @hookimpl(wrapper=True)
    def bedplate_allocate_cache(self, device: Device) -> Generator[None, Cache, Cache]:
        used_before = device.memory().used_bytes
        cache = yield
        device.synchronize()
        self.cache_growth_bytes = device.memory().used_bytes - used_before
        return cache

    @hookimpl(wrapper=True)
    def bedplate_warm_up(
        self, config: Config, device: Device, runner: Runner, cache: Cache, run_step: RunStep
    ) -> Generator[None, list[WarmUp], list[WarmUp]]:
        self.parts = Parts(
            config=config, device=device, runner=runner, cache=cache, run_step=run_step
        )
        with self._around_warm_up(self.parts):
            return (yield)
