"""Running many lines at once, in bounded memory, with the outcomes in the lines' order."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future

from bedplate_server.batch.lines import Line
from bedplate_server.batch.requests import Outcome

_MOST_OPEN_BYTES = 32 << 20


async def run_in_order(
    lines: Iterator[Line],
    answer: Callable[[Line], Coroutine[None, None, Outcome]],
    deliver: Callable[[Outcome], None],
    most_open_lines: int,
) -> None:
    window: deque[asyncio.Task[Outcome]] = deque()
    open_bytes = 0
    reading: asyncio.Future[Line | None] | None = _read_next(lines)
    try:
        while reading or window:
            has_room = len(window) < most_open_lines and open_bytes <= _MOST_OPEN_BYTES
            awaited = [reading if has_room else None, window[0] if window else None]
            await asyncio.wait(filter(None, awaited), return_when=asyncio.FIRST_COMPLETED)
            while window and window[0].done():
                outcome = window.popleft().result()
                deliver(outcome)
                open_bytes -= len(outcome.line.data)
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
    """A pipe may keep a reader waiting, and the process's exit would wait for a pool's thread."""
    result: Future[Line | None] = Future()

    def read() -> None:
        try:
            result.set_result(next(lines, None))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=read, daemon=True).start()
    return asyncio.wrap_future(result)
