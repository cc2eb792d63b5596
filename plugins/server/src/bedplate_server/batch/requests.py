"""Runs a batch's lines through the API's handlers: many at once, with results in input order."""

from __future__ import annotations

import asyncio
import hashlib
import reprlib
import threading
import traceback
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from bedplate import EngineError
from bedplate.plugin import Logger
from bedplate_server.api.backend import Backend
from bedplate_server.api.bodies import Body, parse_object, read_body, too_large
from bedplate_server.api.endpoints import CHAT, COMPLETIONS, EMBEDDINGS, ENDPOINTS
from bedplate_server.api.errors import ApiError, as_api_error
from bedplate_server.batch.input import Line

_ID_FIELDS = ("custom_id", "id")
_MAX_OPEN_BYTES = 32 << 20

log = Logger("batch")


class _Envelope(Body):
    """A line in OpenAI's batch format, which wraps the request's body."""

    method: Literal["POST"] = "POST"
    url: str
    body: dict[str, Any]


@dataclass(frozen=True)
class LineResult:
    """The reply to one line, or its error."""

    line: Line
    custom_id: str | int | None
    reply: dict[str, Any] | ApiError
    url: str = ""
    """For an error, the line's endpoint if known, which decides the error's format."""


async def run_in_order(
    lines: Iterator[Line],
    answer: Callable[[Line], Coroutine[None, None, LineResult]],
    deliver: Callable[[LineResult], None],
    max_open_lines: int,
) -> None:
    """Run `answer` on many lines at once, and `deliver` the results in the lines' order.

    The open lines are limited in number and in bytes, which bounds memory.
    """
    window: deque[asyncio.Task[LineResult]] = deque()
    open_bytes = 0
    reading: asyncio.Future[Line | None] | None = _read_next(lines)
    try:
        while reading or window:
            has_room = len(window) < max_open_lines and open_bytes <= _MAX_OPEN_BYTES
            awaited = [reading if has_room else None, window[0] if window else None]
            await asyncio.wait(filter(None, awaited), return_when=asyncio.FIRST_COMPLETED)
            while window and window[0].done():
                result = window.popleft().result()
                deliver(result)
                open_bytes -= len(result.line.data)
            if has_room and reading and reading.done():
                if line := reading.result():
                    window.append(asyncio.create_task(answer(line)))
                    open_bytes += len(line.data)
                reading = _read_next(lines) if line else None
    finally:
        for task in window:
            task.cancel()
        await asyncio.gather(*window, return_exceptions=True)


def _read_next(lines: Iterator[Line]) -> asyncio.Future[Line | None]:
    """Read the next line on a daemon thread.

    A pipe may block for ever, and a thread of a pool would then keep the process from exiting.
    """
    result: Future[Line | None] = Future()

    def read() -> None:
        try:
            result.set_result(next(lines, None))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=read, daemon=True).start()
    return asyncio.wrap_future(result)


async def answer_line(backend: Backend, line: Line, defaults: Mapping[str, Any]) -> LineResult:
    """Run one line. A bad line gives an error result; a dead engine raises, and ends the batch."""
    custom_id, url = None, ""
    try:
        fields = _parse(line)
        custom_id = _take_id(fields)
        # Lines start in no fixed order, so they cannot draw their seeds from the engine.
        defaults = {**defaults, "seed": _seed_for(line, backend.engine.plan.seed)}
        if "url" in fields or "body" in fields:
            envelope = read_body(_Envelope, fields)
            url, fields = envelope.url, envelope.body
        else:
            url = CHAT if "messages" in fields else EMBEDDINGS if "input" in fields else COMPLETIONS
            defaults = {"max_tokens": None, **defaults}  # as `bedplate run` has it, not OpenAI's 16
        if url not in ENDPOINTS:
            raise ApiError(f"url is {reprlib.repr(url)}. Use one of {', '.join(ENDPOINTS)}.", "url")
        body = read_body(ENDPOINTS[url].body, fields)
        if fields.get("stream"):
            raise ApiError("A batch cannot stream. Leave stream out.", "stream")
        make_handler = partial(ENDPOINTS[url].handler, backend, body, defaults)
        if backend.engine.plan.config.settings.data_parallel_size > 1:
            with suppress(EngineError):  # Retry once: losing a replica is not the line's fault.
                return LineResult(line, custom_id, await make_handler().respond())
        return LineResult(line, custom_id, await make_handler().respond())
    except Exception as error:
        if backend.engine.closed:
            raise
        log.debug(f"Line {line.number}: {''.join(traceback.format_exception(error))}")
        return LineResult(line, custom_id, as_api_error(error), url)


def _parse(line: Line) -> dict[str, Any]:
    if line.is_too_long:
        raise too_large("line")
    try:
        return parse_object(line.data, "line")
    except ApiError as error:
        if line.data.startswith(b"{") and line.data.endswith(b"}"):
            raise
        raise ApiError(
            f"{error} The input is JSON Lines: one whole object on each line, with no array "
            "around them and no comments.",
            code=error.code,
        ) from None


def _take_id(fields: dict[str, Any]) -> str | int | None:
    """Remove and return the line's `custom_id` or `id`."""
    given = [value for name in _ID_FIELDS if (value := fields.pop(name, None)) is not None]
    # pandas writes 7.0 for 7 in a column with gaps.
    if given and isinstance(given[0], float) and given[0].is_integer():
        return int(given[0])
    if given and type(given[0]) not in (str, int):
        raise ApiError(f"custom_id is {reprlib.repr(given[0])}. Make it a string.", "custom_id")
    return given[0] if given else None


def _seed_for(line: Line, engine_seed: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{engine_seed} {line.index}".encode()).digest()[:8])
