"""Lets other packages add routes and middleware, which run inside the server's guards."""

from __future__ import annotations

import inspect
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from typing import Any

from fastapi import FastAPI
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bedplate import AsyncEngine, BedplateError, PluginError
from bedplate_server.api.backend import Backend
from bedplate_server.api.bodies import MAX_BODY_BYTES, BodyT, too_large
from bedplate_server.api.endpoints import Route
from bedplate_server.api.handler import Handler, Json
from bedplate_server.web.posts import PostRoutes
from bedplate_server.web.replies import error_reply

GROUP = "bedplate.server"
# A parameter in the first segment could match /health, which needs no key.
_PATH = re.compile(r"/[\w.-]+(/.*)?")


class Server:
    """What an extension's function is given, to add to the server."""

    def __init__(
        self,
        app: FastAPI,
        backend: Backend,
        posts: PostRoutes,
        add_route: Callable[[Route], None],
        reply: Callable[[Handler], Response],
    ) -> None:
        self.engine: AsyncEngine = backend.engine
        self._app, self._posts, self._add_route, self._reply = app, posts, add_route, reply
        self._taken = {getattr(route, "path", "") for route in app.routes}

    def get(self, path: str, handler: Callable[[Mapping[str, str]], Awaitable[Json]]) -> None:
        """Add a route. `handler` gets the query's parameters and the path's, such as `{id}`."""
        self._claim("GET", path)
        self._add_route(Route("GET", path, _summary(handler), lambda _, given: handler(given)))

    def post(
        self, path: str, body: type[BodyT], handler: Callable[[BodyT], Awaitable[Json]]
    ) -> None:
        """Add a route. A call takes a place in the queue, and is cancelled if its client leaves."""
        self._claim("POST", path)
        self._posts.add(
            path, _summary(handler), body, lambda given: self._reply(_Call(partial(handler, given)))
        )

    def add_middleware(self, middleware: Callable[..., ASGIApp], **options: Any) -> None:
        """Put `middleware(app, **options)` around every route. It may raise `ApiError`."""
        self._app.add_middleware(lambda app: _Guarded(middleware(app, **options)))

    def _claim(self, method: str, path: str) -> None:
        if not _PATH.fullmatch(path):
            raise ValueError(f"the path {path!r} does not start with a fixed name, as /acme does")
        if path in self._taken or f"{method} {path}" in self._taken:
            raise ValueError(f"the path {path!r} is taken")
        self._taken.add(f"{method} {path}")


def add_extensions(server: Server, app: FastAPI) -> None:
    """Call each installed extension. One that fails stops the start, since it may be a guard."""
    disabled = server.engine.plan.config.settings.disabled_plugins
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name):
        try:
            if entry.name not in disabled:
                _apply(entry.load(), server, app)
        except Exception as error:
            raise PluginError(
                entry.name,
                f"failed to extend the server: {type(error).__name__}: {error}. "
                "Update or uninstall it.",
            ) from error


def _apply(extend: Callable[[Server], object], server: Server, app: FastAPI) -> None:
    kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(is_kind(extend) for is_kind in kinds):
        raise TypeError("its function would never run, since it is async or a generator")
    extend(server)
    app.build_middleware_stack()  # Or a middleware's fault would first show in a request.


@dataclass
class _Call:
    """The `Handler` of an extension's route."""

    work: Callable[[], Awaitable[Json]]
    num_sequences: int = 1

    async def respond(self) -> Json:
        return dict(await self.work())


class _Guarded:
    """Holds a middleware to the limit on bodies, and turns its refusals into error replies."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size_bytes, has_replied = 0, False

        async def limited_receive() -> Message:
            nonlocal size_bytes
            message = await receive()
            size_bytes += len(message.get("body", b""))
            if size_bytes > MAX_BODY_BYTES:
                raise too_large("body")
            return message

        async def noted_send(message: Message) -> None:
            nonlocal has_replied
            has_replied = True
            await send(message)

        try:
            await self._app(scope, limited_receive, noted_send)
        except BedplateError as error:
            if has_replied:
                raise
            await error_reply(scope["path"], error)(scope, receive, send)


def _summary(handler: object) -> str:
    return (handler.__doc__ or "An extension's route").strip().partition("\n")[0]
