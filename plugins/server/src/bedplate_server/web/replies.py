"""Sending replies, for as long as the client is there to take them."""

from __future__ import annotations

import asyncio
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bedplate.plugin import Logger
from bedplate_server.api.answer import Answer, GenerationAnswer, Json
from bedplate_server.api.backend import Backend
from bedplate_server.api.bodies import to_json
from bedplate_server.api.endpoints import write_error
from bedplate_server.api.errors import ApiError, as_api_error

log = Logger("server")

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_HEARTBEAT = b": keep-alive\n\n"
_ITEMS_AT_ONCE = {"choices": 1, "data": 1, "tokens": 1 << 16}


def json_reply(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def error_reply(path: str, error: Exception) -> Response:
    refusal = _report(error)
    return json_reply(write_error(path, refusal), refusal.status, refusal.headers)


class LaterReply(Response):
    """Sends the JSON that a coroutine returns. It runs to its end even if the client leaves."""

    def __init__(self, work: Callable[[], Awaitable[Any]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await json_reply(await self._work())(scope, receive, send)


class AnswerReply(Response):
    """Runs the answer as it is sent, and aborts it if the client leaves."""

    def __init__(self, answer: Answer, backend: Backend, heartbeat_s: float) -> None:
        super().__init__()
        self._answer = answer
        self._backend = backend
        self._heartbeat_s = heartbeat_s
        self._last_event = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._serve(send))
        departure = asyncio.ensure_future(receive())  # The body is read, so nothing else can come.
        try:
            await asyncio.wait([work, departure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            departure.cancel()
            work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def _serve(self, send: Send) -> None:
        answer = self._answer
        with self._backend.place_in_queue(answer.num_sequences):
            if isinstance(answer, GenerationAnswer) and answer.is_streamed:
                await self._stream(answer, send)
            else:
                await self._send_whole(send)
            # This waits until the kernel has taken the rest, so an unread reply keeps its place.
            await send({"type": "http.response.body"})

    async def _send_whole(self, send: Send) -> None:
        data = await asyncio.to_thread(_encode_in_parts, await self._answer.whole())
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _write(send, data)

    async def _stream(self, answer: GenerationAnswer, send: Send) -> None:
        async with aclosing(answer.chunks()) as batches:
            # Until the engine has taken the request, a refusal can still have its own status.
            await anext(batches)
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            heartbeats = asyncio.create_task(self._send_heartbeats(send))
            try:
                async for chunks in batches:
                    if chunks:
                        await _write(send, _events(answer, chunks))
                        self._last_event = time.monotonic()
            except Exception as error:
                await _write(send, _events(answer, answer.error_events(_report(error))))
            finally:
                heartbeats.cancel()
        if answer.ENDS_WITH_DONE:
            await _write(send, b"data: [DONE]\n\n")

    async def _send_heartbeats(self, send: Send) -> None:
        """Proxies and clients give up on a stream that is silent, as it is before a first token."""
        self._last_event = time.monotonic()
        while True:
            await asyncio.sleep(self._last_event + self._heartbeat_s - time.monotonic())
            if time.monotonic() - self._last_event >= self._heartbeat_s:
                await _write(send, _HEARTBEAT)
                self._last_event = time.monotonic()


async def _write(send: Send, data: bytes) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": True})


def _encode_in_parts(reply: dict[str, Any]) -> bytes:
    """No other thread runs during a call of the encoder, so each call gets only a part."""
    key = next((key for key in _ITEMS_AT_ONCE if key in reply), None)
    if key is None:
        return to_json(reply).encode()
    items, step = reply.pop(key), _ITEMS_AT_ONCE[key]
    parts = ",".join([to_json(items[at : at + step])[1:-1] for at in range(0, len(items), step)])
    return f'{to_json(reply)[:-1]},"{key}":[{parts}]}}'.encode()


def _events(answer: GenerationAnswer, chunks: Iterable[Json]) -> bytes:
    if answer.NAMES_EVENTS:
        return "".join([f"event: {c['type']}\ndata: {to_json(c)}\n\n" for c in chunks]).encode()
    return "".join([f"data: {to_json(chunk)}\n\n" for chunk in chunks]).encode()


def _report(error: Exception) -> ApiError:
    refusal = as_api_error(error)
    if refusal.status == 500:
        log.warning("A request failed: " + "".join(traceback.format_exception(error)).rstrip())
    return refusal
