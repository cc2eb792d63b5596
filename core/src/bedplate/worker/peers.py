"""The other ranks, as one worker sees them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from bedplate.plugin import Config, Device, Placement

if TYPE_CHECKING:
    from bedplate.worker.groups import Groups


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
