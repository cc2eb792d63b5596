"""One model on the device. Starting, waking and swapping back are made of the same stages."""

from __future__ import annotations

import gc
import os
import secrets
import socket
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from bedplate.hooks.selection import status_of
from bedplate.modeling.sharding import build_model, weights_of_rank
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
from bedplate.plugin.experimental import Prefix
from bedplate.reference.ops import ReferenceOps
from bedplate.worker.config import WorkerConfig
from bedplate.worker.kv_transfer import Transfer
from bedplate.worker.phases import Phases, clean_up
from bedplate.worker.plan import ALL_TAGS, Plan
from bedplate.worker.ranks import Peers
from bedplate.worker.sizing import largest_step, size_cache
from bedplate.worker.weights import WeightStore

if TYPE_CHECKING:
    from torch import Tensor


class LoadedModel:
    plan: Plan

    def __init__(self, launch: WorkerConfig, device: Device, phases: Phases, peers: Peers) -> None:
        self.launch = launch
        self.held: set[MemoryTag] = set()
        """What is on the device. It can run steps when that is everything."""
        self.runner: Runner | None = None
        self._config, self._hooks = launch.config, launch.hooks
        self._device = device
        self._phases = phases
        self._peers = peers
        self._transfer: Transfer | None = None
        self._model: Model | None = None
        self._cache: Cache | None = None
        with phases.reporting("load the weights"):
            specs = weights_of_rank(launch.model_class, self._config)
            group = peers.groups.tensor if peers.groups and peers.groups.tensor.size > 1 else None
            fallback = ReferenceOps(device.torch_device, self._config, group)
            ops = self._hooks.ops(self._config, device, fallback, specs)
            self.store = WeightStore(launch, device, ops, specs)

    def start(self, progress: Progress, *, is_swap: bool) -> Plan:
        """Read the checkpoint and size a cache. A runner from an earlier start is used again."""
        transfer = None
        with self._taking(ALL_TAGS), ExitStack() as undo:
            with self._peers.all_or_none():
                with self._phases.timing("load the weights"):
                    self.held.add("weights")
                    fingerprint = self.store.load(progress)
                if self._config.settings.kv_connector:
                    transfer = Transfer(self.launch, fingerprint)
                    undo.callback(clean_up, transfer.connector.close)
            with self._peers.all_or_none(computes=True):
                plan = self._prepare(max(0, self._phases.done[-1].memory_bytes), transfer, progress)
                if is_swap:
                    progress("Swapping", 1, 1)  # the caller's last chance to cancel
            undo.pop_all()
        self.settle()
        self.plan, self._transfer = plan, transfer
        self.store.settle(fingerprint)
        return plan

    def wake(self, tags: Collection[MemoryTag], progress: Progress) -> None:
        if not (missing := set(tags) - self.held):
            return
        with self._taking(missing), self._peers.all_or_none(computes=True):
            if "weights" in missing:
                with self._phases.timing("load the weights"):
                    self.held.add("weights")
                    self.store.reload(progress)
                self._peers.agree()
                self._attach_runner()
            if "kv_cache" in missing:
                self._allocate_cache(self.plan.num_blocks, self.plan.cache_cost, is_back=True)
            if self.held == ALL_TAGS:
                self._warm_up(progress)
        if "weights" in missing:
            self.store.settle()

    def sleep(self, level: int) -> None:
        """What can refuse comes first, so a refusal leaves everything in place."""
        with self._getting_ready(), self._phases.reporting("sleep"):
            if self.runner:
                self.runner.check_sleep()
            if level == 2:
                self.store.rely_on_disk()
            elif "weights" in self.held:
                self.store.park()
        if level == 2:
            self.store.settle()
        with self._phases.reporting("sleep"):
            self._release(ALL_TAGS)

    def make_way(self, *, may_return: bool) -> None:
        """Free the device. If a successor fails, `wake` must undo this."""
        with self._getting_ready(), self._phases.reporting("unload the model"):
            if may_return and "weights" in self.held:
                self.store.insure()
        with self._peers.all_or_none(), self._phases.reporting("unload the model"):
            try:
                if self.runner:
                    self.runner.check_sleep()
            except UnsupportedError:
                self._close_runner()
            finally:
                self._release(ALL_TAGS)

    def load_blocks(self, prefix: Prefix, num_present: int) -> int:
        assert self._transfer
        assert self._cache
        return self._transfer.load(prefix, num_present, self._cache)

    def save_blocks(self, prefix: Prefix) -> None:
        assert self._transfer
        assert self._cache
        self._transfer.save(prefix, self._cache)

    def shrink_cache(self, moves: Sequence[tuple[int, int]], num_kept: int) -> None:
        assert self._cache
        with self._phases.reporting("shrink the cache"):
            self._cache.copy_blocks(moves)
            self._cache.discard_blocks(num_kept)

    def settle(self) -> None:
        """Drop what only the weights that were loaded last would need."""
        transfer, self._transfer = self._transfer, None
        self.store.settle()
        if transfer:
            clean_up(transfer.connector.close)

    def close(self) -> None:
        with ExitStack() as undo:
            undo.callback(self.settle)
            undo.callback(self.store.drop)
            undo.callback(self.held.clear)
            self._close_runner()

    @contextmanager
    def _getting_ready(self) -> Iterator[None]:
        """If any rank cannot let go of its weights, no other should keep a copy of its own."""
        try:
            with self._peers.all_or_none():
                yield
        except BaseException:
            if "weights" in self.held:
                self.store.settle()
            raise

    def _prepare(self, weights_bytes: int, transfer: Transfer | None, progress: Progress) -> Plan:
        config, hooks, device = self._config, self._hooks, self._device
        is_back = self.runner is not None
        runner = self._attach_runner()
        self._peers.agree()
        with self._phases.timing("determine the memory"):
            cost = hooks.cache_cost(config, device)
            budget = self._determine_memory(runner, weights_bytes)
            limits = hooks.limit_memory(config, device, budget, cost)
            size = size_cache(config, budget, limits, cost, self._peers)
        self._allocate_cache(size.num_blocks, cost, is_back=is_back)
        warm_ups = self._warm_up(progress)
        with self._phases.reporting("seed and describe itself"):
            # Seeding last keeps a run's draws the same however much was warmed up.
            seed = secrets.randbits(63) if config.settings.seed is None else config.settings.seed
            device.seed(seed)
            facts = {**device.describe(), **runner.model.ops.describe(), **runner.describe()}
            handshake = transfer.connector.handshake() if transfer else None
        place = config.placement
        if place.world_size > 1:
            facts["process"] = f"{os.getpid()} on {socket.gethostname()}"
        return Plan(
            config=config,
            folder=self.launch.folder,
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
            kv_handshakes={(place.pipeline_rank, place.tensor_rank): handshake}
            if handshake
            else {},
        )

    def _attach_runner(self) -> Runner:
        with self._phases.timing("wrap the graph"):
            if self.runner:
                self.runner.restore({"weights"})
                return self.runner
            store = self.store
            self._model = self._model or build_model(
                self.launch.model_class, self._config, store.weights, store.ops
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
        self._peers.agree()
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


class EagerRunner(Runner):
    """Runs the model op by op."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._cache: Cache | None = None

    @property
    def model(self) -> Model:
        return self._model

    def run(self, step: Step) -> Tensor:
        if self._cache is None:
            raise RuntimeError("no cache is bound: an outer runner did not pass `bind` on")
        return self._model.forward(self._model.ops.prepare(step, self._cache), self._cache)

    def bind(self, cache: Cache) -> None:
        self._cache = cache

    def check_sleep(self) -> None:
        """It can."""

    def release(self, tags: Collection[MemoryTag]) -> None:
        if "kv_cache" in tags:
            self._cache = None

    def restore(self, tags: Collection[MemoryTag]) -> None:
        """Nothing was captured."""

    def describe(self) -> Mapping[str, str]:
        return {"graph": "none: the model runs op by op"}

    def counters(self) -> Mapping[str, int]:
        return {}

    def close(self) -> None:
        self._cache = None
