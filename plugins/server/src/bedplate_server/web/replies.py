"""HTTP responses: JSON, errors, and handlers' replies, whole or as server-sent events."""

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
from bedplate_server.api.backend import Backend
from bedplate_server.api.bodies import to_json
from bedplate_server.api.endpoints import write_error
from bedplate_server.api.errors import ApiError, as_api_error
from bedplate_server.api.handler import GenerationHandler, Handler, Json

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


class DeferredReply(Response):
    """Runs a coroutine to its end, even if the client disconnects, and sends its result as JSON."""

    def __init__(self, work: Callable[[], Awaitable[Any]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await json_reply(await self._work())(scope, receive, send)


class HandlerReply(Response):
    """Runs a handler and sends its reply. Aborts the request if the client disconnects."""

    def __init__(self, handler: Handler, backend: Backend, heartbeat_s: float) -> None:
        super().__init__()
        self._handler = handler
        self._backend = backend
        self._heartbeat_s = heartbeat_s
        self._last_event = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._serve(send))
        # The body has been read, so the only message left to receive is the disconnect.
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def _serve(self, send: Send) -> None:
        handler = self._handler
        with self._backend.reserve_queue_room(handler.num_sequences):
            if isinstance(handler, GenerationHandler) and handler.is_streamed:
                await self._stream(handler, send)
            else:
                await self._send_whole(send)
            # This waits until the kernel has taken the rest, so an unread reply still counts
            # towards the queue.
            await send({"type": "http.response.body"})

    async def _send_whole(self, send: Send) -> None:
        data = await asyncio.to_thread(_encode_in_parts, await self._handler.respond())
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _write(send, data)

    async def _stream(self, handler: GenerationHandler, send: Send) -> None:
        async with aclosing(handler.stream()) as batches:
            # Hold the headers until the engine accepts the request, so that an error can set the
            # status.
            await anext(batches)
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            heartbeats = asyncio.create_task(self._send_heartbeats(send))
            try:
                async for chunks in batches:
                    if chunks:
                        await _write(send, _events(handler, chunks))
                        self._last_event = time.monotonic()
            except Exception as error:
                await _write(send, _events(handler, handler.error_events(_report(error))))
            finally:
                heartbeats.cancel()
        if handler.ENDS_WITH_DONE:
            await _write(send, b"data: [DONE]\n\n")

    async def _send_heartbeats(self, send: Send) -> None:
        """Send a comment whenever the stream is silent, as it is before the first token.

        Proxies and clients give up on a silent stream.
        """
        self._last_event = time.monotonic()
        while True:
            await asyncio.sleep(self._last_event + self._heartbeat_s - time.monotonic())
            if time.monotonic() - self._last_event >= self._heartbeat_s:
                await _write(send, _HEARTBEAT)
                self._last_event = time.monotonic()


async def _write(send: Send, data: bytes) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": True})


def _encode_in_parts(reply: dict[str, Any]) -> bytes:
    """Encode a reply's long list piece by piece, since each call of the encoder holds the GIL."""
    key = next((key for key in _ITEMS_AT_ONCE if isinstance(reply.get(key), list)), None)
    if key is None or len(reply) == 1:
        return to_json(reply).encode()
    items, step = reply.pop(key), _ITEMS_AT_ONCE[key]
    parts = ",".join([to_json(items[at : at + step])[1:-1] for at in range(0, len(items), step)])
    return f'{to_json(reply)[:-1]},"{key}":[{parts}]}}'.encode()


def _events(handler: GenerationHandler, chunks: Iterable[Json]) -> bytes:
    if handler.NAMES_EVENTS:
        return "".join([f"event: {c['type']}\ndata: {to_json(c)}\n\n" for c in chunks]).encode()
    return "".join([f"data: {to_json(chunk)}\n\n" for chunk in chunks]).encode()


def _report(error: Exception) -> ApiError:
    """Convert an exception for the client, and log it if it is the server's fault."""
    refusal = as_api_error(error)
    if refusal.status == 500:
        log.warning("A request failed: " + "".join(traceback.format_exception(error)).rstrip())
    return refusal
