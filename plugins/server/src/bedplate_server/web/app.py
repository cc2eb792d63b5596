"""Builds the ASGI app: its routes, error handlers and middleware."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

import bedplate
from bedplate_server.api.backend import Backend, ServedModel
from bedplate_server.api.bodies import Body
from bedplate_server.api.endpoints import ENDPOINTS, Endpoint, Route
from bedplate_server.api.errors import ApiError
from bedplate_server.api.handler import Handler
from bedplate_server.api.tokens import (
    DetokenizeBody,
    DetokenizeHandler,
    TokenizeBody,
    TokenizeHandler,
)
from bedplate_server.web.admin import add_admin_routes
from bedplate_server.web.extensions import Server, add_extensions
from bedplate_server.web.guards import AccessMiddleware
from bedplate_server.web.posts import PostRoutes
from bedplate_server.web.replies import HandlerReply, error_reply, json_reply


@dataclass(frozen=True, kw_only=True)
class Access:
    """Who may use the server, and whether it has the admin routes."""

    api_key: str | None = field(repr=False)
    origins: Sequence[str]
    has_admin: bool


def make_app(
    backend: Backend, access: Access, fixed_names: Sequence[str], heartbeat_s: float
) -> ASGIApp:
    """Return the app. Any `fixed_names` remain the served names when the model is swapped."""
    # No /docs or /redoc: those pages would load scripts from another site.
    app = FastAPI(title="Bedplate", version=bedplate.__version__, docs_url=None, redoc_url=None)
    kinds = (bedplate.BedplateError, HTTPException, RequestValidationError, ClientDisconnect)
    for kind in (*kinds, Exception):
        app.add_exception_handler(kind, _refuse)
    _add_status_routes(app, backend)

    def reply(handler: Handler) -> Response:
        return HandlerReply(handler, backend, heartbeat_s)

    def run(endpoint: Endpoint, body: Body) -> Response:
        return reply(endpoint.handler(backend, body, {}))

    def tokenize(body: TokenizeBody) -> Response:
        return reply(TokenizeHandler(backend, body))

    def detokenize(body: DetokenizeBody) -> Response:
        return reply(DetokenizeHandler(backend, body))

    posts = PostRoutes(app)
    for path, endpoint in ENDPOINTS.items():
        posts.add(path, endpoint.summary, endpoint.body, partial(run, endpoint))
        for route in endpoint.routes:
            _add_route(app, backend, route)
    posts.add("/tokenize", "Text to token ids", TokenizeBody, tokenize)
    posts.add("/detokenize", "Token ids to text", DetokenizeBody, detokenize)
    if access.has_admin:
        add_admin_routes(app, posts, backend, fixed_names)
    add_extensions(Server(app, backend, posts, partial(_add_route, app, backend), reply), app)
    posts.add_schemas_to_openapi()

    guarded = AccessMiddleware(app, access.api_key, access.origins)
    if not access.origins:
        return guarded
    return CORSMiddleware(
        guarded,
        allow_origins=access.origins,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=["Retry-After"],
    )


def _add_route(app: FastAPI, backend: Backend, route: Route) -> None:
    async def reply(request: Request) -> Response:
        parameters = {**request.query_params, **request.path_params}
        return json_reply(await route.reply(backend, parameters))

    in_path = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)", route.path)
    ]
    app.add_api_route(
        route.path,
        reply,
        methods=[route.method],
        summary=route.summary,
        openapi_extra={"parameters": in_path},
    )


def _add_status_routes(app: FastAPI, backend: Backend) -> None:
    started = int(time.time())

    def describe(name: str, model: ServedModel) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "bedplate",
            "max_model_len": model.max_model_len,
            "tasks": sorted(model.tasks),
            "simulated": backend.metrics.is_simulated,
            "parent": None if name in model.names else model.names[0],
        }

    @app.get("/v1/models")
    async def list_models() -> Response:
        model = backend.model
        cards = (
            [describe(name, model) for name in (*model.names, *backend.adapters)] if model else []
        )
        return json_reply({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        model = backend.find_model(name)
        return json_reply(describe(name or model.names[0], model))

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, str]:
        if backend.engine.closed:
            raise ApiError("The engine has failed.", status=503, code="engine_unavailable")
        return {"status": "ok"}

    @app.get("/version")
    async def version() -> dict[str, str]:
        return {"version": app.version}

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(backend.metrics.render(), media_type=CONTENT_TYPE_LATEST)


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
            error = ApiError("The connection closed before the body's end.")
    return error_reply(request.scope["path"], error)
