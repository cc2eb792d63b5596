"""Accepts connections, and keeps their number within the limit on open files.

asyncio's accept loop would use up every descriptor, and then log thousands of tracebacks a second.
"""

from __future__ import annotations

import asyncio
import math
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from ssl import SSLContext
from typing import Any

from bedplate_server.web.connections import Awaiting, Connection
from bedplate_server.web.replies import log

_MAX_STARTING = 128
# A client that connected or sent something this recently is never dropped to make room.
_GRACE_S = 0.5
_RETRY_S = 0.05
_WARNING_INTERVAL_S = 600.0


class Acceptor:
    """The accept loop.

    At the connection limit, it drops idle or stalled clients to admit new ones.
    """

    def __init__(
        self,
        listener: socket.socket,
        max_connections: int,
        new_connection: Callable[[Callable[[], None]], Connection],
        tls: SSLContext | None,
        handshake_s: float,
    ) -> None:
        """`new_connection` makes a connection, given a callback for when that one closes."""
        self._listener = listener
        self._tls: dict[str, Any] = (
            {"ssl": tls, "ssl_handshake_timeout": handshake_s} if tls else {}
        )
        self._max_connections = max_connections
        self._new_connection = new_connection
        self._connections: dict[socket.socket, Connection] = {}
        self._starting: dict[asyncio.Task[None], float] = {}
        """The connections that are being set up, oldest first, and since when."""
        self._last_warning = -math.inf

    async def run(self) -> None:
        """Accept connections until cancelled."""
        self._listener.setblocking(False)
        while True:
            await self._wait_for_client()
            if len(self._connections) >= self._max_connections:
                await self._make_room(f"All {self._max_connections} connections are in use")
                continue
            try:
                self._accept_waiting()
            except OSError as error:
                await self._make_room(f"A connection cannot be accepted ({error.strerror})")
            if self._tls:  # A handshake lasts as long as its client likes.
                await asyncio.sleep(0)
            elif self._starting:
                await asyncio.wait(self._starting)

    async def _wait_for_client(self) -> None:
        loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._listener, is_readable.set)
        try:
            await is_readable.wait()
        finally:
            loop.remove_reader(self._listener)

    def _accept_waiting(self) -> None:
        with suppress(BlockingIOError, ConnectionAbortedError):
            for _ in range(min(_MAX_STARTING, self._max_connections - len(self._connections))):
                client, _address = self._listener.accept()
                self._connections[client] = self._new_connection(partial(self._forget, client))
                task = asyncio.create_task(self._start(client))
                self._starting[task] = time.monotonic()
                task.add_done_callback(self._starting.pop)

    async def _start(self, client: socket.socket) -> None:
        connection = self._connections[client]
        loop = asyncio.get_running_loop()
        try:
            await loop.connect_accepted_socket(lambda: connection, client, **self._tls)
        except (OSError, asyncio.CancelledError):  # It has gone, or not finished its handshake.
            self._forget(client)
            client.close()

    def _forget(self, client: socket.socket) -> None:
        self._connections.pop(client, None)

    async def _make_room(self, problem: str) -> None:
        """Drop the connection that has kept the server waiting longest, or else wait a little."""
        now = time.monotonic()
        if now - self._last_warning > _WARNING_INTERVAL_S:
            self._last_warning = now
            log.warning(
                f"{problem}, so idle and stalled ones are closed early. If the clients are yours, "
                "raise the hard limit on open files (ulimit -Hn)."
            )
        oldest, since = next(iter(self._starting.items()), (None, now))
        if oldest and now - since > _GRACE_S:
            oldest.cancel()
            await asyncio.wait([oldest])
            return
        slowest = min(
            (
                each
                for each in self._connections.values()
                if each.can_drop and each.awaiting is not Awaiting.NOTHING
            ),
            # Dropping a client that is reading loses its reply, so that is the last resort.
            key=lambda each: (each.awaiting is Awaiting.READING, each.waiting_since),
            default=None,
        )
        if slowest and now - slowest.waiting_since > _GRACE_S:
            slowest.drop()
        else:
            await asyncio.sleep(_RETRY_S)
