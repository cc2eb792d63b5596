"""The `bedplate serve` command."""

from __future__ import annotations

import asyncio
import math
import os
import signal
from typing import Annotated, Any

import typer

from bedplate import AsyncEngine, SettingsError
from bedplate.cli import EngineFlags
from bedplate_server.api.backend import Backend, check_adapter_names
from bedplate_server.arguments import ModelName, ServedNames
from bedplate_server.web.app import Access, make_app
from bedplate_server.web.connections import Timeouts
from bedplate_server.web.listener import (
    allow_many_connections,
    count_possible_connections,
    is_loopback,
    listen,
)
from bedplate_server.web.replies import log
from bedplate_server.web.server import Server

_KEY_VARIABLE = "BEDPLATE_API_KEY"

_HOST = typer.Option("--host", metavar="ADDRESS", help="The address to listen on.")
_PORT = typer.Option("--port", metavar="N", min=0, max=65535, help="0 takes a free port.")
_API_KEY = typer.Option(
    "--api-key",
    metavar="KEY",
    help=f"Require this key on every route but /health. Default: ${_KEY_VARIABLE}.",
)
_ORIGINS = typer.Option(
    "--allow-origin",
    metavar="ORIGIN",
    help="Admit web pages from here, such as http://localhost:3000. Repeat it for several.",
)
_MAX_QUEUE = typer.Option(
    "--max-queue", metavar="N", min=1, help="Most sequences that run, wait or are being sent."
)


def _seconds(flag: str, meaning: str) -> Any:
    """Return an option that takes a positive, finite number of seconds."""

    def check(value: float) -> float:
        if not 0 < value < math.inf:
            raise typer.BadParameter(f"{value} is not a number of seconds above 0.")
        return value

    return typer.Option(flag, metavar="SECONDS", callback=check, help=meaning)


_REQUEST = _seconds("--timeout-request", "Longest wait for headers, or for a stalled body.")
_SEND = _seconds("--timeout-send", "Longest wait for a client to read any more of its reply.")
_KEEP_ALIVE = _seconds(
    "--timeout-keep-alive", "How long an idle connection stays open. Keep it above a proxy's own."
)
_HEARTBEAT = _seconds("--stream-heartbeat", "A stream that is silent this long sends a comment.")
_ADMIN = typer.Option("--enable-admin", help="Add routes for sleep, swap, adapters and profiling.")


def serve(
    model: ModelName,
    flags: EngineFlags,
    host: Annotated[str, _HOST] = "127.0.0.1",
    port: Annotated[int, _PORT] = 8000,
    names: ServedNames = None,
    api_key: Annotated[str | None, _API_KEY] = None,
    origins: Annotated[list[str] | None, _ORIGINS] = None,
    max_queue: Annotated[int, _MAX_QUEUE] = 4096,
    request_s: Annotated[float, _REQUEST] = 30,
    send_s: Annotated[float, _SEND] = 120,
    keep_alive_s: Annotated[float, _KEEP_ALIVE] = 120,
    heartbeat_s: Annotated[float, _HEARTBEAT] = 5,
    has_admin: Annotated[bool, _ADMIN] = False,
) -> None:
    """Serve a model over HTTP, with OpenAI's API."""
    check_adapter_names(flags.adapters, names or [model])
    # An empty key is most often a variable that was never set, and must not open the server.
    api_key = os.environ.get(_KEY_VARIABLE) if api_key is None else api_key
    if api_key is not None and not (api_key := api_key.strip()):
        raise SettingsError(
            f"The API key is empty. Give one, or use neither --api-key nor {_KEY_VARIABLE}."
        )
    # A browser writes an origin in lower case, and without a path.
    origins = [origin.lower().rstrip("/") for origin in origins or ()]
    access = Access(api_key=api_key, origins=origins, has_admin=has_admin)
    timeouts = Timeouts(request_s=request_s, send_s=send_s, keep_alive_s=keep_alive_s)

    async def run(engine: AsyncEngine) -> int | None:
        async with engine:
            max_connections = count_possible_connections()
            # The rest stay free for /health, and for telling a client that the queue is full.
            max_requests = max_connections * 3 // 4
            backend = Backend(engine, names or [model], max_queue, max_requests)
            app = make_app(backend, access, names or (), heartbeat_s)
            server = Server(app, backend, timeouts, max_connections)
            await server.serve([listener])
            if engine.closed:
                await engine.memory()  # Any call to a dead engine raises what killed it.
        return server.ending_signal

    allow_many_connections()
    with listen(host, port) as listener:
        if not (api_key or is_loopback(listener)):
            log.warning(f"Anyone who can reach {host} can use this server. Consider --api-key.")
        ending_signal = asyncio.run(run(flags.start(model, AsyncEngine)))
    if ending_signal == signal.SIGINT:
        raise KeyboardInterrupt
