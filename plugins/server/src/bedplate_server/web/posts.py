"""POST routes with a JSON body. They bypass FastAPI's parsing, to check size limits first."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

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
        self, path: str, summary: str, kind: type[BodyT], prepare: Callable[[BodyT], Response]
    ) -> None:
        """Add a route whose body is a `kind`.

        `prepare` may run on another thread, and should only check the body. The response that it
        returns does the work when it is sent.
        """

        def read(data: bytes) -> Response:
            return prepare(read_body(kind, parse_object(data, "body")))

        async def route(request: Request) -> Response:
            data = await _receive(request)
            if len(data) <= _MAX_INLINE_BYTES:
                return read(data)
            executor = self._parser if len(data) > _MAX_ORDINARY_BYTES else None
            return await asyncio.get_running_loop().run_in_executor(executor, read, data)

        schema = {"$ref": _REFERENCE.format(model=kind.__name__)}
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        self._app.post(path, summary=summary, openapi_extra={"requestBody": body})(route)
        self._bodies.append(kind)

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
