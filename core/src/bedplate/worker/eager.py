"""The innermost runner."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from bedplate.plugin import Cache, MemoryTag, Model, Runner, Step

if TYPE_CHECKING:
    from torch import Tensor


class EagerRunner(Runner):
    """Runs the model op by op."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._cache: Cache | None = None

    @property
    def model(self) -> Model:
        return self._model

    def run(self, step: Step) -> Tensor:
        if self._cache is None:
            raise RuntimeError("no cache is bound: an outer runner did not pass `bind` on")
        return self._model.forward(self._model.ops.prepare(step, self._cache), self._cache)

    def bind(self, cache: Cache) -> None:
        self._cache = cache

    def check_sleep(self) -> None:
        """It can."""

    def release(self, tags: Collection[MemoryTag]) -> None:
        if "kv_cache" in tags:
            self._cache = None

    def restore(self, tags: Collection[MemoryTag]) -> None:
        """Nothing was captured."""

    def describe(self) -> Mapping[str, str]:
        return {"graph": "none: the model runs op by op"}

    def counters(self) -> Mapping[str, int]:
        return {}

    def close(self) -> None:
        self._cache = None
