"""`LoadedModel`: one model on the device. Starts, wakes and swaps share its phases."""

from __future__ import annotations

import gc
import os
import secrets
import socket
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from bedplate.hooks.guard import clean_up
from bedplate.hooks.negotiation import why_sampling_on_host
from bedplate.hooks.selection import status_of
from bedplate.modeling.adapters import slot_specs
from bedplate.modeling.images import image_specs
from bedplate.modeling.sharding import weights_of_rank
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
from bedplate.plugin.experimental import Checkpoint
from bedplate.reference.ops import ReferenceOps
from bedplate.worker.config import WorkerConfig
from bedplate.worker.connector import GuardedConnector
from bedplate.worker.images import ImageStore
from bedplate.worker.phases import Phases
from bedplate.worker.plan import ALL_TAGS, Plan
from bedplate.worker.ranks import Peers
from bedplate.worker.sizing import (
    check_room_for_slots,
    describe_slots,
    fit_context,
    largest_step,
    size_cache,
)
from bedplate.worker.weights import Source, WeightStore

if TYPE_CHECKING:
    from torch import Tensor


class LoadedModel:
    """A model's weights, runner, cache and KV connector on one rank."""

    plan: Plan

    def __init__(self, worker_config: WorkerConfig, device: Device, peers: Peers) -> None:
        self.config, self._hooks = worker_config.config, worker_config.hooks
        self.worker_config = worker_config
        self.phases = Phases(self._hooks, device, worker_config.model_class)
        self.held: set[MemoryTag] = set()
        """What is on the device. Steps can run only when that is everything."""
        self.runner: Runner | None = None
        self.cache: Cache | None = None
        self.connector: GuardedConnector | None = None
        self.images: ImageStore | None = None
        self._device = device
        self._peers = peers
        self._model: Model | None = None
        with self.phases.reporting("load the weights"):
            specs = weights_of_rank(worker_config.model_class, self.config)
            self._slots = list(slot_specs(specs, self.config))
            specs = [*specs, *self._slots, *image_specs(self.config)]
            group = peers.groups.tensor if peers.groups and peers.groups.tensor.size > 1 else None
            fallback = ReferenceOps(device.torch_device, self.config, group)
            ops = self._hooks.ops(self.config, device, fallback, specs)
            self.store = WeightStore(worker_config, device, ops, specs)

    def start(self, checkpoint: Checkpoint, progress: Progress, *, is_swap: bool) -> Plan:
        """Read a checkpoint and size a cache. A runner from an earlier start is used again."""
        self.phases.done.clear()
        connector = images = None
        with self._released_on_failure(ALL_TAGS), ExitStack() as undo:
            with self._peers.all_or_none():
                with self.phases.timing("load the weights"):
                    check_room_for_slots(self._slots, self.config, self._device)
                    self.held.add("weights")
                    source = self.store.load(checkpoint, progress)
                if self.config.images:
                    vision = self._hooks.vision(self.config, checkpoint)
                    assert vision
                    images = ImageStore(self.config, vision, self.store, self._device)
                    undo.callback(images.release)
                if self.config.settings.kv_connector:
                    connector = GuardedConnector(self.worker_config, source.fingerprint)
                    undo.callback(clean_up, connector.close)
            with self._peers.all_or_none(computes=True):
                weights_bytes = max(0, self.phases.done[-1].memory_bytes)
                plan = self._prepare(source, weights_bytes, connector, images, progress)
                if is_swap:
                    progress("Swapping", 1, 1)  # the caller's last chance to cancel
            undo.pop_all()
        self.settle()
        self.plan, self.connector, self.images = plan, connector, images
        self.store.settle(source)
        return plan

    def wake(self, tags: Collection[MemoryTag], progress: Progress) -> None:
        """Bring back what `sleep` or `evict` took. A failure leaves the model as it was."""
        if not (missing := set(tags) - self.held):
            return
        self.phases.done.clear()
        with self._released_on_failure(missing), self._peers.all_or_none(computes=True):
            if "weights" in missing:
                with self.phases.timing("load the weights"):
                    self.held.add("weights")
                    self.store.reload(progress)
                self._peers.agree()
                self._attach_runner()
            if "kv_cache" in missing:
                self._allocate_cache(self.plan.num_blocks, self.plan.cache_cost, is_restored=True)
            if self.held == ALL_TAGS:
                self._warm_up(progress)
        if "weights" in missing:
            self.store.settle()

    def sleep(self, level: int) -> None:
        """Free the device. The checks come first, so a refusal leaves everything in place."""
        with self._copying_weights(), self.phases.reporting("sleep"):
            if self.runner:
                self.runner.check_sleep()
            if level == 2:
                self.store.check_reloadable()
            elif "weights" in self.held:
                self.store.offload()
        if level == 2:
            self.store.settle()
        with self.phases.reporting("sleep"):
            self._release(ALL_TAGS)

    def evict(self, *, may_return: bool) -> None:
        """Free the device for another model. With `may_return`, `wake` can undo this."""
        with self._copying_weights(), self.phases.reporting("unload the model"):
            if may_return and "weights" in self.held:
                self.store.back_up()
        with self._peers.all_or_none(), self.phases.reporting("unload the model"):
            try:
                if self.runner:
                    self.runner.check_sleep()
            except UnsupportedError:  # It cannot let go of its weights, so it goes with them.
                self._close_runner()
            finally:
                self._release(ALL_TAGS)

    def settle(self) -> None:
        """Drop what was kept for a rollback: the copy of the weights, and their KV connector."""
        connector, self.connector = self.connector, None
        self.store.settle()
        if connector:
            clean_up(connector.close)

    def close(self) -> None:
        with ExitStack() as undo:
            undo.callback(self.settle)
            undo.callback(self.store.drop)
            if self.images:
                undo.callback(self.images.release)
            undo.callback(self.held.clear)
            self._close_runner()

    @contextmanager
    def _copying_weights(self) -> Iterator[None]:
        """If the block fails on any rank, have every rank drop the copy that it made there."""
        try:
            with self._peers.all_or_none():
                yield
        except BaseException:
            if "weights" in self.held:
                self.store.settle()
            raise

    def _prepare(
        self,
        source: Source,
        weights_bytes: int,
        connector: GuardedConnector | None,
        images: ImageStore | None,
        progress: Progress,
    ) -> Plan:
        """Take the loaded weights to a warm runner with a cache, and return the plan."""
        config, hooks, device = self.config, self._hooks, self._device
        is_restored = self.runner is not None
        runner = self._attach_runner()
        self._peers.agree()
        with self.phases.timing("determine the memory"):
            cost = hooks.cache_cost(config, device)
            budget = self._determine_memory(runner, weights_bytes)
            if images:
                budget = images.reserve(budget)
            limits = hooks.limit_memory(config, device, budget, cost)
            num_blocks, all_limits = size_cache(config, budget, limits, cost, self._peers)
        max_model_len, adjustments = fit_context(config, num_blocks)
        self._allocate_cache(num_blocks, cost, is_restored=is_restored)
        warm_ups = self._warm_up(progress)
        if images:
            with self.phases.reporting("warm the image encoder up"):
                warm_ups = [*warm_ups, *images.warm_up(progress)]
        with self.phases.reporting("seed and describe itself"):
            # Seeding last keeps a run's draws the same however much was warmed up.
            seed = secrets.randbits(63) if config.settings.seed is None else config.settings.seed
            device.seed(seed)
            facts = {**device.describe(), **source.facts}
            facts |= {**runner.model.ops.describe(), **runner.describe()}
            if config.model.task == "generate":
                why = why_sampling_on_host(config, hooks.plugins)
                facts["sampling"] = f"on the host: {why}" if why else "on the device"
            if self._slots:
                facts["adapters"] = describe_slots(self._slots, config)
            handshake = connector.inner.handshake() if connector else None
        position = config.placement.pipeline_rank, config.placement.tensor_rank
        if config.placement.world_size > 1:
            facts["process"] = f"{os.getpid()} on {socket.gethostname()}"
        return Plan(
            config=config,
            folder=source.checkpoint.path,
            files=tuple(source.checkpoint.files()),
            device=hooks.plugins[0].name,
            plugins=tuple(status_of(plugin, "active") for plugin in hooks.plugins),
            facts=facts,
            adjustments=adjustments,
            budget=budget,
            limits=all_limits,
            cache_cost=cost,
            num_blocks=num_blocks,
            max_model_len=max_model_len,
            warm_ups=tuple(warm_ups),
            phases=tuple(self.phases.done),
            seed=seed,
            kv_handshakes={position: handshake} if handshake else {},
        )

    def _attach_runner(self) -> Runner:
        with self.phases.timing("wrap the graph"):
            if self.runner:
                self.runner.restore({"weights"})
                return self.runner
            store = self.store
            self._model = self._model or self.worker_config.model_class(
                self.config, store.weights, store.ops
            )
            innermost = self._model.wrap_runner(EagerRunner(self._model))
            runner = self._hooks.wrap_graph(self.config, self._device, innermost)
            self.runner = runner
            if self.cache:
                runner.bind(self.cache)
        return runner

    def _determine_memory(self, runner: Runner, weights_bytes: int) -> MemoryBudget:
        cache = self._hooks.allocate_temporary_cache(self.config, self._device)
        self.cache = cache
        runner.bind(cache)
        run_step = self._step_runner(runner, cache, "profile")
        budget = self._hooks.determine_memory(
            self.config, self._device, runner, weights_bytes, run_step
        )
        self._release_cache()
        return budget

    def _allocate_cache(self, num_blocks: int, cost: CacheCost, *, is_restored: bool) -> None:
        with self.phases.timing("allocate the cache"):
            cache = self.cache = self._hooks.allocate_cache(self.config, self._device, num_blocks)
            self.held.add("kv_cache")
            if self.runner:
                self.runner.bind(cache)
                if is_restored:
                    self.runner.restore({"kv_cache"})
            if cache.size_bytes != (predicted := cost.total_bytes(num_blocks)):
                raise PluginError(
                    self._hooks.plugins[0].name,
                    f"allocated a cache of {cache.size_bytes:,} bytes "
                    f"({format_bytes(cache.size_bytes)}), but bedplate_cache_cost predicted "
                    f"{predicted:,}. The two must agree.",
                )

    def _warm_up(self, progress: Progress) -> list[WarmUp]:
        runner, cache = self.runner, self.cache
        assert runner
        assert cache
        self._peers.agree()
        with self.phases.timing("warm up"):
            run_step = self._step_runner(runner, cache, "dummy")
            return self._hooks.warm_up(self.config, self._device, runner, cache, run_step, progress)

    def _step_runner(self, runner: Runner, cache: Cache, kind: StepKind) -> RunStep:
        def run_step(shapes: Sequence[SequenceShape] | None = None) -> None:
            with self.phases.reporting(f"run a {kind} step"):
                if shapes:
                    runner.run(Step.made_up(shapes, cache, kind))
                elif (step := largest_step(self.config, cache, kind)).sampling:
                    runner.sample(step)
                else:
                    runner.run(step)
                self._device.synchronize()

        return run_step

    @contextmanager
    def _released_on_failure(self, tags: Collection[MemoryTag]) -> Iterator[None]:
        try:
            yield
        except BaseException:
            clean_up(partial(self._release, tags))
            raise

    def _release(self, tags: Collection[MemoryTag]) -> None:
        """Free the memory, even if the runner fails to let go of it, so `held` is always right."""
        with ExitStack() as undo:
            undo.callback(self._device.trim)
            undo.callback(gc.collect)  # A cycle, such as a traceback's, may hold device memory.
            if "weights" in tags and "weights" in self.held:
                self.held.remove("weights")
                undo.callback(self.store.drop)
                if self.images:
                    undo.callback(self.images.release)
                if self.runner:
                    undo.callback(self.runner.release, {"weights"})
            if "kv_cache" in tags:
                self._release_cache()

    def _release_cache(self) -> None:
        cache, self.cache = self.cache, None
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
    """The innermost runner, which runs the model op by op."""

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
        """Accept any sleep: nothing holds the weights' addresses."""

    def release(self, tags: Collection[MemoryTag]) -> None:
        if "kv_cache" in tags:
            self._cache = None

    def restore(self, tags: Collection[MemoryTag]) -> None:
        """Do nothing: no graph was captured."""

    def describe(self) -> Mapping[str, str]:
        return {"graph": "none: the model runs op by op"}

    def counters(self) -> Mapping[str, int]:
        return {}

    def close(self) -> None:
        self._cache = None
