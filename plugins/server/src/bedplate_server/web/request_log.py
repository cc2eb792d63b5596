"""Gives each request an id, and writes a line about it when it ends. No line has its text."""

from __future__ import annotations

import json
import os
import queue
import secrets
import string
import threading
from contextlib import suppress
from datetime import UTC, datetime
from time import monotonic
from typing import Any
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bedplate_server.api.metrics import Metrics
from bedplate_server.api.record import RequestRecord, record_of_task

_ID_HEADER = b"x-request-id"
_MOST_CHARACTERS = 200
_VISIBLE = string.punctuation + " "
_BARE = frozenset(string.ascii_letters + string.digits + "/_.:+-")
_POLLED = {"/health", "/livez", "/readyz", "/metrics"}
DISCONNECTED = 499  # nginx's status for it
_MOST_UNWRITTEN_LINES = 10_000


class LineWriter:
    """Writes to stderr on a thread, and drops lines rather than wait for a reader that stalls."""

    def __init__(self) -> None:
        self._lines: queue.Queue[str | None] = queue.Queue(_MOST_UNWRITTEN_LINES)
        self._thread = threading.Thread(target=self._run, name="bedplate-log", daemon=True)
        self._thread.start()

    def write(self, line: str | None) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(line)

    def close(self) -> None:
        self.write(None)
        self._thread.join(1)

    def _run(self) -> None:
        while (line := self._lines.get()) is not None:
            with suppress(OSError):  # Not `sys.stderr`, whose lock a stalled write would hold.
                os.write(2, f"{line}\n".encode())


class RequestLog:
    """The outermost ASGI middleware. It makes the request's `RequestRecord`."""

    def __init__(self, app: ASGIApp, metrics: Metrics, form: str, writer: LineWriter) -> None:
        self._app, self._metrics, self._form, self._writer = app, metrics, form, writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = next((value for name, value in scope["headers"] if name == _ID_HEADER), b"")
        request_id = quote(given[:_MOST_CHARACTERS].strip(), _VISIBLE) or secrets.token_hex(16)
        record, status, is_complete = RequestRecord(), DISCONNECTED, False
        arrival = record.arrival

        async def send_with_id(message: Message) -> None:
            nonlocal status, is_complete
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = [x for x in message.get("headers", ()) if x[0].lower() != _ID_HEADER]
                message = {**message, "headers": [*headers, (_ID_HEADER, request_id.encode())]}
            else:
                is_complete = not message.get("more_body")
            await send(message)

        token = record_of_task.set(record)
        try:
            await self._app(scope, receive, send_with_id)
        finally:
            record_of_task.reset(token)
            if not is_complete:
                record.error = record.error or "disconnected"
            if scope["path"] not in _POLLED:
                self._metrics.observe(record)
            if self._form != "off" and (scope["path"] not in _POLLED or status == 401):
                self._writer.write(
                    self._format(_fields(scope, request_id, status, record, arrival))
                )

    def _format(self, fields: dict[str, Any]) -> str:
        if self._form == "json":
            return json.dumps(fields, separators=(",", ":"))
        return " ".join(
            f"{name}={value if _BARE.issuperset(str(value)) else json.dumps(value)}"
            for name, value in fields.items()
            if value is not None
        )


def _fields(
    scope: Scope, request_id: str, status: int, record: RequestRecord, arrival: float
) -> dict[str, Any]:
    def since_arrival(moment: float | None) -> float | None:
        return None if moment is None or record.is_simulated else round(moment - arrival, 4)

    return {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "id": request_id,
        "method": scope["method"][:_MOST_CHARACTERS],
        "path": scope["path"][:_MOST_CHARACTERS],
        "key": record.key,
        "model": record.model,
        "status": status,
        "error": record.error,
        "prompt_tokens": record.prompt_tokens,
        "cached_tokens": record.cached_tokens,
        "completion_tokens": record.completion_tokens,
        "queue_seconds": since_arrival(record.ticket.started),
        "first_token_seconds": since_arrival(record.first_token),
        "seconds": since_arrival(monotonic()),
    }
