"""`HostedModel`: one served model, and the engine that it has while it is loaded."""

from __future__ import annotations

import asyncio
import threading
import time
import traceback
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from bedplate import AsyncEngine, BedplateError, EngineError, Preview, Stats
from bedplate.cli import showing_progress
from bedplate.plugin import Logger
from bedplate_server.api.backend import Backend, Services
from bedplate_server.api.metrics import FailureKind, State
from bedplate_server.config.merge import ModelEntry
from bedplate_server.hosting.applicable import find_lost, resolve
from bedplate_server.hosting.heap import trim_heap
from bedplate_server.hosting.memory import Footprint, estimate, measure

log = Logger("server")


class HostedModel:
    """Loads, sleeps and swaps a model. Its `Supervisor` and the `Budget` decide when."""

    def __init__(self, entry: ModelEntry, services: Services) -> None:
        self.entry = entry
        self.names = entry.names
        self.state: State = "unloaded"
        """`asleep` is the server's own doing. One that an admin put to sleep stays `ready`."""
        self.backend: Backend | None = None
        self.preview: Preview | None = None
        self.footprint = Footprint(0, 0, 0)
        """An estimate, until it has loaded."""
        self.is_sized = False
        """Whether the size of its cache is settled."""
        self.changing = asyncio.Lock()
        self.error = ""
        """Why it failed, until it is ready again."""
        self.failures: Counter[FailureKind] = Counter()
        self.waiting: set[object] = set()
        """The requests that wait for it to be ready."""
        self.running: set[object] = set()
        self.last_used = time.monotonic()
        self.is_draining = False
        """New requests wait, so that it falls idle and can make room for another model."""
        self.flags = entry.own
        """The engine's arguments, with the adapters that it has now."""
        self._first_adapters = self.flags.adapters
        self._services = services
        self._source = entry.source
        self._swapped_settings: Mapping[str, Any] = {}
        self._slots: Mapping[str, int] = {}
        self._started_with: Collection[str] = ()

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def engine(self) -> AsyncEngine | None:
        return self.backend.engine if self.backend else None

    @property
    def has_died(self) -> bool:
        return self.engine is not None and self.engine.closed

    @property
    def is_ready(self) -> bool:
        return self.state == "ready" and not (self.is_draining or self.has_died)

    @property
    def is_suspended(self) -> bool:
        """Whether an admin has put it to sleep or unloaded it, which no request undoes."""
        backend = self.backend if self.state == "ready" else None
        return backend is not None and (backend.model is None or backend.engine.asleep)

    @property
    def shown_state(self) -> State:
        if self.is_suspended:
            return "asleep" if self.backend and self.backend.model else "unloaded"
        return "restarting" if self.state == "ready" and self.has_died else self.state

    @property
    def tasks(self) -> Collection[str]:
        if self.backend and self.backend.model:
            return self.backend.model.tasks
        return self.preview.tasks if self.preview else ()

    @property
    def max_model_len(self) -> int | None:
        if self.backend and self.backend.model:
            return self.backend.model.max_model_len
        return self.preview.config.max_model_len if self.preview else None

    @property
    def is_simulated(self) -> bool:
        if self.backend:
            return self.backend.is_simulated
        return self.preview is not None and self.preview.config.settings.simulate

    @property
    def device(self) -> str | None:
        return self.preview.config.settings.device if self.preview else None

    def stats(self) -> Stats | None:
        return self.engine.stats() if self.engine else None

    async def describe(self, *, takes_adapters: bool) -> None:
        """Download and check it, and estimate its footprint."""
        cancelled = threading.Event()
        with showing_progress() as show:

            def report(task: str, done: int, total: int) -> None:
                if cancelled.is_set():
                    raise EngineError("The server is stopping.")
                if show:
                    show(task, done, total)

            work = asyncio.to_thread(resolve, self.entry, takes_adapters, report)
            thread = asyncio.create_task(work)
            try:
                self.flags, self.preview = await asyncio.shield(thread)
            finally:
                cancelled.set()
                # The task lasts as long as the thread, so that a shutdown sees one that is stuck.
                await asyncio.gather(thread, return_exceptions=True)
        self.footprint, self._first_adapters = estimate(self.preview), self.flags.adapters

    def admit(self) -> None:
        self.running |= self.waiting
        self.waiting.clear()

    async def wake(self) -> bool:
        """Wake the engine. One that cannot is closed, and the result is False."""
        assert self.engine
        try:
            await self.engine.wake()
        except BedplateError as error:
            log.warning(f"{self.name} cannot wake, so it is loaded again. {error}")
            await self.close()
        return self.engine is not None

    async def start(self, plugins: Sequence[object] = ()) -> None:
        kept = {**self._swapped_settings, **self._slots}
        arguments = {**self.flags.settings, **kept, "options": self.flags.options}
        if self._slots:  # It has run before, and an adapter's files may have gone since.
            adapters = self.flags.adapters
            for name in await asyncio.to_thread(find_lost, self._source, adapters, arguments):
                self.note_adapter(name, None)
        with showing_progress() as progress:
            engine = await AsyncEngine.start(
                self._source,
                plugins=plugins,
                adapters=self.flags.adapters,
                progress=progress,
                **arguments,
            )
        self._started_with, self._slots = tuple(kept), _slots_of(engine)
        self.backend = Backend(engine, self.names, self._services)
        self.is_sized = True

    async def sleep(self, *, closes: bool = False) -> None:
        """Free its memory. An engine that cannot sleep is closed."""
        self.state = "asleep"
        async with self.changing:
            try:
                if self.engine and not closes:
                    await self.engine.sleep(2)
                    trim_heap()
                    return
            except BedplateError as error:
                log.info(f"{self.name} cannot sleep, so it is unloaded. {error}")
            self.state = "unloaded"
            await self.close()

    async def suspend(self, state: State) -> None:
        """Leave a new engine `asleep` or `unloaded`, as an admin had left the old one."""
        assert self.backend
        if state == "asleep":
            await self.backend.engine.sleep(2)
        else:
            await self.backend.engine.unload()
            self.backend.model = None

    async def bury(self) -> None:
        """Note what killed the engine, and close it."""
        assert self.engine
        try:
            await self.engine.memory()  # Any call to a dead engine raises the cause.
        except BedplateError as error:
            self.note_failure("worker", error)
        await self.close()

    async def swap(self, source: str, settings: Mapping[str, Any], names: Sequence[str]) -> None:
        """Serve another model, which is also the one that a restart loads."""
        assert self.backend
        engine, is_first = self.backend.engine, source == self.entry.source
        own = self.flags.settings
        forgotten = {} if is_first else {"revision": None, "chat_template": None}
        # An engine that restarted was created with an earlier swap's settings, which must not last.
        restored = {name: own.get(name) for name in self._started_with}
        adapters = self._first_adapters if is_first else {}
        await engine.load(source, adapters=adapters, **{**restored, **forgotten, **settings})
        self._source, self._swapped_settings = source, {**forgotten, **settings}
        self.names, self.flags = names, replace(self.flags, adapters=adapters)
        self.backend.set_model(names)
        self.footprint, self._slots = measure(engine.plan), _slots_of(engine)

    def note_adapter(self, name: str, path: str | None) -> None:
        """Record that an adapter was added or removed, so that a restart keeps that."""
        adapters = {each: at for each, at in self.flags.adapters.items() if each != name}
        self.flags = replace(self.flags, adapters=adapters | ({name: path} if path else {}))

    def note_failure(self, kind: FailureKind, error: Exception) -> None:
        self.failures[kind] += 1
        known = isinstance(error, BedplateError | OSError)
        self.error = self.entry.explain(str(error) if known else f"{type(error).__name__}: {error}")
        log.debug("".join(traceback.format_exception(error)).rstrip())

    async def close(self) -> None:
        backend, self.backend = self.backend, None
        if backend:
            await backend.engine.close()
            del backend  # It holds the tokenizer.
            trim_heap()


def _slots_of(engine: AsyncEngine) -> dict[str, int]:
    """Return the settings that give a new engine as much room for adapters, whichever it has."""
    settings = engine.plan.config.settings
    if not settings.max_adapters:
        return {}
    return {"max_adapters": settings.max_adapters, "max_adapter_rank": settings.max_adapter_rank}
