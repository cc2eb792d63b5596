"""From a line of the input to its reply."""

from __future__ import annotations

import hashlib
import reprlib
import traceback
from collections.abc import Mapping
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
from bedplate_server.batch.lines import Line

_ID_FIELDS = ("custom_id", "id")

log = Logger("batch")


class _Envelope(Body):
    method: Literal["POST"] = "POST"
    url: str
    body: dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    line: Line
    custom_id: str | int | None
    reply: dict[str, Any] | ApiError
    url: str = ""
    """With an error, the endpoint that the line asked for, if it got so far."""


async def answer_line(backend: Backend, line: Line, defaults: Mapping[str, Any]) -> Outcome:
    """A fault of the line is its outcome. A fault of the engine is raised, and ends the batch."""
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
        answer = partial(ENDPOINTS[url].answer, backend, body, defaults)
        if backend.engine.plan.config.settings.data_parallel_size > 1:
            with suppress(EngineError):  # Its replica may be lost, which is no fault of the line.
                return Outcome(line, custom_id, await answer().whole())
        return Outcome(line, custom_id, await answer().whole())
    except Exception as error:
        if backend.engine.closed:
            raise
        log.debug(f"Line {line.number}: {''.join(traceback.format_exception(error))}")
        return Outcome(line, custom_id, as_api_error(error), url)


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
    given = [value for name in _ID_FIELDS if (value := fields.pop(name, None)) is not None]
    # pandas writes 7.0 for 7 in a column with gaps.
    if given and isinstance(given[0], float) and given[0].is_integer():
        return int(given[0])
    if given and type(given[0]) not in (str, int):
        raise ApiError(f"custom_id is {reprlib.repr(given[0])}. Make it a string.", "custom_id")
    return given[0] if given else None


def _seed_for(line: Line, engine_seed: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{engine_seed} {line.place}".encode()).digest()[:8])
