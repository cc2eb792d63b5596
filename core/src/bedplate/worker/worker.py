"""One device's life: start, run, sleep, swap, close."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loguru import logger

from bedplate.checkpoint.saved import Shard, write_parts
from bedplate.hooks.loader import Plugin
from bedplate.modeling.sharding import INFLOW, config_of_rank, rank_in_replica
from bedplate.plugin import (
    Capabilities,
    Config,
    Device,
    DeviceError,
    EngineError,
    MemoryReading,
    MemoryTag,
    Model,
    ModelError,
    PluginError,
    Profiler,
    Progress,
    Runner,
    Step,
    UnsupportedError,
)
from bedplate.plugin.errors import summarise
from bedplate.plugin.experimental import Prefix
from bedplate.worker.config import WorkerConfig
from bedplate.worker.phases import Phases, cancellable, clean_up, ignore_progress
from bedplate.worker.plan import Plan
from bedplate.worker.profiling import TorchProfiler
from bedplate.worker.ranks import Peers

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from bedplate.worker.groups import Groups
    from bedplate.worker.loaded_model import LoadedModel

STASH_SIZE = 4
"""How many runners are kept, with their graphs but no weights, for their models' return."""


class Worker:
    """Call every method from the same thread: vendors keep the current device per thread.

    Only `start` and `run` leave it useless by failing. After any other, `held` says how it stands.
    """

    _device: Device

    def __init__(self, launch: WorkerConfig, peers: Peers | None = None) -> None:
        self.counters: Mapping[str, int] = {}
        """The runners', as of the latest step."""
        self._peers = peers = peers or Peers()
        self._placement = peers.placement
        self._launch = replace(launch, config=config_of_rank(launch.config, peers.placement))
        self._hooks = launch.hooks
        self._phases = Phases(launch.hooks)
        self._active: LoadedModel | None = None
        self._stash: list[LoadedModel] = []  # the least recently used first
        self._profiler: Profiler | None = None
        self._cleanup = ExitStack()

    def start(self, progress: Progress) -> Plan:
        """Run the start-up hooks in order. A start that fails gives back all that it took."""
        config = self._launch.config
        try:
            with self._phases.timing("initialise the device"):
                self._set_environment(config)
                device = self._hooks.init_device(config, self._placement)
                self._device = self._phases.device = device
                self._cleanup.callback(device.close)
                check_capabilities(device.capabilities, config, self._hooks.plugins)
                # Its environment is now set. Later, it would count as weights.
                _load_torch()
                self._cleanup.callback(self._peers.close)
                self._peers.connect(config, device)
            self._cleanup.callback(self._close_models)
            return self._swap_in(self._launch, progress)
        except BaseException:
            clean_up(self.close)
            raise

    def run(self, step: Step) -> NDArray[np.float32] | None:
        """The logits stay valid until the next call."""
        assert self._active
        runner = self._active.runner
        assert runner
        logits = run_step(step, runner, self._active.launch.config, self._peers.groups)
        self.counters = dict(runner.counters())
        return logits

    def load_blocks(self, prefix: Prefix, num_present: int) -> int:
        assert self._active
        return self._active.load_blocks(prefix, num_present)

    def save_blocks(self, prefix: Prefix) -> None:
        assert self._active
        self._active.save_blocks(prefix)

    def shrink_cache(self, moves: Sequence[tuple[int, int]], num_kept: int) -> None:
        assert self._active
        self._active.shrink_cache(moves, num_kept)

    def held(self) -> frozenset[MemoryTag] | None:
        """Return what the model has on the device, or None if there is no model."""
        return frozenset(self._active.held) if self._active else None

    def sleep(self, level: int) -> None:
        if self._active:
            self._active.sleep(level)

    def wake(self, tags: Collection[MemoryTag], progress: Progress) -> None:
        assert self._active
        self._phases.done.clear()
        with cancellable(progress) as report:
            self._active.wake(tags, report)
        self._count()

    def load(
        self, config: Config, folder: Path, model_class: type[Model], progress: Progress
    ) -> Plan:
        """Serve another model or, if that fails, the present one as before."""
        config = config_of_rank(config, self._placement)
        with self._peers.all_or_none():
            check_capabilities(self._device.capabilities, config, self._hooks.plugins)
            self._set_environment(config)
        self._phases.done.clear()
        launch = replace(self._launch, config=config, folder=folder, model_class=model_class)
        return self._swap_in(launch, progress)

    def unload(self) -> None:
        outgoing, self._active, self.counters = self._active, None, {}
        if outgoing:
            try:
                outgoing.make_way(may_return=False)
            except BaseException:
                clean_up(outgoing.close)
                raise
            self._put_away(outgoing)

    def memory(self) -> MemoryReading:
        with self._phases.reporting("read its memory"):
            self._device.synchronize()
            return self._device.memory()

    def save(self, folder: Path, pattern: str, max_size: int, progress: Progress) -> Shard:
        from bedplate.modeling.sharding import saved_name  # It imports torch.

        assert self._active
        config = self._active.launch.config
        with cancellable(progress) as report, self._phases.reporting("export the weights"):
            weights = ((saved_name(n, config), x) for n, x in self._active.store.export(report))
            try:
                return write_parts(folder, weights, rank_in_replica(config), pattern, max_size)
            except OSError as error:
                raise ModelError(f"Cannot write a part: {summarise(error)}.") from error

    def start_profile(self) -> None:
        device = self._device
        try:
            with self._peers.all_or_none(), self._phases.reporting("start its profiler"):
                profiler = device.profiler() or TorchProfiler(device.profiler_activities)
                profiler.start()
                self._profiler = profiler
        except BaseException:
            if self._profiler:
                clean_up(self.stop_profile)
            raise

    def stop_profile(self) -> tuple[int, Mapping[str, Any]]:
        """Return its rank too."""
        profiler, self._profiler = self._profiler, None
        assert profiler
        with self._phases.reporting("stop its profiler"):
            try:
                self._device.synchronize()
            finally:
                trace = profiler.stop()
        return self._placement.rank, trace

    def close(self) -> None:
        if self._profiler:
            clean_up(self.stop_profile)
        self._cleanup.close()

    def _swap_in(self, launch: WorkerConfig, progress: Progress) -> Plan:
        from bedplate.worker.loaded_model import LoadedModel  # It imports torch.

        previous, held = self._active, self.held()
        known = [*self._stash, *([previous] if previous else [])]
        incoming = next((each for each in known if _has_same_runner(each.launch, launch)), None)
        self._stash = [each for each in self._stash if each is not incoming]
        try:
            with cancellable(progress) as report:
                if previous:
                    previous.make_way(may_return=True)
                with self._peers.all_or_none():
                    incoming = incoming or LoadedModel(
                        launch, self._device, self._phases, self._peers
                    )
                plan = incoming.start(report, is_swap=previous is not None)
        except BaseException as error:
            if incoming and incoming is not previous:
                clean_up(incoming.close)
            if previous and held:
                self._roll_back(previous, held, error)
            raise
        self._active = incoming
        if previous and previous is not incoming:
            self._put_away(previous)
        self._count()
        return plan

    def _roll_back(
        self, previous: LoadedModel, held: Collection[MemoryTag], cause: BaseException
    ) -> None:
        try:
            previous.wake(held, ignore_progress)
        except Exception as error:
            raise EngineError(
                f"The load failed: {summarise(cause)}. Restoring the previous model failed too: "
                f"{summarise(error)}. The engine is asleep; call wake() or load()."
            ) from cause
        self._count()

    def _put_away(self, outgoing: LoadedModel) -> None:
        outgoing.settle()
        if outgoing.runner:
            self._stash.append(outgoing)
        while len(self._stash) > STASH_SIZE:
            clean_up(self._stash.pop(0).close)

    def _close_models(self) -> None:
        with ExitStack() as undo:
            for deployment in filter(None, [*self._stash, self._active]):
                undo.callback(deployment.close)
            self._stash, self._active = [], None

    def _count(self) -> None:
        """It follows a change that has been made, which a fault here must not seem to undo."""
        if self._active and (runner := self._active.runner):
            clean_up(lambda: setattr(self, "counters", dict(runner.counters())))

    def _set_environment(self, config: Config) -> None:
        wanted = self._hooks.environment(config, self._placement)
        changes = {name: value for name, value in wanted.items() if os.environ.get(name) != value}
        if changes and "torch" in sys.modules:
            logger.warning(
                "torch is already imported, so setting {} may have no effect. "
                "Set it before the program starts.",
                ", ".join(changes),
            )
        os.environ.update(changes)


def _load_torch() -> None:
    import torch

    # The first cos, exp or the like picks the kernels for all of them. Threads that race to do so
    # can get one with only four right digits, in torch's MKL 2024.2. This call uses one thread.
    torch.ones(1, dtype=torch.float32, device="cpu").cos()


def _has_same_runner(one: WorkerConfig, other: WorkerConfig) -> bool:
    """The config holds the model's shape, every setting and every option, so none is overlooked."""
    return replace(one, hooks=other.hooks) == other


def run_step(
    step: Step, runner: Runner, config: Config, groups: Groups | None
) -> NDArray[np.float32] | None:
    """Return its share of the logits, or None if the driver needs nothing from this rank."""
    model, placement = config.model, config.placement
    if groups and config.settings.pipeline_parallel_size > 1:
        step = _for_stage(step, runner, config, groups)
    logits = runner.run(step)
    expected = (len(step.rows), model.output_size)
    if (shape := getattr(logits, "shape", None)) != expected:
        raise DeviceError(
            f"The runner {type(runner).__qualname__} returned logits of shape {shape}, "
            f"not {expected}. Update or disable the plugin that supplies it."
        )
    logits = logits.cpu().float()
    if groups and model.feeds_stage:
        groups.send_states(logits)
        return None
    # Tensor ranks share out a vocabulary, but each has the whole of a hidden state.
    return None if model.task == "embed" and placement.tensor_rank else logits.numpy()


def _for_stage(step: Step, runner: Runner, config: Config, groups: Groups) -> Step:
    every_row = list(range(len(step.token_ids)))
    if config.placement.pipeline_rank:
        states = groups.receive_states(len(every_row), config.model.hidden_size)
        runner.model.ops.fill(runner.model.weights[INFLOW], states)
        step = replace(step, token_ids=every_row)
    if not config.num_state_slots:  # Other stages may have some.
        step = replace(step, state_slots=[0] * len(step.query_lens))
    return replace(step, rows=every_row) if config.model.feeds_stage else step


def check_capabilities(offered: Capabilities, config: Config, plugins: Sequence[Plugin]) -> None:
    device = config.settings.device
    wishes: list[tuple[str, str | None, Sequence[str]]] = [
        ("dtype", config.dtype, offered.dtypes),
        ("kv_cache_dtype", config.kv_cache_dtype, offered.kv_cache_dtypes),
        ("quantization", config.settings.quantization, offered.quantizations),
    ]
    for setting, wanted, supported in wishes:
        if wanted is not None and wanted not in supported:
            remedy = f"Choose from: {', '.join(supported)}." if supported else "Leave it out."
            raise UnsupportedError(
                f"Device {device!r} does not support {setting}={wanted!r}. {remedy}"
            )

    for layer in config.model.layers:
        if not isinstance(layer, tuple(offered.layers)):
            raise UnsupportedError(
                f"Device {device!r} does not run {config.model.architecture}, which has a "
                f"{type(layer).__name__} layer. Update its plugin, or choose another device."
            )

    for plugin in plugins:
        layouts = plugin.manifest.cache_layouts
        if plugin.error or layouts is None or offered.cache_layout in layouts:
            continue
        mismatch = PluginError(
            plugin.name,
            f"needs the cache layout {' or '.join(layouts)}, but device {device!r} has "
            f"{offered.cache_layout}.",
        )
        if plugin.required:
            raise UnsupportedError(f"{mismatch} Choose another device, or leave the plugin out.")
        plugin.leave_out(mismatch)
