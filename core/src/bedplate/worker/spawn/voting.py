"""Ranks agree through the driver, which still works when their collectives do not."""

from __future__ import annotations

import socket
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from bedplate.plugin import Config, Device, EngineError, Placement
from bedplate.worker.peers import Peers
from bedplate.worker.placing import Rendezvous
from bedplate.worker.spawn.channel import Channel, Dismissed
from bedplate.worker.spawn.messages import Objection, Vote


class _Outvoted(BaseException):
    """It passes guards, which would take it for a fault of this rank's."""


class VotingPeers(Peers):
    def __init__(
        self,
        channel: Channel,
        placement: Placement,
        rendezvous: Rendezvous | None,
        listener: socket.socket | None,
    ) -> None:
        self.placement = placement
        self._channel = channel
        self._rendezvous = rendezvous
        self._listener = listener

    def connect(self, config: Config, device: Device) -> None:
        from bedplate.worker.groups import Groups  # It imports torch.

        if self._rendezvous:
            self.groups = Groups(config, device, self._rendezvous, self._listener)
            with self.all_or_none():
                self.groups.join()

    def agree(self, value: int = 0) -> int:
        least: int | None = self._channel.ask(Vote(value))
        if least is None:
            raise _Outvoted
        return least

    @contextmanager
    def all_or_none(self, *, computes: bool = False) -> Iterator[None]:
        groups = self.groups if computes else None
        try:
            yield
            self.agree()
        except Dismissed:
            raise
        except BaseException as error:
            has_voted = isinstance(error, _Outvoted)
            if not has_voted:
                self._channel.ask(Objection(self._channel.describe(error)))
            if groups:
                _drop_locals(error)
                groups.leave()
            if not has_voted:
                self._channel.ask(Vote(None))
            if groups:
                groups.join()
            if has_voted:
                raise EngineError("Another rank failed.") from None
            raise


def _drop_locals(error: BaseException | None) -> None:
    """A frame of a failed collective holds its group, and so keeps the connections open."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
