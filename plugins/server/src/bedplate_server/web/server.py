"""The server's lifecycle: it serves until a signal or the last model's failure, and then drains."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from ssl import SSLContext
from types import FrameType

import uvicorn

from bedplate import EngineError
from bedplate.cli import note
from bedplate_server.config.merge import ModelEntry
from bedplate_server.config.options import ServerOptions
from bedplate_server.hosting.pool import ModelPool
from bedplate_server.web.acceptor import Acceptor
from bedplate_server.web.app import App
from bedplate_server.web.connections import Awaiting, Connection, Timeouts
from bedplate_server.web.extensions import has_extensions
from bedplate_server.web.keys import Key
from bedplate_server.web.listener import count_possible_connections, url_of
from bedplate_server.web.queue import Queue
from bedplate_server.web.replies import log
from bedplate_server.web.request_log import LineWriter, RequestLog

# Long enough for a health check to see the failure, and for open requests to get their errors.
_LINGER_AFTER_DEATH_S = 2.0
_SHUTDOWN_IDLE_S = 10.0
_DEADLINE_CHECK_S = 0.25


class Server(uvicorn.Server):
    """uvicorn's server, with our accept loop, client timeouts and graceful shutdown."""

    def __init__(
        self,
        entries: Sequence[ModelEntry],
        options: ServerOptions,
        keys: Mapping[bytes, Key],
        tls: SSLContext | None,
    ) -> None:
        """Create it inside the event loop that will run it."""
        self._pool = pool = ModelPool(entries, options.memory, options.max_restarts)
        self._max_connections = count_possible_connections()
        # The rest stay free for /health, and for telling a client that the queue is full.
        self._queue = Queue(options, self._max_connections * 3 // 4)
        self._app, self._log = App(pool, self._queue, options), LineWriter()
        app = RequestLog(
            self._app.guarded(keys), pool.services.metrics, options.log_requests, self._log
        )
        self._timeouts = timeouts = Timeouts(
            request_s=options.timeout_request,
            send_s=options.timeout_send,
            keep_alive_s=options.timeout_keep_alive,
        )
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
        self._tls = tls
        self._last_alive = time.monotonic()
        self._ending_signal: int | None = None
        uvicorn_log = logging.getLogger("uvicorn")
        uvicorn_log.addHandler(_UvicornLogHandler())
        uvicorn_log.propagate = False

    async def run_on(self, listener: socket.socket) -> int | None:
        """Serve, and return the signal that ended it. Raise if the last model has failed."""
        try:
            await self.serve([listener])
        finally:
            is_closed = await self._pool.close()
            self._log.close()
        if not is_closed:  # Python's own exit would wait for the engine's thread.
            os._exit(128 + signal.SIGINT if self._ending_signal == signal.SIGINT else 0)
        if self._pool.has_failed and not self._ending_signal:
            first, *others = self._pool.models
            raise EngineError("Every model has failed, as said above." if others else first.error)
        return self._ending_signal

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        assert sockets
        url = url_of(sockets[0], "https" if self._tls else "http")
        acceptor = Acceptor(
            sockets[0],
            self._max_connections,
            self._new_connection,
            self._tls,
            self._timeouts.request_s,
        )
        self._accepting = asyncio.create_task(acceptor.run())
        self._enforcing = asyncio.create_task(self._enforce_deadlines())
        self._hosting = asyncio.create_task(self._host(url))
        self._supervising = asyncio.create_task(self._pool.supervise())
        note(f"Listening on {url}")

    async def _host(self, url: str) -> None:
        """Load the models while the port is open."""
        pool, first = self._pool, self._pool.models[0]
        # Extensions are given the first model's engine.
        needed = [first] if has_extensions() else []
        if not needed:
            self._app.open()
        await pool.start(also=needed)
        if pool.has_failed:
            self.should_exit = True
            return
        if needed:
            self._app.open()
        served = ", ".join(model.name for model in pool.models if model.state != "failed")
        if len(pool.models) == 1 and first.engine:
            served += f" on {first.engine.plan.device}{' (simulated)' * first.is_simulated}"
        note(f"Serving {served} at {url}")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Drain on the first signal, and drop everything on the second.

        Unlike uvicorn's version, this does not raise the signal again after the server has ended.
        """
        self.force_exit = self.should_exit
        self.should_exit = True
        self._ending_signal = sig

    async def on_tick(self, counter: int) -> bool:
        if not self._pool.has_failed:
            self._last_alive = time.monotonic()
        for task in (self._accepting, self._hosting, self._supervising):
            if task.done():  # Raise what ended it, rather than live on without it.
                task.result()
        is_dead = time.monotonic() - self._last_alive > _LINGER_AFTER_DEATH_S
        return await super().on_tick(counter) or is_dead

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._app.stop_waiting()
        if not self._pool.started.is_set():  # Nobody should have to wait out a compilation.
            self._hosting.cancel()
            self._pool.stop_loading()
        if self._queue.open_sequences:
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
            self._hosting.cancel()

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
            stats = filter(None, (model.stats() for model in self._pool.models))
            is_serving = any(each.awaiting is Awaiting.NOTHING for each in self._connections())
            if is_serving or any(each.running or each.waiting for each in stats):
                last_busy = time.monotonic()
        self._drop_connections()

    def _drop_connections(self) -> None:
        for connection in self._connections():
            if connection.can_drop:
                connection.transport.abort()


class _UvicornLogHandler(logging.Handler):
    """Forwards uvicorn's log to ours, at debug level."""

    def emit(self, record: logging.LogRecord) -> None:
        # uvicorn warns of malformed requests, with which any client could flood the log.
        log.debug(self.format(record))
