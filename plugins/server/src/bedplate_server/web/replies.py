"""Sending replies, for as long as the client is there to take them."""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import Iterable, Mapping
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bedplate.plugin import Logger
from bedplate_server.api.answer import Answer
from bedplate_server.api.bodies import to_json
from bedplate_server.api.endpoints import Whole
from bedplate_server.api.errors import ApiError, as_api_error

log = Logger("server")

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


def json_reply(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def error_reply(error: Exception) -> Response:
    refusal = _report(error)
    return json_reply(refusal.as_json(), refusal.status, refusal.headers)


class AnswerReply(Response):
    """Runs the answer as it is sent, and aborts it if the client leaves."""

    def __init__(self, answer: Whole) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if isinstance(answer := self._answer, Answer) and answer.body.stream:
            work = asyncio.create_task(self._stream(answer, send))
        else:
            work = asyncio.create_task(self._send_whole(scope, receive, send))
        departure = asyncio.ensure_future(receive())  # The body is read, so nothing else can come.
        try:
            await asyncio.wait([work, departure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            departure.cancel()
            work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        data = await asyncio.to_thread(_encode_in_parts, await self._answer.whole())
        await Response(data, media_type="application/json")(scope, receive, send)

    async def _stream(self, answer: Answer[Any], send: Send) -> None:
        async def write(data: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        async with aclosing(answer.chunks()) as batches:
            # Until the engine has taken the request, a refusal can still have its own status.
            first = await anext(batches)
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            try:
                await write(_events(first))
                async for chunks in batches:
                    if chunks:
                        await write(_events(chunks))
            except Exception as error:
                await write(_events([_report(error).as_json()]))
        await write(b"data: [DONE]\n\n", more=False)


def _encode_in_parts(reply: dict[str, Any]) -> bytes:
    """No other thread runs during a call of the encoder, so each call gets only a part."""
    key = "choices" if "choices" in reply else "data"
    parts = ",".join([to_json(part) for part in reply.pop(key)])
    return f'{to_json(reply)[:-1]},"{key}":[{parts}]}}'.encode()


def _events(chunks: Iterable[Any]) -> bytes:
    return "".join([f"data: {to_json(chunk)}\n\n" for chunk in chunks]).encode()


def _report(error: Exception) -> ApiError:
    refusal = as_api_error(error)
    if refusal.status == 500:
        log.warning("A request failed: " + "".join(traceback.format_exception(error)).rstrip())
    return refusal
