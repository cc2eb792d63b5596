"""Routes that take a JSON body. They read it themselves, so that its limits come first."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema

from bedplate_server.api.bodies import (
    MOST_BODY_BYTES,
    Body,
    BodyT,
    parse_object,
    read_body,
    too_large,
)
from bedplate_server.web.replies import json_reply

_REFERENCE = "#/components/schemas/{model}"


class Posts:
    def __init__(self, app: FastAPI) -> None:
        self._app = app
        self._bodies: list[type[Body]] = []

    def add(
        self, path: str, summary: str, kind: type[BodyT], handle: Callable[[BodyT], Awaitable[Any]]
    ) -> None:
        """`handle` returns a response, or the JSON for one."""

        async def route(request: Request) -> Response:
            reply = await handle(read_body(kind, await _read_object(request)))
            return reply if isinstance(reply, Response) else json_reply(reply)

        schema = {"$ref": _REFERENCE.format(model=kind.__name__)}
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        self._app.post(path, summary=summary, openapi_extra={"requestBody": body})(route)
        self._bodies.append(kind)

    def complete_document(self) -> None:
        """Add the bodies' schemas to the OpenAPI document. Call it after the last route."""
        kinds = [(kind, "validation") for kind in self._bodies]
        _, found = models_json_schema(kinds, ref_template=_REFERENCE)  # type: ignore[arg-type]
        components = self._app.openapi().setdefault("components", {})
        components.setdefault("schemas", {}).update(found["$defs"])


async def _read_object(request: Request) -> dict[str, Any]:
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large("body")
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > MOST_BODY_BYTES:
            raise too_large("body")
    return parse_object(bytes(data), "body")
