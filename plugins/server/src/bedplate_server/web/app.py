"""Builds the ASGI app: its routes, error handlers and middleware."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

import bedplate
from bedplate_server.api.endpoints import ENDPOINTS, SERVER_ENDPOINTS, Endpoint, Route
from bedplate_server.api.errors import ApiError
from bedplate_server.api.record import current_record
from bedplate_server.config.options import ServerOptions
from bedplate_server.hosting.pool import ModelPool
from bedplate_server.web.admin import add_admin_routes
from bedplate_server.web.extensions import Server, add_extensions
from bedplate_server.web.guards import AccessMiddleware
from bedplate_server.web.keys import Key
from bedplate_server.web.posts import Offload, PostRoutes
from bedplate_server.web.queue import Queue
from bedplate_server.web.replies import error_reply, json_reply
from bedplate_server.web.request_log import DISCONNECTED
from bedplate_server.web.running import Runner
from bedplate_server.web.status import add_status_routes, make_probes


class App:
    """The server's routes. Until `open`, only the probes answer, and other requests wait.

    That is because an extension, which is called once its model has loaded, may be a guard.
    """

    def __init__(self, pool: ModelPool, queue: Queue, options: ServerOptions) -> None:
        # No /docs or /redoc: those pages would load scripts from another site.
        app = FastAPI(title="Bedplate", version=bedplate.__version__, docs_url=None, redoc_url=None)
        kinds = (bedplate.BedplateError, HTTPException, RequestValidationError, ClientDisconnect)
        for kind in (*kinds, Exception):
            app.add_exception_handler(kind, _refuse)
        self.routes, self._pool, self._options = app, pool, options
        self._runner, self._posts = Runner(pool, queue, options.stream_heartbeat), PostRoutes(app)
        self._is_open, self._is_decided = False, asyncio.Event()
        self._probes = make_probes(pool, lambda: self._is_open)
        app.router.routes += self._probes.routes
        add_status_routes(app, pool)
        for path, endpoint in (ENDPOINTS | SERVER_ENDPOINTS).items():
            self._posts.add(path, endpoint.summary, endpoint.body, partial(self._run, endpoint))
            for route in endpoint.routes:
                self._add_route(route)
        usual = _paths_of(app)
        if options.enable_admin:
            add_admin_routes(app, self._posts, pool)
        self._admin_paths = _paths_of(app) - usual

    def open(self) -> None:
        """Call the extensions, and let requests in."""
        server = Server(self.routes, self._pool, self._posts, self._add_route, self._runner)
        add_extensions(server, self.routes, self._pool.models[0])
        self._posts.add_schemas_to_openapi()
        self._is_open = True
        self._is_decided.set()

    def stop_waiting(self) -> None:
        """Refuse the requests that wait for `open`, which will not come."""
        self._is_decided.set()

    def guarded(self, keys: Mapping[bytes, Key]) -> ASGIApp:
        # A browser writes an origin in lower case, and without a path.
        origins = [origin.lower().rstrip("/") for origin in self._options.allow_origin]
        guarded = AccessMiddleware(self._serve, keys, origins, self._admin_paths)
        if not origins:
            return guarded
        return CORSMiddleware(
            guarded,
            allow_origins=origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id"],
        )

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in ("/livez", "/readyz"):
            await self._probes(scope, receive, send)
            return
        await self._is_decided.wait()
        if self._is_open:
            await self.routes(scope, receive, send)
        else:
            refusal = ApiError("The server did not start.", status=503, code="engine_unavailable")
            await error_reply(scope["path"], refusal)(scope, receive, send)

    def _run(self, endpoint: Endpoint, body: Any, offload: Offload) -> Response:
        return self._runner.reply(
            lambda: self._pool.find(body.model, endpoint.task),
            lambda backend: offload(partial(endpoint.handler, backend, body, {})),
            getattr(body, "priority", None),
        )

    def _add_route(self, route: Route) -> None:
        async def reply(request: Request) -> Response:
            parameters = {**request.query_params, **request.path_params}
            if salt := current_record().own_salt(parameters.get("cache_salt")):
                parameters["cache_salt"] = salt
            return json_reply(await route.reply(self._pool.services, parameters))

        in_path = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)", route.path)
        ]
        self.routes.add_api_route(
            route.path,
            reply,
            methods=[route.method],
            summary=route.summary,
            openapi_extra={"parameters": in_path},
        )


def _paths_of(app: FastAPI) -> set[str]:
    return {getattr(route, "path", "") for route in app.routes}


async def _refuse(request: Request, error: Exception) -> Response:
    """Turn any exception of a route into an error reply in that API's format."""
    match error:
        case HTTPException():
            error = ApiError(
                f"{error.detail}: {request.method} {request.scope['path'][:200]}. The routes are "
                "listed at /openapi.json. An OpenAI client's base URL ends in /v1, and an "
                "Anthropic client's does not.",
                status=error.status_code,
                headers=error.headers,
            )
        case RequestValidationError():
            first_error = error.errors()[0]
            param = str(first_error["loc"][1])
            error = ApiError(f"Invalid {param}: {first_error['msg']}.", param)
        case ClientDisconnect():
            error = ApiError(
                "The connection closed before the body's end.",
                status=DISCONNECTED,
                code="disconnected",
            )
    return error_reply(request.scope["path"], error)
