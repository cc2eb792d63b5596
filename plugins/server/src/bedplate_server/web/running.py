"""Runs a request on its model, and sends the reply whole or as server-sent events."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, aclosing, nullcontext
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bedplate_server.api.backend import Backend
from bedplate_server.api.bodies import to_json
from bedplate_server.api.errors import ApiError
from bedplate_server.api.handler import GenerationHandler, Handler, Json
from bedplate_server.api.record import RequestRecord, current_record
from bedplate_server.hosting.model import HostedModel
from bedplate_server.hosting.pool import ModelPool
from bedplate_server.web.queue import Queue
from bedplate_server.web.replies import report

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_HEARTBEAT = b": keep-alive\n\n"
_ITEMS_AT_ONCE = {"choices": 1, "data": 1, "tokens": 1 << 16}


@dataclass(frozen=True)
class Runner:
    """What every request's run needs."""

    pool: ModelPool
    queue: Queue
    heartbeat_s: float

    def reply(
        self,
        find_model: Callable[[], HostedModel],
        make_handler: Callable[[Backend], Awaitable[Handler]],
        priority: int | None = None,
    ) -> Response:
        """Return a response that waits for the model, and then makes the handler and runs it."""
        record = current_record()
        record.ticket = self.queue.ticket(priority)
        return _HandlerReply(self, record, find_model, make_handler)


class _HandlerReply(Response):
    """Runs a handler and sends its reply. Aborts the request if the client disconnects."""

    def __init__(
        self,
        runner: Runner,
        record: RequestRecord,
        find_model: Callable[[], HostedModel],
        make_handler: Callable[[Backend], Awaitable[Handler]],
    ) -> None:
        super().__init__()
        self._pool, self._queue, self._heartbeat_s = runner.pool, runner.queue, runner.heartbeat_s
        self._record, self._find_model, self._make_handler = record, find_model, make_handler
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
        async with AsyncExitStack() as using_model:
            model, backend = await self._wait_for_model(using_model)
            handler = await self._make_handler(backend)
            with self._queue.reserve(handler.num_sequences), self._record.ticket:
                if isinstance(handler, GenerationHandler) and handler.is_streamed:
                    await self._stream(handler, model, send)
                    await using_model.aclose()
                else:
                    async with using_model, self._queue.deadline(self._record):
                        reply = await handler.respond()
                    await self._send_whole(reply, send)
                # This waits until the kernel has taken the rest, so an unread reply still counts
                # towards the queue.
                await send({"type": "http.response.body"})

    async def _wait_for_model(self, using_model: AsyncExitStack) -> tuple[HostedModel, Backend]:
        record, pool = self._record, self._pool
        record.awaits_model = True
        async with self._queue.deadline(record):
            try:
                model = self._find_model()
            except ApiError:  # It may be a model's task or adapter that is not known yet.
                with nullcontext() if pool.described.is_set() else self._queue.reserve(1):
                    await pool.described.wait()
                model = self._find_model()
            record.model = model.name
            with nullcontext() if model.is_ready else self._queue.reserve(1):
                backend = await using_model.enter_async_context(pool.use(model, self))
        record.awaits_model, record.is_simulated = False, backend.is_simulated
        return model, backend

    async def _send_whole(self, reply: Json, send: Send) -> None:
        data = await asyncio.to_thread(_encode_in_parts, reply)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _write(send, data)

    async def _stream(self, handler: GenerationHandler, model: HostedModel, send: Send) -> None:
        async with aclosing(handler.stream()) as batches:
            # Hold the headers until the engine accepts the request, so that an error can set the
            # status.
            async with self._queue.deadline(self._record):
                await anext(batches)
            # The tokens are kept for a slow reader, who therefore need not keep the model awake.
            generated = asyncio.gather(*self._record.readers, return_exceptions=True)
            generated.add_done_callback(lambda _: model.running.discard(self))
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            heartbeats = asyncio.create_task(self._send_heartbeats(send))
            try:
                async with self._queue.deadline(self._record):
                    async for chunks in batches:
                        if chunks:
                            await _write(send, _events(handler, chunks))
                            self._last_event = time.monotonic()
            except Exception as error:
                await _write(send, _events(handler, handler.error_events(report(error))))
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
