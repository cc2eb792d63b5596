"""The server's lifecycle: it serves until a signal or the engine's death, and then drains."""

from __future__ import annotations

import asyncio
import logging
import math
import socket
import sys
import time
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from bedplate_server.api.backend import Backend
from bedplate_server.web.acceptor import Acceptor
from bedplate_server.web.connections import Awaiting, Connection, Timeouts
from bedplate_server.web.listener import url_of
from bedplate_server.web.replies import log

# Long enough for a health check to see the failure, and for open requests to get their errors.
_LINGER_AFTER_DEATH_S = 2.0
_SHUTDOWN_IDLE_S = 10.0
_DEADLINE_CHECK_S = 0.25


class Server(uvicorn.Server):
    """uvicorn's server, with our accept loop, client timeouts and graceful shutdown."""

    def __init__(
        self, app: ASGIApp, backend: Backend, timeouts: Timeouts, max_connections: int
    ) -> None:
        config = uvicorn.Config(
            app,
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=math.ceil(timeouts.keep_alive_s),
        )
        super().__init__(config)
        self._backend = backend
        self._timeouts = timeouts
        self._max_connections = max_connections
        self._last_alive = time.monotonic()
        self.ending_signal: int | None = None
        uvicorn_log = logging.getLogger("uvicorn")
        uvicorn_log.addHandler(_UvicornLogHandler())
        uvicorn_log.propagate = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        assert sockets
        acceptor = Acceptor(sockets[0], self._max_connections, self._new_connection)
        self._accepting = asyncio.create_task(acceptor.run())
        self._enforcing = asyncio.create_task(self._enforce_deadlines())
        model = self._backend.find_model(None).names[0]
        device = self._backend.engine.plan.device
        if self._backend.metrics.is_simulated:
            device += " (simulated)"
        print(f"Serving {model} on {device} at {url_of(sockets[0])}", file=sys.stderr, flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Drain on the first signal, and drop everything on the second.

        Unlike uvicorn's version, this does not raise the signal again after the server has ended.
        """
        self.force_exit = self.should_exit
        self.should_exit = True
        self.ending_signal = sig

    async def on_tick(self, counter: int) -> bool:
        if not self._backend.engine.closed:
            self._last_alive = time.monotonic()
        if self._accepting.done():
            # The accept loop ends only by failing. Raise that, rather than live on unreachable.
            self._accepting.result()
        is_dead = time.monotonic() - self._last_alive > _LINGER_AFTER_DEATH_S
        return await super().on_tick(counter) or is_dead

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        if self._backend.open_sequences:
            log.warning("Finishing the open requests. A second signal drops them.")
        watching = asyncio.create_task(self._drop_stragglers())
        try:
            await super().shutdown(sockets)
            self._drop_connections()
            if self.server_state.tasks:
                await asyncio.wait(self.server_state.tasks, timeout=1)
        finally:
            watching.cancel()
            self._enforcing.cancel()

    def _new_connection(self, on_close: Callable[[], None]) -> Connection:
        return Connection(
            self._timeouts,
            on_close,
            config=self.config,
            server_state=self.server_state,
            app_state={},
        )

    def _connections(self) -> list[Connection]:
        return [each for each in self.server_state.connections if isinstance(each, Connection)]

    async def _enforce_deadlines(self) -> None:
        while True:
            await asyncio.sleep(_DEADLINE_CHECK_S)
            now = time.monotonic()
            for connection in self._connections():
                connection.close_if_overdue(now)

    async def _drop_stragglers(self) -> None:
        """During shutdown, drop the connections once no request has been worked on for a while.

        A client that neither reads nor sends must not keep the process alive.
        """
        last_busy = time.monotonic()
        while not self.force_exit and time.monotonic() - last_busy < _SHUTDOWN_IDLE_S:
            await asyncio.sleep(0.1)
            stats = self._backend.engine.stats()
            is_serving = any(each.awaiting is Awaiting.NOTHING for each in self._connections())
            if is_serving or stats.running or stats.waiting:
                last_busy = time.monotonic()
        self._drop_connections()

    def _drop_connections(self) -> None:
        for connection in self._connections():
            connection.transport.abort()


class _UvicornLogHandler(logging.Handler):
    """Forwards uvicorn's log to ours, at debug level."""

    def emit(self, record: logging.LogRecord) -> None:
        # uvicorn warns of malformed requests, with which any client could flood the log.
        log.debug(self.format(record))
