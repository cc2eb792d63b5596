"""Numbering the ranks, and saying where they meet."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from bedplate.plugin import Config, Device, Placement, Settings

if TYPE_CHECKING:
    from bedplate.worker.groups import Groups

LOOPBACK = "127.0.0.1"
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


class Peers:
    """Those of a worker that has none. Where there are others, all make the same calls."""

    placement = Placement()
    groups: Groups | None = None
    """Set once it has connected, if it computes together with others."""

    def connect(self, config: Config, device: Device) -> None:
        """Join their process groups."""

    def agree(self, value: int = 0) -> int:
        """Within `all_or_none`, wait for everyone, and return the least of the values."""
        return value

    @contextmanager
    def all_or_none(self, *, computes: bool = False) -> Iterator[None]:
        """Raise on every rank if the block raises on any.

        A block that `computes` may leave the others waiting in a collective. Its failure frees them
        by breaking the groups and making new ones, so no captured graph may outlast that.
        """
        yield

    def close(self) -> None:
        if self.groups:
            self.groups.leave()
