"""Where an engine's worker runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol

from bedplate.plugin import Progress, Step
from bedplate.worker.launch import Launch
from bedplate.worker.plan import Plan
from bedplate.worker.worker import Worker

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Executor(Protocol):
    """A `Worker`, or something that speaks for one. Only `counters` is for other threads."""

    counters: Mapping[str, int]

    def start(self, progress: Progress) -> Plan: ...

    def run(self, step: Step) -> NDArray[np.float32]: ...

    def check_alive(self) -> None: ...

    def close(self) -> None: ...


def make_executor(launch: Launch, is_closing: Callable[[], bool]) -> Executor:
    """`is_closing` says that the engine has been closed, so that a wait need not go on for ever."""
    settings = launch.config.settings
    needs_process = settings.simulate or any(
        plugin.manifest.own_process for plugin in launch.hooks.plugins if not plugin.error
    )
    if settings.executor == "mp" or (settings.executor is None and needs_process):
        from bedplate.worker.spawn.driver import SpawnedWorker

        return SpawnedWorker(launch, is_closing)
    return Worker(launch)
