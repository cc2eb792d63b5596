"""An engine's workers as if they were one: each call goes to all, and their answers are joined."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bedplate.models.sharded.parts import Shard
from bedplate.plugin import BedplateError, Config, MemoryReading, MemoryTag, Progress, Step
from bedplate.plugin.experimental import Prefix
from bedplate.worker.launch import Launch
from bedplate.worker.placing import world_size
from bedplate.worker.plan import Plan
from bedplate.worker.profiling import merge_traces
from bedplate.worker.team import InProcess, Team


class Workers:
    def __init__(self, launch: Launch, is_closing: Callable[[], bool]) -> None:
        """`is_closing` says that the engine has been closed, so that a wait need not go on."""
        self._config = launch.config
        self._team = _make_team(launch, is_closing)

    @property
    def counters(self) -> Mapping[str, int]:
        return self._team.counters

    @property
    def lost(self) -> Mapping[int, BedplateError]:
        return self._team.lost

    def start(self, progress: Progress) -> Plan:
        return _merge_plans(self._config, self._team.start(progress))

    def submit(self, replica: int, step: Step) -> None:
        self._team.submit(replica, step)

    def collect(self, wait_s: float) -> list[tuple[int, NDArray[np.float32]]]:
        """Return finished steps' replicas and logits. It also notices workers that have died."""
        return [(replica, self._join(parts)) for replica, parts in self._team.collect(wait_s)]

    def load_blocks(self, replica: int, prefix: Prefix, num_present: int) -> int:
        counts: Sequence[int] = self._team.call("load_blocks", prefix, num_present, replica=replica)
        return min(counts, default=0)

    def save_blocks(self, replica: int, prefix: Prefix) -> None:
        self._team.call("save_blocks", prefix, replica=replica)

    def shrink_cache(self, replica: int, moves: Sequence[tuple[int, int]], num_kept: int) -> None:
        self._team.call("shrink_cache", moves, num_kept, replica=replica)

    def held(self) -> frozenset[MemoryTag] | None:
        held: frozenset[MemoryTag] | None = self._team.call("held")[0]
        return held

    def sleep(self, level: int) -> None:
        self._team.call("sleep", level)

    def wake(self, tags: Collection[MemoryTag], progress: Progress) -> None:
        self._team.call("wake", tags, progress=progress)

    def load(self, launch: Launch, progress: Progress) -> Plan:
        arguments = launch.config, launch.folder, launch.model_class
        plans = self._team.call("load", *arguments, progress=progress)
        self._config = launch.config
        return _merge_plans(launch.config, plans)

    def unload(self) -> None:
        self._team.call("unload")

    def memory(self) -> Sequence[MemoryReading]:
        return self._team.call("memory")

    def save(self, folder: Path, pattern: str, max_size: int, progress: Progress) -> Shard:
        replica = min(set(range(self._config.settings.data_parallel_size)) - self.lost.keys())
        shards = self._team.call(
            "save", folder, pattern, max_size, progress=progress, replica=replica
        )
        if replica in self.lost:
            raise self.lost[replica]
        return Shard(
            {name: scheme for shard in shards for name, scheme in shard.schemes.items()},
            {name: part for shard in shards for name, part in shard.parts.items()},
            [tensor for shard in shards for tensor in shard.tensors],
        )

    def start_profile(self) -> None:
        self._team.call("start_profile")

    def stop_profile(self) -> Mapping[str, Any]:
        traces: dict[int, Mapping[str, Any]] = dict(self._team.call("stop_profile"))
        return traces[0] if world_size(self._config.settings) == 1 else merge_traces(traces)

    def close(self) -> None:
        self._team.close()

    def _join(self, parts: Sequence[NDArray[np.float32] | None]) -> NDArray[np.float32]:
        first, *others = (part for part in parts if part is not None)
        if not others:
            return first
        return np.concatenate([first, *others], axis=1)[:, : self._config.model.output_size]


def _make_team(launch: Launch, is_closing: Callable[[], bool]) -> Team:
    settings = launch.config.settings
    needs_process = (
        settings.simulate
        or world_size(settings) > 1
        or any(plugin.manifest.own_process for plugin in launch.hooks.plugins if not plugin.error)
    )
    if settings.executor == "in-process" or (settings.executor is None and not needs_process):
        return InProcess(launch)
    from bedplate.worker.spawn.driver import SpawnedTeam

    return SpawnedTeam(launch, is_closing)


def _merge_plans(config: Config, plans: Sequence[Plan]) -> Plan:
    if world_size(config.settings) == 1:
        return plans[0]
    # The first replica's come last, and so stay.
    handshakes = {key: data for plan in plans[::-1] for key, data in plan.kv_handshakes.items()}
    return replace(plans[0], config=config, ranks=tuple(plans), kv_handshakes=handshakes)
