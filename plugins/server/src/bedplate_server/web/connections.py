"""One client's HTTP connection, with a timeout on every wait for that client."""

from __future__ import annotations

import asyncio
import fcntl
import socket
import struct
import sys
import termios
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from time import monotonic
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from bedplate_server.api.bodies import MAX_BODY_BYTES, to_json
from bedplate_server.api.endpoints import write_error
from bedplate_server.api.errors import ApiError

_MIN_BODY_BYTES_PER_S = 1024


@dataclass(frozen=True, kw_only=True)
class Timeouts:
    """How long the server waits for a client, in seconds."""

    request_s: float
    """The wait for a request's headers, and how far its body may lag the minimum rate."""
    send_s: float
    """The wait for a client to read any more of its reply."""
    keep_alive_s: float
    """The wait for the next request to begin."""


class Awaiting(Enum):
    """What the server is waiting for the client to send or do."""

    NOTHING = auto()
    NEXT_REQUEST = auto()
    HEADERS = auto()
    BODY = auto()
    READING = auto()


class Connection(H11Protocol):
    """uvicorn's HTTP/1.1 protocol, plus the timeouts that it lacks.

    Based on h11, because uvicorn's httptools protocol drops the body of a request that offers an
    upgrade to HTTP/2, as Java's clients do.
    """

    def __init__(self, timeouts: Timeouts, on_close: Callable[[], None], **arguments: Any) -> None:
        super().__init__(**arguments)
        self.awaiting = Awaiting.HEADERS
        self.waiting_since = monotonic()
        """When the wait began. The client's progress moves it forward."""
        self._timeouts = timeouts
        self._on_close = on_close
        self._timed_cycle: object = None
        self._body_bytes = 0
        self._unread_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Writing then pauses exactly while the kernel has no room for what was written.
        # asyncio's TLS pauses at the limit, and not above it.
        transport.set_write_buffer_limits(high=1 if self.scheme == "https" else 0, low=0)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        # After a reset uvicorn leaves this running, and it holds on to the last request.
        if self.timeout_keep_alive_task:
            self.timeout_keep_alive_task.cancel()
        self._on_close()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._note_state()
        if self.awaiting is Awaiting.BODY:
            self._body_bytes += len(data)
            # Data extends the deadline, but not after a refusal or beyond the size limit: uvicorn
            # would go on discarding such a body for ever. The factor of 2 leaves room for chunk
            # framing.
            if not self.cycle.response_complete and self._body_bytes <= 2 * MAX_BODY_BYTES:
                earned_s = len(data) / _MIN_BODY_BYTES_PER_S
                self.waiting_since = min(self.waiting_since + earned_s, monotonic())

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._note_state()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread_bytes = self._count_unread_bytes()
        self._note_state()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._note_state()

    @property
    def can_drop(self) -> bool:
        """A closing TLS transport cannot be used, and has asyncio's own deadline."""
        transport = self.transport
        return bool(transport) and not (self.scheme == "https" and transport.is_closing())

    def close_if_overdue(self, now: float) -> None:
        if not self.can_drop:
            return
        match self.awaiting:
            case Awaiting.NOTHING:
                return
            case Awaiting.NEXT_REQUEST:
                limit_s = self._timeouts.keep_alive_s
            case Awaiting.HEADERS | Awaiting.BODY:
                limit_s = self._timeouts.request_s
            case Awaiting.READING:
                limit_s = self._timeouts.send_s
                before, self._unread_bytes = self._unread_bytes, self._count_unread_bytes()
                if self._unread_bytes < before:
                    self.waiting_since = now
        if now - self.waiting_since > limit_s:
            self.drop()

    def drop(self) -> None:
        """Close at once. A client that has sent part of a request is told why."""
        has_begun = self.awaiting is Awaiting.BODY or self.conn.trailing_data[0]
        if self.awaiting is Awaiting.READING:
            # A TCP reset frees the kernel's send buffer, and cannot be mistaken for the reply's
            # end.
            with suppress(OSError):
                client = self.transport.get_extra_info("socket")
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif has_begun and self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            path = self.scope["path"] if self.awaiting is Awaiting.BODY else ""
            self.transport.write(_timeout_reply(path))
        self.transport.abort()

    def _note_state(self) -> None:
        """Work out what the server is waiting for, and restart the clock if that has changed."""
        if self.flow.write_paused:
            awaiting = Awaiting.READING
        elif self.conn.their_state is h11.SEND_BODY:
            awaiting = Awaiting.BODY
        elif self.conn.their_state is not h11.IDLE:
            awaiting = Awaiting.NOTHING
        elif self.conn.trailing_data[0]:
            awaiting = Awaiting.HEADERS
        else:
            awaiting = Awaiting.NEXT_REQUEST
        if awaiting is not self.awaiting or self.cycle is not self._timed_cycle:
            self.awaiting, self._timed_cycle = awaiting, self.cycle
            self.waiting_since, self._body_bytes = monotonic(), 0

    def _count_unread_bytes(self) -> int:
        """Return how much of the reply the client has yet to take.

        The kernel's send queue counts too, since it accepts more only after megabytes have drained.
        """
        in_kernel = bytearray(4)
        with suppress(OSError, ValueError):  # Works only on Linux, and on an open socket.
            fcntl.ioctl(self.transport.get_extra_info("socket"), termios.TIOCOUTQ, in_kernel)
        return self.transport.get_write_buffer_size() + int.from_bytes(in_kernel, sys.byteorder)


def _timeout_reply(path: str) -> bytes:
    error = ApiError(
        "The request did not arrive in time. Send it again, without pauses.",
        status=408,
        code="request_timeout",
    )
    body = to_json(write_error(path, error))
    return (
        "HTTP/1.1 408 Request Timeout\r\ncontent-type: application/json\r\n"
        f"content-length: {len(body)}\r\nconnection: close\r\n\r\n{body}"
    ).encode()
