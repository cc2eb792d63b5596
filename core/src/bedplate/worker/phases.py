"""Timing the stages of a start, and putting a name to their failures."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from loguru import logger

from bedplate.hooks.manager import Hooks
from bedplate.plugin import BedplateError, Device, DeviceError, Progress
from bedplate.plugin.errors import summarise
from bedplate.worker.plan import Phase


class Phases:
    def __init__(self, hooks: Hooks) -> None:
        self.device: Device | None = None
        self.done: list[Phase] = []
        self._hooks = hooks

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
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
        """Give a name to failures in the objects that hooks returned."""
        try:
            yield
        except BedplateError:
            raise
        except (Exception, SystemExit) as error:
            device_name = self._hooks.plugins[0].name
            message = f"Device {device_name!r} failed to {task}: {summarise(error)}."
            # A runner or a model may be another plugin's, and an exception does not say whose.
            hooks = ("bedplate_wrap_graph", "bedplate_models")
            suppliers = {name for hook in hooks for name in self._hooks.implementers(hook)}
            ours = {
                each.name for each in self._hooks.plugins if each.distribution == "bedplate-core"
            }
            if others := sorted(suppliers - ours - {device_name}):
                message += f" The fault may also lie with these plugins: {', '.join(others)}."
            raise DeviceError(message) from error

    def _used_bytes(self) -> int:
        return self.device.memory().used_bytes if self.device else 0


def ignore_progress(task: str, done: int, total: int) -> None:
    """A `Progress` for work that nobody watches."""


def clean_up(action: Callable[[], object]) -> None:
    """Do it after a failure, which a second one must not hide."""
    try:
        action()
    except Exception as error:
        logger.warning("Cleaning up after a failure: {}.", summarise(error))


class _Cancelled(BaseException):
    """Carries the caller's exception past plugins and guards, which would take it for a fault."""

    def __init__(self, reason: BaseException) -> None:
        self.reason = reason


@contextmanager
def cancellable(progress: Progress) -> Iterator[Progress]:
    """Give a `Progress` for plugins. What the caller's raises comes out of the block unchanged."""

    def report(task: str, done: int, total: int) -> None:
        try:
            progress(task, done, total)
        except BaseException as reason:
            raise _Cancelled(reason) from None

    try:
        yield report
    except _Cancelled as cancelled:
        raise cancelled.reason from None
