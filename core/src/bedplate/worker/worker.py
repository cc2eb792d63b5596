"""One device's life: start, run, close."""

from __future__ import annotations

import importlib
import os
import secrets
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from loguru import logger

from bedplate.plugin import (
    BedplateError,
    Cache,
    CacheCost,
    Device,
    DeviceError,
    MemoryBudget,
    Model,
    Placement,
    PluginError,
    Progress,
    Runner,
    RunStep,
    SequenceShape,
    Step,
    StepKind,
    Weight,
    format_bytes,
)
from bedplate.worker.capabilities import check_capabilities
from bedplate.worker.eager import EagerRunner
from bedplate.worker.launch import Launch
from bedplate.worker.plan import Phase, Plan
from bedplate.worker.plugins import summarise
from bedplate.worker.selection import status_of
from bedplate.worker.sizing import largest_step, size_cache

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Worker:
    """Call every method from the same thread: vendors keep the current device per thread."""

    _runner: Runner

    def __init__(self, launch: Launch) -> None:
        self.counters: Mapping[str, int] = {}
        """The runners', as of the latest step."""
        self._launch = launch
        self._config = launch.config
        self._hooks = launch.hooks
        self._device_name = launch.hooks.plugins[0].name
        self._placement = Placement()
        self._device: Device | None = None
        self._phases: list[Phase] = []
        self._cleanup = ExitStack()

    def start(self, progress: Progress) -> Plan:
        """Run the start-up hooks in order. A start that fails gives back all that it took."""
        try:
            return self._start(_cancelling(progress))
        except _Cancelled as cancelled:
            self.give_back()
            raise cancelled.reason from None
        except BaseException:
            self.give_back()
            raise

    def run(self, step: Step) -> NDArray[np.float32]:
        """Return the logits of `step.rows`, which stay valid until the next call."""
        logits = self._runner.run(step)
        expected = (len(step.rows), self._config.model.vocab_size)
        if (shape := getattr(logits, "shape", None)) != expected:
            raise DeviceError(
                f"The runner {type(self._runner).__qualname__} returned logits of shape {shape}, "
                f"not {expected}. Update or disable the plugin that supplies it."
            )
        self.counters = dict(self._runner.counters())
        return logits.cpu().float().numpy()

    def check_alive(self) -> None:
        """It is, since it shares the caller's process."""

    def close(self) -> None:
        self._cleanup.close()

    def give_back(self) -> None:
        """Close after a failure, which a second one must not hide."""
        try:
            self.close()
        except Exception as error:
            logger.warning("Cleaning up after a failure: {}.", summarise(error))

    def _start(self, progress: Progress) -> Plan:
        config, hooks = self._config, self._hooks
        with self._phase("initialise the device"):
            self._set_environment()
            device = self._device = hooks.init_device(config, self._placement)
            self._cleanup.callback(device.close)
            check_capabilities(device.capabilities, config, hooks.plugins)
            # Plugins have had their say about its environment. Later, it would count as weights.
            importlib.import_module("torch")
        with self._phase("load the weights"):
            model = self._load_model(device, progress)
        weights_bytes = max(0, self._phases[-1].memory_bytes)
        with self._phase("wrap the graph"):
            runner = self._runner = hooks.wrap_graph(config, device, EagerRunner(model))
            self._cleanup.callback(runner.close)
        with self._phase("determine the memory"):
            cost = hooks.cache_cost(config, device)
            budget = self._determine_memory(device, weights_bytes)
            limits = hooks.limit_memory(config, device, budget, cost)
            size = size_cache(config, budget, limits, cost)
        with self._phase("allocate the cache"):
            cache = hooks.allocate_cache(config, device, size.num_blocks)
            self._cleanup.enter_context(self._bound(cache))
            self._check_cost(cache, cost)
        with self._phase("warm up"):
            run_step = self._step_runner(device, cache, "dummy")
            warm_ups = hooks.warm_up(config, device, runner, cache, run_step, progress)
            # Seeding last keeps a run's draws the same however much was warmed up.
            seed = secrets.randbits(63) if config.settings.seed is None else config.settings.seed
            device.seed(seed)
        with self._reporting("describe itself"):
            facts = {**device.describe(), **model.ops.describe(), **runner.describe()}
            self.counters = dict(runner.counters())

        return Plan(
            config=config,
            device=self._device_name,
            plugins=tuple(status_of(plugin, "active") for plugin in hooks.plugins),
            facts=facts,
            adjustments=config.adjustments + size.adjustments,
            budget=budget,
            limits=size.limits,
            cache_cost=cost,
            num_blocks=size.num_blocks,
            max_model_len=size.max_model_len,
            warm_ups=tuple(warm_ups),
            phases=tuple(self._phases),
            seed=seed,
        )

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        with self._reporting(name):
            started, used_before = time.perf_counter(), self._used_bytes()
            yield
            if self._device:
                self._device.synchronize()
            seconds, memory_bytes = time.perf_counter() - started, self._used_bytes() - used_before
        phase = Phase(name=name, seconds=seconds, memory_bytes=memory_bytes)
        self._phases.append(phase)
        logger.info("{0.name}: {0.seconds:.2f} s, {0.memory_bytes:+,} bytes", phase)

    @contextmanager
    def _reporting(self, task: str) -> Iterator[None]:
        """Give a name to failures in the objects that hooks returned."""
        try:
            yield
        except BedplateError:
            raise
        except Exception as error:
            message = f"Device {self._device_name!r} failed to {task}: {summarise(error)}."
            # A runner or a model may be another plugin's, and an exception does not say whose.
            hooks = ("bedplate_wrap_graph", "bedplate_models")
            suppliers = {name for hook in hooks for name in self._hooks.implementers(hook)}
            if others := sorted(suppliers - {self._device_name}):
                message += f" The fault may also lie with these plugins: {', '.join(others)}."
            raise DeviceError(message) from error

    def _used_bytes(self) -> int:
        return self._device.memory().used_bytes if self._device else 0

    def _set_environment(self) -> None:
        wanted = self._hooks.environment(self._config, self._placement)
        changes = {name: value for name, value in wanted.items() if os.environ.get(name) != value}
        if changes and "torch" in sys.modules:
            logger.warning(
                "torch is already imported, so setting {} may have no effect. "
                "Set it before the program starts.",
                ", ".join(changes),
            )
        os.environ.update(changes)

    def _load_model(self, device: Device, progress: Progress) -> Model:
        # These import torch.
        from bedplate.models.loading import load_weights
        from bedplate.reference.ops import ReferenceOps

        config, launch = self._config, self._launch
        fallback = ReferenceOps(device.torch_device, config.dtype)
        ops = self._hooks.ops(config, device, fallback, launch.model_class.weight_specs(config))
        weights = load_weights(launch.folder, launch.model_class, config, ops, progress)
        self._cleanup.callback(_drop, weights)
        return launch.model_class(config, weights, ops)

    def _determine_memory(self, device: Device, weights_bytes: int) -> MemoryBudget:
        cache = self._hooks.allocate_temporary_cache(self._config, device)
        with self._bound(cache):
            run_step = self._step_runner(device, cache, "profile")
            return self._hooks.determine_memory(
                self._config, device, self._runner, weights_bytes, run_step
            )

    @contextmanager
    def _bound(self, cache: Cache) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(cache.close)
            self._runner.bind(cache)
            undo.callback(self._runner.release, {"kv_cache"})
            yield

    def _check_cost(self, cache: Cache, cost: CacheCost) -> None:
        predicted = cost.total_bytes(cache.num_blocks)
        if cache.size_bytes != predicted:
            raise PluginError(
                self._device_name,
                f"allocated a cache of {cache.size_bytes:,} bytes "
                f"({format_bytes(cache.size_bytes)}), but bedplate_cache_cost predicted "
                f"{predicted:,}. The two must agree.",
            )

    def _step_runner(self, device: Device, cache: Cache, kind: StepKind) -> RunStep:
        def run_step(shapes: Sequence[SequenceShape] | None = None) -> None:
            with self._reporting(f"run a {kind} step"):
                if shapes:
                    self._runner.run(Step.made_up(shapes, cache, kind))
                else:
                    self._runner.run(largest_step(self._config, cache, kind))
                device.synchronize()

        return run_step


class _Cancelled(BaseException):
    """Carries the caller's exception past plugins and guards, which would take it for a fault."""

    def __init__(self, reason: BaseException) -> None:
        self.reason = reason


def _cancelling(progress: Progress) -> Progress:
    def report(task: str, done: int, total: int) -> None:
        try:
            progress(task, done, total)
        except BaseException as reason:
            raise _Cancelled(reason) from None

    return report


def _drop(weights: dict[str, Weight]) -> None:
    """Free the memory now, whoever still holds the model."""
    for weight in weights.values():
        weight.data = None
