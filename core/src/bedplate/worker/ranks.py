"""How ranks are numbered, where they meet, and how they agree."""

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
    """Where a group of consecutive ranks meets to form its process groups."""

    size: int
    address: str
    port: int


def place_ranks(settings: Settings, machines: Sequence[str]) -> list[Placement]:
    """Return each rank's placement, given each rank's machine."""
    tensor_size = settings.tensor_parallel_size
    return [
        Placement(
            rank=rank,
            world_size=len(machines),
            local_rank=machines[:rank].count(machine),
            local_world_size=machines.count(machine),
            tensor_rank=rank % tensor_size,
            pipeline_rank=rank // tensor_size % settings.pipeline_parallel_size,
            data_rank=rank // settings.replica_size,
        )
        for rank, machine in enumerate(machines)
    ]


class Peers:
    """Coordinates a worker with the other ranks, which must all make the same calls.

    This base class is the single-rank case, and does nothing.
    """

    placement = Placement()
    groups: Groups | None = None
    """Set by `connect`, if this rank computes together with others."""

    def connect(self, config: Config, device: Device) -> None:
        """Join the process groups."""

    def agree(self, value: int = 0) -> int:
        """Within `all_or_none`, wait for every rank, and return the least of their values."""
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
