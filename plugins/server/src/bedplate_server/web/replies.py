"""HTTP responses: JSON and errors."""

from __future__ import annotations

import traceback
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bedplate.plugin import Logger
from bedplate_server.api.bodies import to_json
from bedplate_server.api.endpoints import write_error
from bedplate_server.api.errors import ApiError, as_api_error
from bedplate_server.api.record import current_record

log = Logger("server")

_REASONS = {404: "not_found", 409: "conflict", 500: "server_error", 503: "engine_unavailable"}


def json_reply(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def error_reply(path: str, error: Exception) -> Response:
    refusal = report(error)
    return json_reply(write_error(path, refusal), refusal.status, refusal.headers)


class DeferredReply(Response):
    """Runs a coroutine to its end, even if the client disconnects, and sends its result as JSON."""

    def __init__(self, work: Callable[[Request], Awaitable[Any]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await json_reply(await self._work(Request(scope)))(scope, receive, send)


def report(error: Exception) -> ApiError:
    """Convert an exception for the client. Note it in the record, and log a fault of ours."""
    refusal = as_api_error(error)
    current_record().error = refusal.code or _REASONS.get(refusal.status, "invalid_request")
    if refusal.status == 500:
        log.warning("A request failed: " + "".join(traceback.format_exception(error)).rstrip())
    return refusal
