"""Streaming clients that only note when bytes arrive, since they share the server's cores."""

from __future__ import annotations

import json
import selectors
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from benchmarks.contenders.process import ContenderError

_Arrival = tuple[float, bytes]


def stream_together(port: int, prompts: Sequence[list[int]], new_tokens: int) -> list[list[float]]:
    """Return, for each prompt, the seconds from the start to each event that brought text."""
    replies: list[list[_Arrival]] = [[] for _ in prompts]
    requests = [_write_request(prompt, new_tokens) for prompt in prompts]
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        started = time.perf_counter()
        for request, reply in zip(requests, replies, strict=True):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.sendall(request)
            selector.register(connection, selectors.EVENT_READ, (connection, reply))
        while selector.get_map():
            for key, _ in selector.select():
                connection, reply = key.data
                if data := connection.recv(1 << 16):
                    reply.append((time.perf_counter() - started, data))
                else:
                    selector.unregister(connection)
    return [_times_of_text(reply, new_tokens) for reply in replies]


def _write_request(prompt: list[int], new_tokens: int) -> bytes:
    fields = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
    fields["repetition_penalty"] = 1  # whatever the checkpoint's default
    body = json.dumps({**fields, "stream": True, "stream_options": {"include_usage": True}})
    return (
        "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


def _times_of_text(reply: Sequence[_Arrival], new_tokens: int) -> list[float]:
    events = [(at, json.loads(line[5:])) for at, line in _lines(reply) if line[:7] == b"data: {"]
    usage = events[-1][1].get("usage") if events else None
    if not usage or usage["completion_tokens"] != new_tokens:
        end = b"".join(data for _, data in reply)[-600:]
        raise ContenderError(f"A reply lacks its {new_tokens} tokens. It ends with {end!r}.")
    return [
        at
        for at, event in events
        if any(choice["text"] or choice["finish_reason"] for choice in event["choices"])
    ]


def _lines(reply: Sequence[_Arrival]) -> Iterator[_Arrival]:
    """Both servers put whole events in a chunk, so the chunks' sizes are lines of their own."""
    unfinished = b""
    for at, data in reply:
        *lines, unfinished = (unfinished + data).split(b"\n")
        yield from ((at, line) for line in lines)
