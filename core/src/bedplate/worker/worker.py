"""`Worker`: one device's life, from its start through steps, sleeps and swaps to its close."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

from loguru import logger

from bedplate.checkpoint.adapters import Adapter
from bedplate.checkpoint.saved import Shard, write_parts
from bedplate.hooks.checks import show
from bedplate.hooks.guard import clean_up
from bedplate.hooks.loader import Plugin
from bedplate.modeling.adapters import write_adapter
from bedplate.modeling.sharding import INFLOW, config_of_rank, rank_in_replica, saved_name
from bedplate.plugin import (
    Cache,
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
    PortableWeight,
    Profiler,
    Progress,
    Runner,
    Sampled,
    Step,
    UnsupportedError,
)
from bedplate.plugin.errors import summarise
from bedplate.plugin.experimental import Checkpoint, Prefix
from bedplate.worker.config import WorkerConfig
from bedplate.worker.phases import Phases, ignore_progress, shield_cancellation
from bedplate.worker.plan import Plan
from bedplate.worker.ranks import Peers

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from bedplate.worker.groups import Groups
    from bedplate.worker.images import ImageStore
    from bedplate.worker.loaded_model import LoadedModel

STASH_SIZE = 4
"""How many runners are kept, with their graphs but no weights, for their models' return."""


class StepResult(NamedTuple):
    """What a step gives the driver."""

    logits: NDArray[np.float32]
    """The rows that have no token. Tensor ranks may pad them with extra columns."""
    tokens: Sequence[int | None] | None = None
    """For each row, the token that the device chose, if any. None if it chose none."""


class Worker:
    """Runs one rank's device, with one model on it at a time.

    Call every method from the same thread: vendors keep the current device per thread. A failure
    in `start` or `run` is fatal. After any other, `held` says what is still on the device.
    """

    _device: Device

    def __init__(self, worker_config: WorkerConfig, peers: Peers | None = None) -> None:
        self.counters: Mapping[str, int] = {}
        """The runners' counters, as of the latest step."""
        self._peers = peers = peers or Peers()
        config = config_of_rank(worker_config.config, peers.placement)
        self._first_config = replace(worker_config, config=config)
        self._hooks = worker_config.hooks
        self._phases = Phases(worker_config.hooks)
        self._model: LoadedModel | None = None
        self._stash: list[LoadedModel] = []  # the least recently used first
        self._profiler: Profiler | None = None
        self._cleanup = ExitStack()

    def start(self, progress: Progress) -> Plan:
        """Run the start-up hooks in order. A start that fails gives back all that it took."""
        config = self._first_config.config
        try:
            with self._phases.timing("initialise the device"):
                self._set_environment(config)
                device = self._hooks.init_device(config, self._peers.placement)
                self._device = self._phases.device = device
                self._cleanup.callback(device.close)
                _check_capabilities(device.capabilities, config, self._hooks.plugins)
                # After the environment is set, and before its memory would count as the weights'.
                _load_torch()
                device.trim()  # Describing the model may have left a large heap.
                self._cleanup.callback(self._peers.close)
                self._peers.connect(config, device)
            self._cleanup.callback(self._close_models)
            plan = self._swap_in(self._first_config, progress)
            return replace(plan, phases=(*self._phases.done, *plan.phases))
        except BaseException:
            clean_up(self.close)
            raise

    def run(self, step: Step) -> StepResult | None:
        """Return this rank's tokens and its shard of the logits, valid until the next call."""
        assert self._model
        runner, config, groups = self._model.runner, self._model.config, self._peers.groups
        assert runner
        if step.state_copies:
            self._cache.copy_states(step.state_copies)
        if step.images:
            step = self._images.place(step)
        if groups and config.settings.pipeline_parallel_size > 1:
            step = _step_of_stage(step, runner, config, groups)
        tokens: Sequence[int | None] | None = None
        if step.sampling:
            sampled = runner.sample(step)
            if not _answers(sampled, step, config.model.vocab_size):
                raise _runner_error(runner, f"{show(sampled)}, not a token id or None for each row")
            tokens, logits = list(sampled.tokens), sampled.logits
        else:
            logits = runner.run(step)
        num_rows = len(step.rows) if tokens is None else tokens.count(None)
        expected = (num_rows, config.model.output_size)
        if (shape := getattr(logits, "shape", None)) != expected:
            raise _runner_error(runner, f"logits of shape {shape}, not {expected}")
        logits = logits.cpu().float()
        self.counters = dict(runner.counters())
        if groups and config.model.feeds_stage:
            groups.send_states(logits)
            return None
        # Tensor ranks shard the vocabulary, but each has the whole of a hidden state.
        is_duplicate = config.model.task == "embed" and config.placement.tensor_rank
        return None if is_duplicate else StepResult(logits.numpy(), tokens)

    def start_transfer(self, number: int, prefix: Prefix, present: int | None) -> dict[int, int]:
        assert self._model
        assert self._model.connector
        return self._model.connector.start(number, prefix, present, self._cache)

    def advance_transfers(self, wanted: set[int], turn_s: float, wait_s: float) -> dict[int, int]:
        assert self._model
        assert self._model.connector
        return self._model.connector.advance(wanted, turn_s, wait_s)

    def write_adapter(self, slot: int, adapter: Adapter) -> None:
        assert self._model
        store = self._model.store
        with self._phases.reporting("load an adapter"):
            write_adapter(store.weights, self._model.config, store.ops, slot, adapter.changes)

    def encode_image(
        self, key: bytes, pixels: object, num_tokens: int, kept: Collection[bytes]
    ) -> None:
        """Add a span's rows to the encoder cache, which drops all others that are not `kept`."""
        self._images.keep(kept)
        with self._phases.reporting("encode an image"):
            self._images.encode(key, pixels, num_tokens)

    def reset_encoder_cache(self) -> None:
        self._images.keep(())

    def shrink_cache(self, moves: Sequence[tuple[int, int]], num_kept: int) -> None:
        """Copy blocks towards the start, and give back the memory of all but the first few."""
        with self._phases.reporting("shrink the cache"):
            self._cache.copy_blocks(moves)
            self._cache.discard_blocks(num_kept)

    def held(self) -> frozenset[MemoryTag] | None:
        """Return what the model has on the device, or None if there is no model."""
        return frozenset(self._model.held) if self._model else None

    def sleep(self, level: int) -> None:
        if self._model:
            self._model.sleep(level)

    def wake(self, tags: Collection[MemoryTag], progress: Progress) -> None:
        assert self._model
        with shield_cancellation(progress) as report:
            self._model.wake(tags, report)
        self._read_counters()

    def load(
        self, config: Config, checkpoint: Checkpoint, model_class: type[Model], progress: Progress
    ) -> Plan:
        """Serve another model or, if that fails, the present one as before."""
        config = config_of_rank(config, self._peers.placement)
        with self._peers.all_or_none():
            _check_capabilities(self._device.capabilities, config, self._hooks.plugins)
            self._set_environment(config)
        incoming = replace(
            self._first_config, config=config, checkpoint=checkpoint, model_class=model_class
        )
        return self._swap_in(incoming, progress)

    def unload(self) -> None:
        outgoing, self._model, self.counters = self._model, None, {}
        if outgoing:
            try:
                outgoing.evict(may_return=False)
            except BaseException:
                clean_up(outgoing.close)
                raise
            self._stash_away(outgoing)

    def memory(self) -> MemoryReading:
        with self._phases.reporting("read its memory"):
            self._device.synchronize()
            return self._device.memory()

    def save(
        self,
        folder: Path,
        pattern: str,
        max_size: int,
        texts: Sequence[Sequence[int]],
        progress: Progress,
    ) -> Shard:
        """Write this rank's parts of a saved checkpoint, calibrated on any `texts`."""
        assert self._model
        assert self._model.runner
        config, store, phases = self._model.config, self._model.store, self._model.phases
        with shield_cancellation(progress) as report, phases.reporting("export the weights"):
            better: Mapping[str, PortableWeight] = {}
            if texts:
                # Making the groups anew would harm the graphs of a device that just refuses.
                computes = bool(self._hooks.implementers("bedplate_calibrate"))
                with self._peers.all_or_none(computes=computes):
                    better = store.calibrate(self._model.runner.model, texts, report)
            weights = ((saved_name(n, config), better.get(n, x)) for n, x in store.export(report))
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
        """Return this worker's rank, and its trace."""
        profiler, self._profiler = self._profiler, None
        assert profiler
        with self._phases.reporting("stop its profiler"):
            try:
                self._device.synchronize()
            finally:
                trace = profiler.stop()
        return self._peers.placement.rank, trace

    def close(self) -> None:
        if self._profiler:
            clean_up(self.stop_profile)
        self._cleanup.close()

    @property
    def _cache(self) -> Cache:
        assert self._model
        assert self._model.cache
        return self._model.cache

    @property
    def _images(self) -> ImageStore:
        assert self._model
        assert self._model.images
        return self._model.images

    def _swap_in(self, worker_config: WorkerConfig, progress: Progress) -> Plan:
        """Replace the present model, if any, and roll back if the new one fails to start."""
        from bedplate.worker.loaded_model import LoadedModel  # It imports torch.

        previous, held = self._model, self.held()
        known = [*self._stash, *([previous] if previous else [])]
        # The config holds the model's shape, every setting and every option, so none is overlooked.
        incoming = next((each for each in known if each.worker_config == worker_config), None)
        self._stash = [each for each in self._stash if each is not incoming]
        try:
            with shield_cancellation(progress) as report:
                if previous:
                    previous.evict(may_return=True)
                with self._peers.all_or_none():
                    incoming = incoming or LoadedModel(worker_config, self._device, self._peers)
                plan = incoming.start(
                    worker_config.checkpoint, report, is_swap=previous is not None
                )
        except BaseException as error:
            if incoming and incoming is not previous:
                clean_up(incoming.close)
            if previous and held:
                self._roll_back(previous, held, error)
            raise
        self._model = incoming
        if previous and previous is not incoming:
            self._stash_away(previous)
        self._read_counters()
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
        self._read_counters()

    def _stash_away(self, outgoing: LoadedModel) -> None:
        """Keep an evicted model's runner, in case the model returns."""
        outgoing.settle()
        if outgoing.runner:
            self._stash.append(outgoing)
        while len(self._stash) > STASH_SIZE:
            clean_up(self._stash.pop(0).close)

    def _close_models(self) -> None:
        with ExitStack() as undo:
            for model in filter(None, [*self._stash, self._model]):
                undo.callback(model.close)
            self._stash, self._model = [], None

    def _read_counters(self) -> None:
        """Update `counters` after a wake or a load. A fault here must not make that seem failed."""
        if self._model and (runner := self._model.runner):
            clean_up(lambda: setattr(self, "counters", dict(runner.counters())))

    def _set_environment(self, config: Config) -> None:
        wanted = self._hooks.environment(config, self._peers.placement)
        changes = {name: value for name, value in wanted.items() if os.environ.get(name) != value}
        if changes and "torch" in sys.modules:
            logger.warning(
                "torch is already imported, so setting {} may have no effect. "
                "Set it before the program starts.",
                ", ".join(changes),
            )
        os.environ.update(changes)


class TorchProfiler(Profiler):
    """The profiler of a device that brings none of its own."""

    def __init__(self, activities: Sequence[str]) -> None:
        from torch.profiler import ProfilerActivity, profile

        self._profile = profile(activities=[getattr(ProfilerActivity, name) for name in activities])

    def start(self) -> None:
        self._profile.start()

    def stop(self) -> Mapping[str, Any]:
        self._profile.stop()
        with TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            self._profile.export_chrome_trace(str(path))
            trace: Mapping[str, Any] = json.loads(path.read_bytes())
        return trace


def _load_torch() -> None:
    import torch

    # The first cos, exp or the like picks the kernels for all of them. Threads that race to do so
    # can get one with only four right digits, in torch's MKL 2024.2. This call uses one thread.
    torch.ones(1, dtype=torch.float32, device="cpu").cos()


def _answers(sampled: object, step: Step, vocab_size: int) -> bool:
    """Whether each row has a valid token or None, and None where the host needs its logits."""
    return (
        isinstance(sampled, Sampled)
        and len(sampled.tokens) == len(step.sampling)
        and all(
            token is None or (row and type(token) is int and 0 <= token < vocab_size)
            for token, row in zip(sampled.tokens, step.sampling, strict=True)
        )
    )


def _runner_error(runner: Runner, returned: str) -> DeviceError:
    return DeviceError(
        f"The runner {type(runner).__qualname__} returned {returned}. Update or disable the "
        "plugin that supplies it."
    )


def _step_of_stage(step: Step, runner: Runner, config: Config, groups: Groups) -> Step:
    """Take the previous stage's hidden states as the step's input, and keep all for the next."""
    every_row = list(range(len(step.token_ids)))
    if config.placement.pipeline_rank:
        states = groups.receive_states(len(every_row), config.model.hidden_size)
        runner.model.ops.fill(runner.model.weights[INFLOW], states)
        step = replace(step, token_ids=every_row)
    if not config.num_state_slots:  # Other stages may have some.
        step = replace(step, state_slots=[0] * len(step.query_lens))
    return replace(step, rows=every_row, sampling=()) if config.model.feeds_stage else step


def _check_capabilities(offered: Capabilities, config: Config, plugins: Sequence[Plugin]) -> None:
    """Raise unless the device suits the settings, the model and every required plugin."""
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
