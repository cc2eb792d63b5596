"""State that all requests share: an engine with its model, and the server's services."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Collection, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from bedplate import AsyncEngine, AsyncStream, EngineError, SettingsError
from bedplate_server.api.errors import ApiError, model_not_found
from bedplate_server.api.metrics import Metrics

_THREADS = 32
_MAX_COMPILING_GRAMMARS = 8
# Below the size of the `structured` plugin's cache, so a recent grammar is still compiled.
_MAX_RECENT_GRAMMARS = 16

_T = TypeVar("_T")


@dataclass(frozen=True)
class ServedModel:
    """A snapshot of the loaded model, and the names that requests may call it by."""

    names: Sequence[str]
    vocabulary: Sequence[bytes] | None
    max_model_len: int
    tasks: Collection[str]
    adapter: str | None = None
    """The LoRA adapter that the request's name for the model stands for."""


class Services:
    """The state that all the requests of one server or batch share, whatever their model.

    Create it inside the event loop that will use it.
    """

    def __init__(self, *, is_one_caller: bool = False) -> None:
        self.group = object() if is_one_caller else None
        """The `group` that makes all requests one caller in the engine's queue, or None."""
        self.metrics = Metrics()
        # The engine checks requests in this executor, and slow grammars must not fill it.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        self.grammars = GrammarLimiter()
        self._shared: dict[object, Any] = {}

    def shared(self, kind: Callable[[], _T]) -> _T:
        """Return the single instance of `kind`, in which an API keeps state between requests."""
        if kind not in self._shared:
            self._shared.setdefault(kind, kind())  # Two threads may be here at once.
        return cast(_T, self._shared[kind])


class Backend:
    """One engine, and the model that it serves."""

    def __init__(self, engine: AsyncEngine, names: Sequence[str], services: Services) -> None:
        self.engine = engine
        self.services = services
        self.is_simulated = engine.plan.config.settings.simulate
        self.model: ServedModel | None = None
        self.set_model(names)

    def set_model(self, names: Sequence[str]) -> None:
        """Serve the model that the engine has loaded now, under these names."""
        engine = self.engine
        self.model = ServedModel(names, engine.vocabulary, engine.plan.max_model_len, engine.tasks)

    @property
    def adapters(self) -> Collection[str]:
        """The names of the loaded model's adapters."""
        try:
            return self.engine.adapters
        except EngineError:  # It is being unloaded.
            return ()

    def find_model(self, name: str | None) -> ServedModel:
        """Return the served model. Raises if none is loaded, or if `name` is another model's."""
        if self.model is None:
            raise ApiError("No model is loaded. Load one.", status=503, code="engine_unavailable")
        if name and name not in self.model.names:
            if name in self.adapters:
                return replace(self.model, adapter=name)
            raise model_not_found(name, self.model.names[:1])
        return self.model

    def check_unchanged(self, model: ServedModel) -> None:
        """Raise if `model` was swapped out, since its token ids mean nothing to the new one."""
        if self.engine.vocabulary is not model.vocabulary:
            raise ApiError(
                "The model changed while the request was being prepared. Send it again.",
                status=503,
                code="engine_unavailable",
            )


class GrammarLimiter:
    """Limits how many new grammars compile at once.

    Compiling can take seconds, and must not occupy all the threads that check requests.
    """

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(_MAX_COMPILING_GRAMMARS)
        self._compiled: OrderedDict[int, None] = OrderedDict()
        self._starting: set[asyncio.Task[AsyncStream]] = set()

    async def admit(
        self, key: int, start: Callable[[], Coroutine[None, None, AsyncStream]]
    ) -> AsyncStream:
        """Call `start` when a slot is free, or at once if this grammar was compiled recently."""
        if key in self._compiled:
            self._compiled.move_to_end(key)
            return await start()
        await self._slots.acquire()
        # Compiling goes on if the client disconnects, so the slot must stay taken until it ends.
        task = asyncio.create_task(start())
        self._starting.add(task)
        task.add_done_callback(self._release)
        stream = await asyncio.shield(task)
        self._compiled[key] = None
        if len(self._compiled) > _MAX_RECENT_GRAMMARS:
            self._compiled.popitem(last=False)
        return stream

    def _release(self, task: asyncio.Task[AsyncStream]) -> None:
        """Free the task's slot. If nobody took its stream, dropping the task aborts that stream."""
        self._starting.remove(task)
        self._slots.release()
        if not task.cancelled():
            task.exception()  # or asyncio would log an error that nobody awaited


def check_adapter_names(adapters: Collection[str], model_names: Collection[str]) -> None:
    for name in set(adapters).intersection(model_names):
        raise SettingsError(f"{name!r} is a name of the model. Give the adapter another.")
