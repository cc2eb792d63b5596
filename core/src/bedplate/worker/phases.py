"""Times the phases of a start, and says whose fault a failure on the device may be."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from loguru import logger

from bedplate.hooks.loader import PLUGIN_FAULTS
from bedplate.hooks.manager import Hooks
from bedplate.plugin import BedplateError, Device, DeviceError, Model, Progress
from bedplate.plugin.errors import summarise
from bedplate.worker.plan import Phase


class Phases:
    """Records each phase's time and memory, and turns a failure in it into a `DeviceError`."""

    def __init__(
        self, hooks: Hooks, device: Device | None = None, model_class: type[Model] | None = None
    ) -> None:
        self.device = device
        self.done: list[Phase] = []
        self._hooks = hooks
        self._model_class = model_class

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Record the block as a phase, including the work that it queued on the device."""
        with self.reporting(name):
            started, used_before = time.perf_counter(), self._used_bytes()
            yield
            if self.device:
                self.device.synchronize()
            seconds, memory_bytes = time.perf_counter() - started, self._used_bytes() - used_before
        phase = Phase(name=name, seconds=seconds, memory_bytes=memory_bytes)
        self.done.append(phase)
        logger.info("{0.name}: {0.seconds:.2f} s, {0.memory_bytes:+,} bytes", phase)

    @contextmanager
    def reporting(self, task: str) -> Iterator[None]:
        """Name the task and the suspects if a device, runner or model fails in the block."""
        try:
            yield
        except BedplateError:
            raise
        except PLUGIN_FAULTS as error:
            device_name = self._hooks.plugins[0].name
            message = f"Device {device_name!r} failed to {task}: {summarise(error)}."
            # A runner or a model may be another plugin's, and an exception does not say whose.
            suspects = {*self._hooks.implementers("bedplate_wrap_graph"), *self._model_supplier()}
            if others := sorted(suspects - {device_name}):
                message += f" The fault may also lie with these plugins: {', '.join(others)}."
            raise DeviceError(message) from error

    def _model_supplier(self) -> list[str]:
        """Return the name of the plugin that gave the model's class, unless the core defines it."""
        model_class, plugins = self._model_class, self._hooks.plugins
        if model_class and not model_class.__module__.startswith("bedplate."):
            # Add one plugin at a time, since a wrapper may have replaced another's class.
            for count, plugin in enumerate(plugins, start=1):
                if model_class in Hooks(plugins[:count]).models().values():
                    return [plugin.name]
        return []

    def _used_bytes(self) -> int:
        return self.device.memory().used_bytes if self.device else 0


def ignore_progress(task: str, done: int, total: int) -> None:
    """A `Progress` for work that nobody watches."""


class _Cancelled(BaseException):
    """Carries the caller's exception past plugins and guards, which would take it for a fault."""

    def __init__(self, reason: BaseException) -> None:
        self.reason = reason


@contextmanager
def shield_cancellation(progress: Progress) -> Iterator[Progress]:
    """Yield a `Progress` for plugins. If `progress` raises, the block raises that, unchanged."""

    def report(task: str, done: int, total: int) -> None:
        try:
            progress(task, done, total)
        except BaseException as reason:
            raise _Cancelled(reason) from None

    try:
        yield report
    except _Cancelled as cancelled:
        raise cancelled.reason from None
    finally:
        # A plugin may keep `report`. Nobody is listening then, and it must keep no caller alive.
        progress = ignore_progress
