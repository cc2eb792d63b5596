"""Running many lines at once, in bounded memory, with the outcomes in the lines' order."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterable

from bedplate_server.batch.lines import Line
from bedplate_server.batch.requests import Outcome

_MOST_OPEN_BYTES = 32 << 20


async def run_in_order(
    lines: Iterable[Line],
    answer: Callable[[Line], Coroutine[None, None, Outcome]],
    deliver: Callable[[Outcome], None],
    most_open_lines: int,
) -> None:
    window: deque[asyncio.Task[Outcome]] = deque()
    open_bytes = 0

    async def deliver_oldest() -> int:
        outcome = await window[0]
        window.popleft()
        deliver(outcome)
        return len(outcome.line.data)

    try:
        for line in lines:
            window.append(asyncio.create_task(answer(line)))
            open_bytes += len(line.data)
            while len(window) >= most_open_lines or open_bytes > _MOST_OPEN_BYTES:
                open_bytes -= await deliver_oldest()
        while window:
            await deliver_oldest()
    finally:
        for task in window:
            task.cancel()
        await asyncio.gather(*window, return_exceptions=True)
