"""The server's life: it serves until a signal or the engine's death, and then drains."""

from __future__ import annotations

import asyncio
import logging
import socket
import sys
import time
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from bedplate_server.api.backend import Backend
from bedplate_server.web.listener import BACKLOG, url_of
from bedplate_server.web.replies import log

# Clients keep an idle connection for up to a minute, and must be the ones to drop it.
_KEEP_ALIVE_S = 75
# Long enough for a health check to see the failure, and for open requests to get their errors.
_LINGER_AFTER_DEATH_S = 2.0
_PATIENCE_WITH_CLIENTS_S = 10.0


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, backend: Backend) -> None:
        config = uvicorn.Config(
            app,
            # httptools drops the body of a request that offers HTTP/2, as Java's client does.
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        super().__init__(config)
        self._backend = backend
        self._last_alive = time.monotonic()
        self.ending_signal: int | None = None
        uvicorn_log = logging.getLogger("uvicorn")
        uvicorn_log.addHandler(_Forwarder())
        uvicorn_log.propagate = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        assert sockets
        model = self._backend.find_model(None).names[0]
        device = self._backend.engine.plan.device
        if self._backend.metrics.is_simulated:
            device += " (simulated)"
        print(f"Serving {model} on {device} at {url_of(sockets[0])}", file=sys.stderr, flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's own, this does not raise the signal again once the server has ended."""
        self.force_exit = self.should_exit
        self.should_exit = True
        self.ending_signal = sig

    async def on_tick(self, counter: int) -> bool:
        if not self._backend.engine.closed:
            self._last_alive = time.monotonic()
        is_dead = time.monotonic() - self._last_alive > _LINGER_AFTER_DEATH_S
        return await super().on_tick(counter) or is_dead

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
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

    async def _drop_stragglers(self) -> None:
        """A client that neither reads nor sends must not keep the process alive."""
        last_busy = time.monotonic()
        while not self.force_exit and time.monotonic() - last_busy < _PATIENCE_WITH_CLIENTS_S:
            await asyncio.sleep(0.1)
            if self._backend.open_sequences:
                last_busy = time.monotonic()
        self._drop_connections()

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # It warns of malformed requests, with which any client could flood the log.
        log.debug(self.format(record))
