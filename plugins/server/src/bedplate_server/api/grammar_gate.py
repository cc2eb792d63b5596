"""Keeps new grammars, which may take seconds to compile, from filling the engine's threads."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine

from bedplate import AsyncStream

_MOST_AT_ONCE = 8
# Fewer than the plugin keeps compiled.
_MOST_REMEMBERED = 16


class GrammarGate:
    def __init__(self) -> None:
        self._places = asyncio.Semaphore(_MOST_AT_ONCE)
        self._compiled: OrderedDict[int, None] = OrderedDict()
        self._starting: set[asyncio.Task[AsyncStream]] = set()

    async def admit(
        self, key: int, start: Callable[[], Coroutine[None, None, AsyncStream]]
    ) -> AsyncStream:
        """Call `start`, at once if a grammar with this key was compiled lately."""
        if key in self._compiled:
            self._compiled.move_to_end(key)
            return await start()
        await self._places.acquire()
        # A client that leaves does not stop the compiling, so it must not free the place either.
        task = asyncio.create_task(start())
        self._starting.add(task)
        task.add_done_callback(self._leave)
        stream = await asyncio.shield(task)
        self._compiled[key] = None
        if len(self._compiled) > _MOST_REMEMBERED:
            self._compiled.popitem(last=False)
        return stream

    def _leave(self, task: asyncio.Task[AsyncStream]) -> None:
        """A stream that nobody takes is dropped with its task, which aborts it."""
        self._starting.remove(task)
        self._places.release()
        if not task.cancelled():
            task.exception()  # or asyncio would report a refusal that nobody waited for
