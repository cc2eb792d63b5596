"""`Supervisor`: loads one model when it is wanted, sleeps it when idle, and restarts it."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from bedplate import BedplateError, UnsupportedError
from bedplate_server.api.metrics import State
from bedplate_server.hosting.budget import Budget
from bedplate_server.hosting.model import HostedModel, log

_POLL_S = 0.02
_FIRST_DELAY_S, _LONGEST_DELAY_S = 1.0, 60.0
# A failure this long after the one before starts a new count.
_FORGIVEN_AFTER_S = 600.0


class BackOff:
    """Counts failures in a row, and doubles the delay after each."""

    def __init__(self) -> None:
        self.num_failures = 0
        self.retry_at = 0.0
        """Infinite once there will be no further try."""

    @property
    def delay_s(self) -> float:
        return self.retry_at - time.monotonic()

    def fail(self) -> None:
        now = time.monotonic()
        if now - self.retry_at > _FORGIVEN_AFTER_S:
            self.num_failures = 0
        delay_s = _FIRST_DELAY_S * 2 ** min(self.num_failures, 16)
        self.retry_at = now + min(delay_s, _LONGEST_DELAY_S)
        self.num_failures += 1


class Supervisor:
    """Makes one change to its model at a time. Only a replica's restart runs beside those."""

    def __init__(
        self,
        model: HostedModel,
        budget: Budget | None,
        max_restarts: int,
        describe: Callable[[], Awaitable[None]],
    ) -> None:
        self._model, self._budget, self._describe = model, budget, describe
        self._max_restarts = max_restarts
        self._change: asyncio.Task[None] | None = None
        self._replica_restart: asyncio.Task[None] | None = None
        self._back_off, self._replica_back_off = BackOff(), BackOff()

    @property
    def tasks(self) -> list[asyncio.Task[None]]:
        return [each for each in (self._change, self._replica_restart) if each and not each.done()]

    @property
    def _is_changing(self) -> bool:
        return self._change is not None and not self._change.done()

    def describe(self) -> asyncio.Task[None]:
        """Start to download and check the model."""
        return self._begin(self._check_files())

    def wake(self) -> asyncio.Task[None] | None:
        """Return the change in progress, or start a load. None if it is too soon to try again."""
        if self._is_changing:
            return self._change
        if self._model.state == "failed" and self._back_off.delay_s > 0:
            return None
        return self._begin(self._restart() if self._model.has_died else self._load())

    def check(self) -> None:
        """Start whatever is due: a restart, or a sleep."""
        model = self._model
        if self._is_changing:
            return
        if model.has_died:
            self._begin(self._restart())
        elif self._is_sleepy:
            self._begin(self._sleep())
        elif not self.tasks and self._lacks_replicas:
            self._replica_restart = asyncio.create_task(self._restart_replicas())

    def _fail_load(self, error: Exception) -> None:
        self._model.note_failure("load", error)
        self._model.state = "failed"
        self._back_off.fail()
        if self._budget and self._budget.is_shared:  # A lone model's error ends the process.
            log.warning(f"{self._model.name} cannot load. {self._model.error}")

    def _begin(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._change = asyncio.create_task(work)
        return self._change

    async def _check_files(self) -> None:
        self._model.state = "loading"
        try:
            await self._describe()
            self._model.state = "unloaded"
        except Exception as error:
            self._fail_load(error)

    async def _load(self) -> None:
        had_failed = self._model.state == "failed"
        try:
            if self._budget and not self._model.preview:
                await self._describe()
            await self._bring_up("loading")
            if had_failed:  # Those tries were no restarts.
                self._back_off = BackOff()
        except Exception as error:
            await self._model.close()
            self._fail_load(error)

    async def _bring_up(self, state: State, suspension: State | None = None) -> None:
        model = self._model
        while model.is_draining and model.state == "ready":  # It may not have to go after all.
            await asyncio.sleep(_POLL_S)
        if model.state == "ready":
            return
        async with model.changing:
            model.state = state
            if self._budget is None:
                if not (model.engine and await model.wake()):
                    await model.start()
            elif not await self._budget.load(model):
                model.state = "asleep" if model.engine else "unloaded"
                return
            if suspension:
                await model.suspend(suspension)
        model.state, model.error, model.last_used = "ready", "", time.monotonic()
        model.admit()  # before another model that wants its room can take it for idle
        log.info(f"{model.name} is ready.")

    @property
    def _is_sleepy(self) -> bool:
        model = self._model
        is_due = time.monotonic() - model.last_used > (model.entry.idle_sleep_s or math.inf)
        return is_due and model.is_ready and not (model.running or model.is_suspended)

    async def _sleep(self) -> None:
        if self._is_sleepy:
            log.info(f"{self._model.name} is idle, and sleeps.")
            await (self._budget.sleep(self._model) if self._budget else self._model.sleep())

    async def _restart(self) -> None:
        """Replace an engine that has failed, waiting longer before each further try."""
        model = self._model
        async with model.changing:
            if not model.has_died:  # A sleep that failed has closed it since.
                return
            suspension = model.shown_state if model.is_suspended else None
            was_asleep, model.state = model.state == "asleep", "restarting"
            await model.bury()
        self._replica_back_off = BackOff()
        if was_asleep:
            model.state = "unloaded"
            return
        while self._may_retry(self._back_off, "has failed", model.error):
            await asyncio.sleep(self._back_off.delay_s)
            try:
                await self._bring_up("restarting", suspension)
                return
            except Exception as error:
                model.note_failure("load", error)
                await model.close()
        model.state = "failed"

    @property
    def _lacks_replicas(self) -> bool:
        model = self._model
        if not model.is_ready or model.is_suspended or self._replica_back_off.retry_at == math.inf:
            return False
        return (stats := model.stats()) is not None and stats.lost_replicas > 0

    async def _restart_replicas(self) -> None:
        model = self._model
        model.failures["replica"] += 1
        if not self._may_retry(self._replica_back_off, "lacks a replica", "The others serve."):
            return
        await asyncio.sleep(self._replica_back_off.delay_s)
        if not (model.is_ready and model.engine):
            return
        model.running.add(self)  # It must not sleep meanwhile.
        try:
            await model.engine.restart_replicas()
            log.info(f"{model.name} has all its replicas again.")
        except UnsupportedError:  # Its executor can only start them all.
            if not self._is_changing:
                self._begin(self._reload())
        except BedplateError as error:
            log.warning(f"A replica of {model.name} cannot restart. {error}")
        finally:
            model.running.discard(self)

    async def _reload(self) -> None:
        """Let the open requests finish, and start a new engine. Later requests wait for it."""
        model = self._model
        async with model.changing:
            model.state = "restarting"
            while model.running:
                await asyncio.sleep(_POLL_S)
            await model.close()
        await self._load()

    def _may_retry(self, back_off: BackOff, event: str, detail: str) -> bool:
        back_off.fail()
        name, most = self._model.name, self._max_restarts
        if back_off.num_failures > most:
            back_off.retry_at = math.inf
            log.warning(f"{name} {event}, and --max-restarts={most} is used up. {detail}")
            return False
        log.warning(f"{name} {event}, and restarts in {back_off.delay_s:.0f} s. {detail}")
        return True
