"""`ModelPool`: a server's models. It finds a request's model, and waits until that is ready."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

from bedplate_server.api.backend import Backend, Services
from bedplate_server.api.errors import ApiError, model_not_found
from bedplate_server.config.merge import ModelEntry
from bedplate_server.hosting.budget import Budget
from bedplate_server.hosting.memory import has_free_cache
from bedplate_server.hosting.model import HostedModel, log
from bedplate_server.hosting.supervisor import Supervisor

_CHECK_S = 0.1
_CANCELLING_S = 5.0
_PATIENCE_S = 10.0


class ModelPool:
    """Create it inside the event loop that will use it."""

    def __init__(
        self,
        entries: Sequence[ModelEntry],
        memory_bytes: int | None,
        max_restarts: int,
        *,
        always_divides: bool = False,
    ) -> None:
        self.services = Services()
        self.models = [HostedModel(entry, self.services) for entry in entries]
        is_divided = always_divides or len(entries) > 1 or memory_bytes is not None
        self.budget = Budget(self.models, memory_bytes) if is_divided else None
        self.described = asyncio.Event()
        """Set once every model's tasks and adapters are known, or it has failed."""
        self.begun = asyncio.Event()
        """Set once loads may begin. They do not wait for another model's slow download."""
        self.started = asyncio.Event()
        """Set once the models that are not lazy have loaded, or failed."""
        self._supervisors = {
            model: Supervisor(model, self.budget, max_restarts, partial(self._describe, model))
            for model in self.models
        }
        self._patience_s = None if always_divides or len(entries) == 1 else _PATIENCE_S
        self._checks: dict[HostedModel, asyncio.Task[None]] = {}
        self._stopped: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def has_failed(self) -> bool:
        """Whether no model is left."""
        return all(model.state == "failed" for model in self.models)

    async def start(self, also: Sequence[HostedModel] = ()) -> None:
        """Download every model, and load those that are not lazy, and `also` these."""
        for model in [x for x in self.models if self.budget or x.entry.is_lazy]:
            self._checks[model] = self._supervisors[model].describe()
            _, slow = await asyncio.wait([self._checks[model]], timeout=self._patience_s)
            if slow:
                log.warning(f"{model.name} is still downloading. The others start without it.")
        pending = {model: check for model, check in self._checks.items() if not check.done()}
        for check in pending.values():
            check.add_done_callback(self._note_checked)
        self._note_checked()
        eager = [x for x in self.models if (x in also or not x.entry.is_lazy) and not x.error]
        # Caches come last, since they take what the others turn out to leave.
        eager.sort(key=lambda x: x.preview is not None and has_free_cache(x.preview.config))
        loads = [load for model in eager if (load := self._supervisors[model].wake())]
        self.begun.set()
        await asyncio.gather(*(self._load_once_checked(x) for x in eager if x in pending))
        if loads:
            await asyncio.wait(loads)
        self.started.set()

    async def supervise(self) -> None:
        """Restart what was lost, and put idle models to sleep, until `stop_loading`."""
        while not self._stopped.done():
            for supervisor in self._supervisors.values():
                supervisor.check()
            await asyncio.sleep(_CHECK_S)

    def stop_loading(self) -> None:
        """Cancel the loads, and refuse those who wait for one. Ready models go on serving."""
        if not self._stopped.done():
            self._stopped.set_result(None)
            for event in (self.described, self.begun, self.started):
                event.set()
            for task in self._tasks():
                task.cancel()

    async def close(self) -> bool:
        """Close the engines. Return False if a load goes on: a compiler cannot be interrupted."""
        self.stop_loading()
        if tasks := self._tasks():
            await asyncio.wait(tasks, timeout=_CANCELLING_S)
        for model in self.models:
            if not self._supervisors[model].tasks:
                await model.close()
        return not self._tasks()

    def find(self, name: str | None, task: str | None = None) -> HostedModel:
        """Return the model or the adapter's base of this name, or else the only one for `task`."""
        if len(self.models) == 1 and not name:
            return self.models[0]
        for model in self.models if name else ():
            if name in model.names or name in model.flags.adapters:
                return model
        able = [model for model in self.models if task in model.tasks]
        if not name and len(able) == 1 and self.described.is_set():
            return able[0]
        choices = [model.name for model in able or self.models]
        if name:
            raise model_not_found(name, choices)
        raise ApiError(f"model is required. Ask for {' or '.join(map(repr, choices))}.", "model")

    @asynccontextmanager
    async def use(self, model: HostedModel, request: object = None) -> AsyncIterator[Backend]:
        """Wait until the model is ready, and keep it so while `request` is in its `running`."""
        request = request or object()
        model.waiting.add(request)
        try:
            while request in model.waiting:
                await self._bring_nearer(model)
            if model.backend is None:  # It was lost again at once.
                raise _unavailable(model)
            yield model.backend
        finally:
            model.waiting.discard(request)
            model.running.discard(request)
            model.last_used = time.monotonic()

    async def _bring_nearer(self, model: HostedModel) -> None:
        """Admit the model's waiting requests, or else wait for its next change."""
        if model.is_ready:
            model.admit()
        elif self._stopped.done():
            raise ApiError("The server is stopping.", status=503, code="engine_unavailable")
        elif not self.begun.is_set():
            await self.begun.wait()
        else:
            if change := self._supervisors[model].wake():
                await asyncio.wait([change, self._stopped], return_when=asyncio.FIRST_COMPLETED)
            if model.state == "failed":
                raise _unavailable(model)

    async def _describe(self, model: HostedModel) -> None:
        """Adapters that were given once go to the first model that generates, or to none."""
        earlier = self.models[: self.models.index(model)]
        if earlier and model.entry.shared.adapters:
            await asyncio.wait([self._checks[each] for each in earlier])
        await model.describe(
            takes_adapters=all(x.tasks and "generate" not in x.tasks for x in earlier)
        )

    async def _load_once_checked(self, model: HostedModel) -> None:
        await asyncio.wait([self._checks[model]])
        if not model.error and (load := self._supervisors[model].wake()):
            await asyncio.wait([load])

    def _note_checked(self, _: object = None) -> None:
        if self.described.is_set() or not all(check.done() for check in self._checks.values()):
            return
        self.described.set()
        taken = {name for model in self.models for name in model.flags.adapters}
        for name in self.models[0].entry.shared.adapters.keys() - taken:
            log.warning(
                f"The adapter {name!r} is not served: it is for the first model that generates, "
                "and there is none, or an earlier model has failed."
            )

    def _tasks(self) -> list[asyncio.Task[None]]:
        return [task for supervisor in self._supervisors.values() for task in supervisor.tasks]


def _unavailable(model: HostedModel) -> ApiError:
    return ApiError(
        f"The model {model.name!r} is not available. {model.error}",
        status=503,
        code="engine_unavailable",
    )
