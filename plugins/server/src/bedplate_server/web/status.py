"""The routes that say how the server is: its probes, its models and its metrics."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST

from bedplate_server.api.errors import ApiError
from bedplate_server.hosting.model import HostedModel
from bedplate_server.hosting.pool import ModelPool
from bedplate_server.web.replies import json_reply

_OK = {"status": "ok"}


def make_probes(pool: ModelPool, is_open: Callable[[], bool]) -> FastAPI:
    """Return an app with the two probes that answer from the first moment."""
    app = FastAPI(openapi_url=None)

    @app.head("/livez", include_in_schema=False)
    @app.get("/livez", summary="Whether the process should be left running")
    async def livez() -> Response:
        return _verdict("Every model has failed." if pool.has_failed else None)

    @app.head("/readyz", include_in_schema=False)
    @app.get("/readyz", summary="Whether requests should be sent here")
    async def readyz() -> Response:
        if not (pool.started.is_set() and is_open()):
            return _verdict("The server is starting.")
        can_serve = any(_is_healthy(model) and not model.is_suspended for model in pool.models)
        return _verdict(None if can_serve else "No model can take requests.")

    return app


def add_status_routes(app: FastAPI, pool: ModelPool) -> None:
    started = int(time.time())

    def describe(name: str, model: HostedModel) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "bedplate",
            "max_model_len": model.max_model_len,
            "tasks": sorted(model.tasks),
            "simulated": model.is_simulated,
            "parent": None if name in model.names else model.name,
            "state": model.shown_state,
        }

    async def until_known() -> None:
        """Wait until the models have been described. A lone one is only once it has loaded."""
        await (pool.begun if pool.budget else pool.started).wait()

    @app.get("/v1/models")
    async def list_models() -> Response:
        await until_known()
        listed = [model for model in pool.models if not model.backend or model.backend.model]
        cards = [describe(name, x) for x in listed for name in (*x.names, *x.flags.adapters)]
        return json_reply({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        await until_known()
        model = pool.find(name)
        if model.backend:
            model.backend.find_model(name)
        return json_reply(describe(name or model.name, model))

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        await pool.started.wait()
        return _verdict(None if any(map(_is_healthy, pool.models)) else "The engine has failed.")

    @app.get("/version")
    async def version() -> dict[str, str]:
        return {"version": app.version}

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(pool.services.metrics.render(pool.models), media_type=CONTENT_TYPE_LATEST)


def _is_healthy(model: HostedModel) -> bool:
    return model.shown_state not in ("restarting", "failed")


def _verdict(problem: str | None) -> Response:
    if problem is None:
        return json_reply(_OK)
    return json_reply(ApiError(problem, status=503, code="engine_unavailable").as_json(), 503)
