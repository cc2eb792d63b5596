"""`Budget`: divides each device's memory among the models, and makes room for one that wakes."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence

from bedplate_server.hosting.memory import (
    CacheShare,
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
        self._models = models
        self._given_bytes = given_bytes
        self._found_bytes: dict[str | None, int] = {}

    def size_bytes(self, device: str | None) -> int | None:
        """Return a device's budget. By default, the first model to load on it shows that."""
        return self._given_bytes or self._found_bytes.get(device)

    async def load(self, model: HostedModel) -> None:
        """Make room, and load or wake the model. Only one call may run at a time."""
        assert model.preview
        share, needed_bytes = self._share(model), model.footprint.total_bytes
        if (budget_bytes := share.budget_bytes) is not None:
            if not model.is_measured:
                needed_bytes = self._estimate(model, share, budget_bytes)
            await self._make_room(model, min(needed_bytes, budget_bytes), waits=True)
        await model.load([share])
        assert model.engine
        plan = model.engine.plan
        self._found_bytes.setdefault(model.device, room_alone(plan.config, plan.budget))
        await self._make_room(model, model.footprint.total_bytes, waits=False)

    def _estimate(self, model: HostedModel, share: CacheShare, budget_bytes: int) -> int:
        """Return what a first load will take. One that cannot fit must not evict the others."""
        assert model.preview
        config = model.preview.config
        shards = config.settings.tensor_parallel_size * config.settings.pipeline_parallel_size
        # Quantising may take a weight well below the byte that the estimate gives it.
        least_bytes = (
            weights_bytes(model.preview) // shards // (2 if config.settings.quantization else 1)
        )
        if least_bytes > budget_bytes:
            raise too_large(least_bytes, budget_bytes)
        weights, activations, cache = model.footprint
        if has_free_cache(config):
            cache = share.cache_bytes(budget_bytes, weights + activations, cache)
        return weights + activations + cache

    def _share(self, model: HostedModel) -> CacheShare:
        others = [each for each in self._beside(model) if each.state != "failed"]
        unsized = [each.preview for each in others if each.preview and not each.is_measured]
        return CacheShare(
            budget_bytes=self.size_bytes(model.device),
            others_bytes=sum(each.footprint.total_bytes for each in others),
            num_caches=1 + sum(has_free_cache(each.config) for each in unsized),
        )

    def _beside(self, model: HostedModel) -> list[HostedModel]:
        return [each for each in self._models if each is not model and each.device == model.device]

    async def _make_room(self, model: HostedModel, needed_bytes: int, *, waits: bool) -> None:
        """Put the least recently used idle models to sleep, until this one fits."""
        budget_bytes, impatient = self.size_bytes(model.device) or 0, time.monotonic() + _PATIENCE_S
        try:
            while True:
                awake = [each for each in self._beside(model) if each.state == "ready"]
                awake = [each for each in awake if not (each.is_suspended or each.has_died)]
                held_bytes = sum(each.footprint.total_bytes for each in awake)
                if not awake or held_bytes + needed_bytes <= budget_bytes:
                    return
                first = min(awake, key=lambda x: (bool(x.running), not x.is_draining, x.last_used))
                if not first.running:
                    log.info(f"{first.name} sleeps, to make room for {model.name}.")
                    await first.sleep()
                elif waits:
                    first.is_draining = time.monotonic() > impatient
                    await asyncio.sleep(_POLL_S)
                else:
                    return
        finally:
            for each in self._models:
                each.is_draining = False
