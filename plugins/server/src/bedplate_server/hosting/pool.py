"""`ModelPool`: finds a request's model, and loads, sleeps and restarts models as needed."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from bedplate import BedplateError, UnsupportedError
from bedplate_server.api.backend import Backend, Services
from bedplate_server.api.errors import ApiError
from bedplate_server.api.metrics import State
from bedplate_server.config.merge import ModelEntry
from bedplate_server.hosting.budget import Budget
from bedplate_server.hosting.memory import has_free_cache
from bedplate_server.hosting.model import HostedModel, log

_CHECK_S = 0.1
_FIRST_DELAY_S, _LONGEST_DELAY_S = 1.0, 60.0
# A failure this long after the one before starts a new count.
_FORGIVEN_AFTER_S = 600.0


@dataclass(eq=False)
class _Supervision:
    """What the pool is doing about one model."""

    change: asyncio.Task[None] | None = None
    """The load, sleep or restart in progress."""
    num_failures: int = 0
    retry_at: float = 0.0
    """When it may be tried again. Infinite once the pool has given up."""

    def back_off(self) -> None:
        now = time.monotonic()
        if now - self.retry_at > _FORGIVEN_AFTER_S:
            self.num_failures = 0
        self.retry_at = now + min(
            _FIRST_DELAY_S * 2 ** min(self.num_failures, 16), _LONGEST_DELAY_S
        )
        self.num_failures += 1


class ModelPool:
    """A server's models. Create it inside the event loop that will use it."""

    def __init__(
        self, entries: Sequence[ModelEntry], memory_bytes: int | None, max_restarts: int
    ) -> None:
        self.services = Services()
        self.models = [HostedModel(entry, self.services) for entry in entries]
        is_divided = len(entries) > 1 or memory_bytes is not None
        self.budget = Budget(self.models, memory_bytes) if is_divided else None
        self.described = asyncio.Event()
        """Set once every model's tasks and adapters are known, or it has failed."""
        self.started = asyncio.Event()
        """Set once the models that are not lazy have loaded, or failed."""
        self._max_restarts = max_restarts
        self._supervision = {model: _Supervision() for model in self.models}
        self._replica_restarts = {model: _Supervision() for model in self.models}
        # Memory changes hands one model at a time, since a load measures what it takes.
        self._moving_memory = asyncio.Lock()
        self._is_closed = False

    @property
    def has_failed(self) -> bool:
        """Whether no model is left."""
        return all(model.state == "failed" for model in self.models)

    async def start(self, also: Sequence[HostedModel] = ()) -> None:
        """Download every model, and load those that are not lazy, and `also` these."""
        for model in self.models:
            try:
                if self.budget or model.entry.is_lazy:
                    await self._describe(model)
            except Exception as error:
                self._fail_load(model, error)
        eager = [x for x in self.models if (x in also or not x.entry.is_lazy) and not x.error]
        # Caches come last, since they take what the others turn out to leave.
        eager.sort(key=lambda x: x.preview is not None and has_free_cache(x.preview.config))
        loads = [self._begin(model, self._load) for model in eager]
        self.described.set()
        if loads:
            await asyncio.wait(loads)
        self.started.set()

    async def supervise(self) -> None:
        """Restart what was lost, and put idle models to sleep, until cancelled."""
        while True:
            await asyncio.sleep(_CHECK_S)
            for model in self.models:
                if self._supervision[model].change:
                    continue
                if model.has_died:
                    self._begin(model, self._restart)
                elif self._is_sleepy(model):
                    self._begin(model, self._sleep)
                elif self._lacks_replicas(model):
                    self._begin(model, self._restart_replicas, self._replica_restarts[model])

    async def close(self) -> None:
        self._is_closed = True
        self.described.set()
        self.started.set()
        everything = [*self._supervision.values(), *self._replica_restarts.values()]
        changes = [each.change for each in everything if each.change]
        for change in changes:
            change.cancel()
        await asyncio.gather(*changes, return_exceptions=True)
        for model in self.models:
            await model.close()

    def find(self, name: str | None, task: str | None = None) -> HostedModel:
        """Return the model or the adapter's base of this name, or else the only one for `task`."""
        if len(self.models) == 1 and not name:
            return self.models[0]
        for model in self.models if name else ():
            if name in model.names or name in model.flags.adapters:
                return model
        able = [model for model in self.models if task in model.tasks]
        if not name and len(able) == 1:
            return able[0]
        choices = " or ".join(repr(model.name) for model in able or self.models)
        if not name:
            raise ApiError(f"model is required. Ask for {choices}.", "model")
        raise ApiError(
            f"The model {name[:200]!r} is not served here. Ask for {choices}, or start with "
            "--served-model-name.",
            "model",
            status=404,
            code="model_not_found",
        )

    @asynccontextmanager
    async def use(self, model: HostedModel) -> AsyncIterator[Backend]:
        """Wait until the model is ready, and keep it so for the block."""
        request = object()
        model.waiting.add(request)
        try:
            while request in model.waiting:
                if model.is_ready:
                    _admit(model)
                elif not self.described.is_set():
                    await self.described.wait()
                else:
                    await asyncio.wait([self._supervision[model].change or self._wake(model)])
                    if model.state == "failed":
                        raise _unavailable(model)
            if model.backend is None:  # It was lost again at once.
                raise _unavailable(model)
            yield model.backend
        finally:
            model.waiting.discard(request)
            model.running.discard(request)
            model.last_used = time.monotonic()

    def _wake(self, model: HostedModel) -> asyncio.Task[None]:
        if self._is_closed:
            raise ApiError("The server is stopping.", status=503, code="engine_unavailable")
        if model.state == "failed" and time.monotonic() < self._supervision[model].retry_at:
            raise _unavailable(model)
        return self._begin(model, self._restart if model.has_died else self._load)

    def _begin(
        self,
        model: HostedModel,
        work: Callable[[HostedModel], Coroutine[None, None, None]],
        supervision: _Supervision | None = None,
    ) -> asyncio.Task[None]:
        supervision = supervision or self._supervision[model]
        supervision.change = change = asyncio.create_task(work(model))
        change.add_done_callback(lambda _: setattr(supervision, "change", None))
        return change

    async def _describe(self, model: HostedModel) -> None:
        """Adapters that were given once go to the first model that generates."""
        are_free = not any("generate" in each.tasks for each in self.models)
        await model.describe(takes_adapters=are_free)

    async def _load(self, model: HostedModel) -> None:
        try:
            if self.budget and not model.preview:
                await self._describe(model)
            await self._bring_up(model, "loading")
        except Exception as error:
            await model.close()
            self._fail_load(model, error)

    async def _bring_up(self, model: HostedModel, state: State) -> None:
        async with self._moving_memory:
            if model.state != "ready":  # A draining model may not have had to go after all.
                model.state = state
                await (self.budget.load(model) if self.budget else model.load([]))
                model.state, model.last_used = "ready", time.monotonic()
                log.info(f"{model.name} is ready.")
            _admit(model)  # before the next to want its room can take it for idle

    def _fail_load(self, model: HostedModel, error: Exception) -> None:
        model.note_failure("load", error)
        model.state = "failed"
        self._supervision[model].back_off()
        if len(self.models) > 1:
            log.warning(f"{model.name} cannot load. {model.error}")

    def _is_sleepy(self, model: HostedModel) -> bool:
        idle_s = time.monotonic() - model.last_used
        is_due = idle_s > (model.entry.idle_sleep_s or math.inf)
        return is_due and model.is_ready and not (model.running or model.is_suspended)

    async def _sleep(self, model: HostedModel) -> None:
        async with self._moving_memory:
            if self._is_sleepy(model):
                log.info(f"{model.name} is idle, and sleeps.")
                await model.sleep()

    async def _restart(self, model: HostedModel) -> None:
        """Replace an engine that has failed, waiting longer before each further try."""
        supervision, engine, was_asleep = (
            self._supervision[model],
            model.engine,
            model.state == "asleep",
        )
        if engine is None:  # A failed sleep has closed it since.
            return
        model.state = "restarting"
        try:
            await engine.memory()  # Any call to a dead engine raises what killed it.
        except BedplateError as error:
            model.note_failure("worker", error)
        del engine
        self._replica_restarts[model].retry_at = 0  # The new engine has all of its replicas.
        await model.close()
        if was_asleep:
            model.state = "unloaded"
            return
        while self._may_retry(supervision, f"{model.name} has failed", model.error):
            await asyncio.sleep(supervision.retry_at - time.monotonic())
            try:
                await self._bring_up(model, "restarting")
                return
            except Exception as error:
                model.note_failure("load", error)
                await model.close()
        model.state = "failed"

    def _lacks_replicas(self, model: HostedModel) -> bool:
        restarts, stats = self._replica_restarts[model], model.stats()
        is_free = not restarts.change and restarts.retry_at < math.inf
        return bool(
            is_free and stats and stats.lost_replicas and model.is_ready and not model.is_suspended
        )

    async def _restart_replicas(self, model: HostedModel) -> None:
        restarts = self._replica_restarts[model]
        model.failures["replica"] += 1
        if not self._may_retry(restarts, f"{model.name} lacks a replica", "The others serve."):
            return
        await asyncio.sleep(restarts.retry_at - time.monotonic())
        if not (model.is_ready and (engine := model.engine)):
            return
        model.running.add(restarts)  # It must not sleep meanwhile.
        try:
            await engine.restart_replicas()
            log.info(f"{model.name} has all its replicas again.")
        except UnsupportedError:  # Its executor can only start them all.
            await self._reload(model)
        except BedplateError as error:
            log.warning(f"A replica of {model.name} cannot restart. {error}")
        finally:
            model.running.discard(restarts)

    async def _reload(self, model: HostedModel) -> None:
        """Let the open requests finish, and start a new engine. Later requests wait for it."""
        model.running.discard(self._replica_restarts[model])
        async with self._moving_memory:
            model.is_draining = True
            while model.running:
                await asyncio.sleep(_CHECK_S)
            model.state, model.is_draining = "unloaded", False
            await model.close()
        if not self._supervision[model].change:
            self._begin(model, self._load)

    def _may_retry(self, supervision: _Supervision, event: str, detail: str) -> bool:
        supervision.back_off()
        if supervision.num_failures > self._max_restarts:
            supervision.retry_at = math.inf
            log.warning(f"{event}, and --max-restarts={self._max_restarts} is used up. {detail}")
            return False
        delay_s = supervision.retry_at - time.monotonic()
        log.warning(f"{event}, and restarts in {delay_s:.0f} s. {detail}")
        return True


def _admit(model: HostedModel) -> None:
    model.running |= model.waiting
    model.waiting.clear()


def _unavailable(model: HostedModel) -> ApiError:
    return ApiError(
        f"The model {model.name!r} is not available. {model.error}",
        status=503,
        code="engine_unavailable",
    )
