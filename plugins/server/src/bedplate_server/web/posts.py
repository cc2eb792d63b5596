"""POST routes with a JSON body. They bypass FastAPI's parsing, to check size limits first."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import monotonic
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema

from bedplate_server.api.bodies import (
    MAX_BODY_BYTES,
    Body,
    BodyT,
    parse_object,
    read_body,
    too_large,
)
from bedplate_server.api.record import current_record

Offload = Callable[[Callable[[], Any]], Awaitable[Any]]
"""Runs work that grows with the body: on another thread, if the body is large."""

_REFERENCE = "#/components/schemas/{model}"
# A body of this size takes a few milliseconds at most, so a thread would only delay it.
_MAX_INLINE_BYTES = 16 << 10
_MAX_ORDINARY_BYTES = 1 << 20


class PostRoutes:
    """Adds POST routes to an app, and describes their bodies in its OpenAPI document."""

    def __init__(self, app: FastAPI) -> None:
        self._app = app
        self._bodies: list[type[Body]] = []
        # Large bodies are parsed one at a time: in parallel they would be no faster, and would
        # leave less of the GIL to everything else.
        self._parser = ThreadPoolExecutor(1, thread_name_prefix="bedplate-parser")

    def add(
        self,
        path: str,
        summary: str,
        kind: type[BodyT],
        prepare: Callable[[BodyT, Offload], Response],
    ) -> None:
        """Add a route whose body is a `kind`.

        The response that `prepare` returns does the work when it is sent.
        """

        async def route(request: Request) -> Response:
            data = await _receive(request)
            offload = partial(self._offload, len(data))
            body = await offload(lambda: read_body(kind, parse_object(data, "body")))
            record = current_record()
            record.arrival = monotonic()  # A slow upload is no time in the queue.
            if record.tenant and "cache_salt" in kind.model_fields:
                body = body.model_copy(update={"cache_salt": record.own_salt(body.cache_salt)})
            return prepare(body, offload)

        schema = {"$ref": _REFERENCE.format(model=kind.__name__)}
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        self._app.post(path, summary=summary, openapi_extra={"requestBody": body})(route)
        self._bodies.append(kind)

    async def _offload(self, size_bytes: int, work: Callable[[], Any]) -> Any:
        if size_bytes <= _MAX_INLINE_BYTES:
            return work()
        executor = self._parser if size_bytes > _MAX_ORDINARY_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(executor, work)

    def add_schemas_to_openapi(self) -> None:
        """Add the bodies' schemas to the OpenAPI document. Call it after the last route."""
        kinds = [(kind, "validation") for kind in self._bodies]
        _, found = models_json_schema(kinds, ref_template=_REFERENCE)  # type: ignore[arg-type]
        components = self._app.openapi().setdefault("components", {})
        components.setdefault("schemas", {}).update(found["$defs"])


async def _receive(request: Request) -> bytes:
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large("body")
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > MAX_BODY_BYTES:
            raise too_large("body")
    return bytes(data)
