"""Where an engine's worker runs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from bedplate.models.sharded.parts import Shard
from bedplate.plugin import Config, MemoryReading, MemoryTag, Model, Progress, Step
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

    def held(self) -> frozenset[MemoryTag] | None: ...

    def sleep(self, level: int) -> None: ...

    def wake(self, tags: Collection[MemoryTag], progress: Progress) -> None: ...

    def load(
        self, config: Config, folder: Path, model_class: type[Model], progress: Progress
    ) -> Plan: ...

    def unload(self) -> None: ...

    def memory(self) -> MemoryReading: ...

    def save(self, folder: Path, pattern: str, max_size: int, progress: Progress) -> Shard: ...

    def start_profile(self) -> None: ...

    def stop_profile(self) -> Mapping[str, Any]: ...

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
