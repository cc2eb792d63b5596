"""`Budget`: divides each device's memory among the models, and makes room for one that wakes."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

from bedplate_server.hosting.memory import (
    CacheShare,
    estimate,
    has_free_cache,
    room_alone,
    too_large,
    weights_bytes,
)
from bedplate_server.hosting.model import HostedModel, log

_POLL_S = 0.02
# After this long without a model falling idle, a busy one is made to. Otherwise steady traffic to
# it would keep the other waiting for ever.
_PATIENCE_S = 5.0


class Budget:
    """The models that are awake on a device must together fit its budget."""

    def __init__(self, models: Sequence[HostedModel], given_bytes: int | None) -> None:
        self.is_shared = len(models) > 1
        self._models = models
        self._given_bytes = given_bytes
        self._found_bytes: dict[str | None, int] = {}
        self._moving: dict[HostedModel, int] = {}
        """The models that are loading, waking or falling asleep, and the bytes that they hold."""
        self._line: list[HostedModel] = []
        """Those that wait for room. Only a device's first may take it from others."""
        self._evicted_for: dict[HostedModel, HostedModel] = {}
        # New engines start one at a time, since each measures what it takes.
        self._starting = asyncio.Lock()
        self._measuring: CacheShare | None = None

    def size_bytes(self, device: str | None) -> int | None:
        """Return a device's budget. By default, the first model to load on it shows that."""
        return self._given_bytes or self._found_bytes.get(device)

    async def load(self, model: HostedModel) -> bool:
        """Make room, and wake or load the model. Return False if nobody wants it any more."""
        if model.engine:
            if not await self._make_room(model, model.footprint.total_bytes):
                return False
            with self._holding(model, model.footprint.total_bytes):
                if await model.wake():
                    return True
        async with self._starting:
            share = self._share(model)
            needed_bytes = self._estimate(model, share)
            if not await self._make_room(model, needed_bytes):
                return False
            with self._holding(model, needed_bytes):
                await self._start(model, share)
                await self.evict_idle(model)  # The estimate may have been low.
        return True

    async def sleep(self, model: HostedModel, *, closes: bool = False) -> None:
        with self._holding(model, model.footprint.total_bytes):
            await model.sleep(closes=closes)

    @asynccontextmanager
    async def room_for(self, model: HostedModel) -> AsyncIterator[None]:
        """Keep room for a model that an admin wakes or loads in the block."""
        if model.is_suspended:
            await self._make_room(model, model.footprint.total_bytes)
        with self._holding(model, model.footprint.total_bytes):
            yield
        await self.evict_idle(model)

    async def evict_idle(self, model: HostedModel) -> None:
        while self._lacks_room(model, model.footprint.total_bytes):
            if (first := self._first_to_go(model)) is None or first.running:
                return
            await self._evict(first, model)

    async def _start(self, model: HostedModel, share: CacheShare) -> None:
        share.disturbances.extend(x.name for x in self._moving if x is not model)
        self._measuring = share
        try:
            await model.start([share])
        finally:
            self._measuring = None
        assert model.engine
        plan = model.engine.plan
        model.footprint = share.footprint(plan)
        if "memory_utilization" not in model.entry.own.settings:  # That would be its own limit.
            self._found_bytes.setdefault(model.device, room_alone(plan.config, plan.budget))

    @contextmanager
    def _holding(self, model: HostedModel, size_bytes: int) -> Iterator[None]:
        if self._measuring:
            self._measuring.disturbances.append(model.name)
        self._moving[model] = size_bytes
        try:
            yield
        finally:
            self._moving.pop(model, None)

    def _share(self, model: HostedModel) -> CacheShare:
        others = [each for each in self._beside(model) if each.state != "failed"]
        unsized = [each.preview for each in others if each.preview and not each.is_sized]
        return CacheShare(
            budget_bytes=self.size_bytes(model.device),
            others_bytes=sum(each.footprint.total_bytes for each in others),
            num_caches=1 + sum(has_free_cache(each.config) for each in unsized),
            expected_weights_bytes=model.footprint.weights_bytes,
        )

    def _estimate(self, model: HostedModel, share: CacheShare) -> int:
        """Return what a new engine will take. One that cannot fit must not evict the others."""
        assert model.preview
        config, (weights, activations, cache) = model.preview.config, model.footprint
        if (budget_bytes := share.budget_bytes) is None:
            return model.footprint.total_bytes
        # Quantising may take a weight well below the byte that the estimate gives it.
        shards = config.settings.replica_size * (2 if config.settings.quantization else 1)
        if (least_bytes := weights_bytes(model.preview) // shards) > budget_bytes:
            raise too_large(least_bytes, budget_bytes)
        if has_free_cache(config):
            cache = share.cache_bytes(budget_bytes, weights + activations, _least_cache(model))
        return weights + activations + cache

    async def _make_room(self, model: HostedModel, needed_bytes: int) -> bool:
        """Put others to sleep until it fits. Return False if it would wait for nobody's sake."""
        impatient, drained = time.monotonic() + _PATIENCE_S, None
        self._line.append(model)
        try:
            # One that has made room must not take it back, or the other might never have enough.
            while self._lacks_room(model, needed_bytes) or model in self._evicted_for:
                is_first = model is next(x for x in self._line if x.device == model.device)
                first = self._first_to_go(model) if is_first else None
                if first and not first.running:
                    await self._evict(first, model)
                    continue
                if not (model.waiting or model.running or self._moving):
                    return False
                if first and time.monotonic() > impatient:
                    drained, first.is_draining = first, True
                await asyncio.sleep(_POLL_S)
            return True
        finally:
            self._line.remove(model)
            self._evicted_for = {x: by for x, by in self._evicted_for.items() if by is not model}
            for each in self._beside(model) if drained else ():
                each.is_draining = False

    def _lacks_room(self, model: HostedModel, needed_bytes: int) -> bool:
        others, budget_bytes = self._beside(model), self.size_bytes(model.device)
        held = (self._moving.get(x, x.footprint.total_bytes * _is_awake(x)) for x in others)
        return budget_bytes is not None and sum(held) > max(0, budget_bytes - needed_bytes)

    def _first_to_go(self, model: HostedModel) -> HostedModel | None:
        """Return the least recently used of the idle models, or else of the busy ones."""
        awake = [x for x in self._beside(model) if _is_awake(x) and x not in self._moving]
        awake = [each for each in awake if self._is_oversized(each)] or awake
        return min(
            awake, key=lambda x: (bool(x.running), not x.is_draining, x.last_used), default=None
        )

    async def _evict(self, model: HostedModel, other: HostedModel) -> None:
        log.info(f"{model.name} sleeps, to make room for {other.name}.")
        if other in self._line:
            self._evicted_for[model] = other
        if is_oversized := self._is_oversized(model):  # Only a new engine has a smaller cache.
            model.footprint = model.footprint._replace(cache_bytes=_least_cache(model))
            model.is_sized = False
        await self.sleep(model, closes=is_oversized)

    def _is_oversized(self, model: HostedModel) -> bool:
        """Whether its cache took the room of a model that had failed, and all could fit at once."""
        models = [x for x in (model, *self._beside(model)) if x.state != "failed"]
        least_bytes = sum(sum(x.footprint[:2]) + _least_cache(x) for x in models)
        fits = least_bytes <= (self.size_bytes(model.device) or 0)
        return fits and model.footprint.cache_bytes > _least_cache(model)

    def _beside(self, model: HostedModel) -> list[HostedModel]:
        return [each for each in self._models if each is not model and each.device == model.device]


def _is_awake(model: HostedModel) -> bool:
    return model.state == "ready" and not (model.is_suspended or model.has_died)


def _least_cache(model: HostedModel) -> int:
    if model.preview and has_free_cache(model.preview.config):
        return min(estimate(model.preview).cache_bytes, model.footprint.cache_bytes)
    return model.footprint.cache_bytes
