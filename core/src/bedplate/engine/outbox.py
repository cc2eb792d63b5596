"""News for callers, held back until a step's bookkeeping is done."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from bedplate.engine.request import Request

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_Message = tuple[Request, Any]


class Outbox:
    def __init__(self) -> None:
        self._messages: defaultdict[AbstractEventLoop | None, list[_Message]] = defaultdict(list)

    def post(self, request: Request, news: Any) -> None:
        self._messages[request.event_loop].append((request, news))

    def flush(self) -> list[Request]:
        """Wake each event loop just once. Return the requests to which nobody is listening."""
        unheard = []
        while self._messages:
            event_loop, messages = self._messages.popitem()
            if event_loop is None:
                _send(messages)
                continue
            try:
                event_loop.call_soon_threadsafe(_send, messages)
            except RuntimeError:  # It is closed.
                unheard += [request for request, _ in messages]
        return unheard


def _send(messages: Iterable[_Message]) -> None:
    for message in messages:
        message[0].send(message)
