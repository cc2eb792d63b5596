"""Numbering the ranks, and saying where they meet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bedplate.plugin import Placement, Settings

LOOPBACK = "127.0.0.1"
FIXED_BY_THE_WORKERS = (
    *("device", "runner", "disabled_plugins", "simulate", "executor"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    "distributed_timeout_seconds",
)
"""Settings that hold for as long as the workers do."""
MOST_RANKS = 1024


class Rendezvous(NamedTuple):
    """Of a run of ranks that compute together."""

    size: int
    address: str
    port: int


def replica_size(settings: Settings) -> int:
    return settings.tensor_parallel_size * settings.pipeline_parallel_size


def world_size(settings: Settings) -> int:
    return replica_size(settings) * settings.data_parallel_size


def place_ranks(settings: Settings, machines: Sequence[str]) -> list[Placement]:
    """`machines` has an entry for each rank."""
    tensor_size = settings.tensor_parallel_size
    return [
        Placement(
            rank=rank,
            world_size=len(machines),
            local_rank=machines[:rank].count(machine),
            local_world_size=machines.count(machine),
            tensor_rank=rank % tensor_size,
            pipeline_rank=rank // tensor_size % settings.pipeline_parallel_size,
            data_rank=rank // replica_size(settings),
        )
        for rank, machine in enumerate(machines)
    ]
