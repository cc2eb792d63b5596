"""Lets other packages add routes and middleware, which run inside the server's guards."""

from __future__ import annotations

import inspect
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from typing import Any

from fastapi import FastAPI
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bedplate import AsyncEngine, BedplateError, PluginError
from bedplate.plugin import Settings
from bedplate_server.api.bodies import MAX_BODY_BYTES, BodyT, too_large
from bedplate_server.api.endpoints import Route
from bedplate_server.api.errors import ApiError
from bedplate_server.api.handler import Handler, Json
from bedplate_server.config.merge import combine
from bedplate_server.hosting.model import HostedModel
from bedplate_server.hosting.pool import ModelPool
from bedplate_server.web.posts import PostRoutes
from bedplate_server.web.replies import error_reply
from bedplate_server.web.running import Runner

GROUP = "bedplate.server"
# A parameter in the first segment could match /health, which needs no key.
_PATH = re.compile(r"/[\w.-]+(/.*)?")


class Server:
    """What an extension's function is given, to add to the server."""

    def __init__(
        self,
        app: FastAPI,
        pool: ModelPool,
        posts: PostRoutes,
        add_route: Callable[[Route], None],
        runner: Runner,
    ) -> None:
        self._app, self._posts, self._add_route, self._runner = app, posts, add_route, runner
        self._pool, self._model = pool, pool.models[0]
        self._taken = {getattr(route, "path", "") for route in app.routes}

    @property
    def engine(self) -> AsyncEngine:
        """The first model's engine, which is awake during a handler. A restart replaces it."""
        if (engine := self._model.engine) is None:
            message = f"The model {self._model.name!r} is not loaded. {self._model.error}"
            raise ApiError(message, status=503, code="engine_unavailable")
        return engine

    def get(self, path: str, handler: Callable[[Mapping[str, str]], Awaitable[Json]]) -> None:
        """Add a route. `handler` gets the query's parameters and the path's, such as `{id}`."""

        async def reply(_: object, parameters: Mapping[str, str]) -> Json:
            async with self._pool.use(self._model):
                return await handler(parameters)

        self._claim("GET", path)
        self._add_route(Route("GET", path, _summary(handler), reply))

    def post(
        self, path: str, body: type[BodyT], handler: Callable[[BodyT], Awaitable[Json]]
    ) -> None:
        """Add a route. A call takes a place in the queue, and is cancelled if its client leaves."""

        def prepare(given: BodyT, _: object) -> Response:
            async def make_handler(_: object) -> Handler:
                return _Call(partial(handler, given))

            return self._runner.reply(lambda: self._model, make_handler)

        self._claim("POST", path)
        self._posts.add(path, _summary(handler), body, prepare)

    def add_middleware(self, middleware: Callable[..., ASGIApp], **options: Any) -> None:
        """Put `middleware(app, **options)` around every route. It may raise `ApiError`."""
        self._app.add_middleware(lambda app: _Guarded(middleware(app, **options)))

    def _claim(self, method: str, path: str) -> None:
        if not _PATH.fullmatch(path):
            raise ValueError(f"the path {path!r} does not start with a fixed name, as /acme does")
        if path in self._taken or f"{method} {path}" in self._taken:
            raise ValueError(f"the path {path!r} is taken")
        self._taken.add(f"{method} {path}")


def has_extensions() -> bool:
    return bool(entry_points(group=GROUP))


def add_extensions(server: Server, app: FastAPI, first: HostedModel) -> None:
    """Call each installed extension. One that fails stops the start, since it may be a guard."""
    if not has_extensions():
        return
    disabled = _disabled_plugins(first)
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


def _disabled_plugins(model: HostedModel) -> Sequence[str]:
    if model.engine:
        return model.engine.plan.config.settings.disabled_plugins
    given = combine(model.entry.own, model.entry.shared).settings.get("disabled_plugins", ())
    return Settings.model_validate({"disabled_plugins": given}).disabled_plugins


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
