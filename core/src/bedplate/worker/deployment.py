"""One model on the device. Starting, waking and swapping back are made of the same stages."""

from __future__ import annotations

import gc
import secrets
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from bedplate.plugin import (
    Cache,
    CacheCost,
    Device,
    MemoryBudget,
    MemoryTag,
    Model,
    PluginError,
    Progress,
    Runner,
    RunStep,
    SequenceShape,
    Step,
    StepKind,
    UnsupportedError,
    WarmUp,
    format_bytes,
)
from bedplate.reference.ops import ReferenceOps
from bedplate.worker.eager import EagerRunner
from bedplate.worker.launch import Launch
from bedplate.worker.phases import Phases, clean_up
from bedplate.worker.plan import ALL_TAGS, Plan
from bedplate.worker.selection import status_of
from bedplate.worker.sizing import largest_step, size_cache
from bedplate.worker.weights import WeightStore


class Deployment:
    plan: Plan

    def __init__(self, launch: Launch, device: Device, phases: Phases) -> None:
        self.launch = launch
        self.held: set[MemoryTag] = set()
        """What is on the device. It can run steps when that is everything."""
        self.runner: Runner | None = None
        self._config, self._hooks = launch.config, launch.hooks
        self._device = device
        self._phases = phases
        self._model: Model | None = None
        self._cache: Cache | None = None
        with phases.reporting("load the weights"):
            specs = launch.model_class.weight_specs(self._config)
            fallback = ReferenceOps(device.torch_device, self._config)
            ops = self._hooks.ops(self._config, device, fallback, specs)
            self.store = WeightStore(launch, device, ops, specs)

    def start(self, progress: Progress, *, is_swap: bool) -> Plan:
        """Read the checkpoint and size a cache. A runner from an earlier start is used again."""
        with self._taking(ALL_TAGS):
            with self._phases.timing("load the weights"):
                self.held.add("weights")
                fingerprint = self.store.load(progress)
            plan = self._prepare(max(0, self._phases.done[-1].memory_bytes), progress)
            if is_swap:
                progress("Swapping", 1, 1)  # the caller's last chance to cancel
        self.plan = plan
        self.store.settle(fingerprint)
        return plan

    def wake(self, tags: Collection[MemoryTag], progress: Progress) -> None:
        if not (missing := set(tags) - self.held):
            return
        with self._taking(missing):
            if "weights" in missing:
                with self._phases.timing("load the weights"):
                    self.held.add("weights")
                    self.store.reload(progress)
                self._attach_runner()
            if "kv_cache" in missing:
                self._allocate_cache(self.plan.num_blocks, self.plan.cache_cost, is_back=True)
            if self.held == ALL_TAGS:
                self._warm_up(progress)
        if "weights" in missing:
            self.store.settle()

    def sleep(self, level: int) -> None:
        """What can refuse comes first, so a refusal leaves everything in place."""
        with self._phases.reporting("sleep"):
            if self.runner:
                self.runner.check_sleep()
            if level == 2:
                self.store.rely_on_disk()
                self.store.settle()
            elif "weights" in self.held:
                self.store.park()
            self._release(ALL_TAGS)

    def make_way(self, *, may_return: bool) -> None:
        """Free the device. If a successor fails, `wake` must undo this."""
        with self._phases.reporting("unload the model"):
            if may_return and "weights" in self.held:
                self.store.insure()
            try:
                if self.runner:
                    self.runner.check_sleep()
            except UnsupportedError:
                self._close_runner()
            self._release(ALL_TAGS)

    def close(self) -> None:
        with ExitStack() as undo:
            undo.callback(self.store.settle)
            undo.callback(self.store.drop)
            undo.callback(self.held.clear)
            self._close_runner()

    def _prepare(self, weights_bytes: int, progress: Progress) -> Plan:
        config, hooks, device = self._config, self._hooks, self._device
        is_back = self.runner is not None
        runner = self._attach_runner()
        with self._phases.timing("determine the memory"):
            cost = hooks.cache_cost(config, device)
            budget = self._determine_memory(runner, weights_bytes)
            limits = hooks.limit_memory(config, device, budget, cost)
            size = size_cache(config, budget, limits, cost)
        self._allocate_cache(size.num_blocks, cost, is_back=is_back)
        warm_ups = self._warm_up(progress)
        with self._phases.reporting("seed and describe itself"):
            # Seeding last keeps a run's draws the same however much was warmed up.
            seed = secrets.randbits(63) if config.settings.seed is None else config.settings.seed
            device.seed(seed)
            facts = {**device.describe(), **runner.model.ops.describe(), **runner.describe()}
        return Plan(
            config=config,
            device=hooks.plugins[0].name,
            plugins=tuple(status_of(plugin, "active") for plugin in hooks.plugins),
            facts=facts,
            adjustments=config.adjustments + size.adjustments,
            budget=budget,
            limits=size.limits,
            cache_cost=cost,
            num_blocks=size.num_blocks,
            max_model_len=size.max_model_len,
            warm_ups=tuple(warm_ups),
            phases=tuple(self._phases.done),
            seed=seed,
        )

    def _attach_runner(self) -> Runner:
        with self._phases.timing("wrap the graph"):
            if self.runner:
                self.runner.restore({"weights"})
                return self.runner
            store = self.store
            self._model = self._model or self.launch.model_class(
                self._config, store.weights, store.ops
            )
            runner = self._hooks.wrap_graph(self._config, self._device, EagerRunner(self._model))
            self.runner = runner
            if self._cache:
                runner.bind(self._cache)
        return runner

    def _determine_memory(self, runner: Runner, weights_bytes: int) -> MemoryBudget:
        cache = self._hooks.allocate_temporary_cache(self._config, self._device)
        self._cache = cache
        runner.bind(cache)
        run_step = self._step_runner(runner, cache, "profile")
        budget = self._hooks.determine_memory(
            self._config, self._device, runner, weights_bytes, run_step
        )
        self._release_cache()
        return budget

    def _allocate_cache(self, num_blocks: int, cost: CacheCost, *, is_back: bool) -> None:
        with self._phases.timing("allocate the cache"):
            cache = self._cache = self._hooks.allocate_cache(self._config, self._device, num_blocks)
            self.held.add("kv_cache")
            if self.runner:
                self.runner.bind(cache)
                if is_back:
                    self.runner.restore({"kv_cache"})
            if cache.size_bytes != (predicted := cost.total_bytes(num_blocks)):
                raise PluginError(
                    self._hooks.plugins[0].name,
                    f"allocated a cache of {cache.size_bytes:,} bytes "
                    f"({format_bytes(cache.size_bytes)}), but bedplate_cache_cost predicted "
                    f"{predicted:,}. The two must agree.",
                )

    def _warm_up(self, progress: Progress) -> list[WarmUp]:
        runner, cache = self.runner, self._cache
        assert runner
        assert cache
        with self._phases.timing("warm up"):
            run_step = self._step_runner(runner, cache, "dummy")
            return self._hooks.warm_up(
                self._config, self._device, runner, cache, run_step, progress
            )

    def _step_runner(self, runner: Runner, cache: Cache, kind: StepKind) -> RunStep:
        def run_step(shapes: Sequence[SequenceShape] | None = None) -> None:
            with self._phases.reporting(f"run a {kind} step"):
                if shapes:
                    runner.run(Step.made_up(shapes, cache, kind))
                else:
                    runner.run(largest_step(self._config, cache, kind))
                self._device.synchronize()

        return run_step

    @contextmanager
    def _taking(self, tags: Collection[MemoryTag]) -> Iterator[None]:
        try:
            yield
        except BaseException:
            clean_up(partial(self._release, tags))
            raise

    def _release(self, tags: Collection[MemoryTag]) -> None:
        """The memory goes even if a runner fails to let go of it, so `held` is always true."""
        with ExitStack() as undo:
            undo.callback(self._device.trim)
            undo.callback(gc.collect)  # A cycle, such as a traceback's, may hold device memory.
            if "weights" in tags and "weights" in self.held:
                self.held.remove("weights")
                undo.callback(self.store.drop)
                if self.runner:
                    undo.callback(self.runner.release, {"weights"})
            if "kv_cache" in tags:
                self._release_cache()

    def _release_cache(self) -> None:
        cache, self._cache = self._cache, None
        self.held.discard("kv_cache")
        if cache:
            with ExitStack() as undo:
                undo.callback(cache.close)
                if self.runner:
                    self.runner.release({"kv_cache"})

    def _close_runner(self) -> None:
        try:
            self._release_cache()
        finally:
            runner, self.runner = self.runner, None
            if runner:
                runner.close()
