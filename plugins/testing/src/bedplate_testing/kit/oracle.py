"""The truth: the core's reference ops, in float32 on the host."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bedplate import Engine
from bedplate.plugin import (
    ALL_LAYERS,
    FEATURES,
    AttentionSpec,
    Capabilities,
    Device,
    Manifest,
    MemoryBudget,
    MemoryReading,
    Ops,
    Probe,
    ShortConvSpec,
    Step,
    WeightSpec,
    hookimpl,
)
from bedplate_testing.kit.installed import add_on_names
from bedplate_testing.kit.spy import Spy

if TYPE_CHECKING:
    from torch import Tensor

_NOMINAL_BYTES = 1 << 40


class _Host(Device):
    """A device plugin that replaces nothing, but for the values of the given weights."""

    manifest = Manifest(contract=1, name="conformance-oracle", features=frozenset(FEATURES))
    capabilities = Capabilities(layers=(*ALL_LAYERS, ShortConvSpec))

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights

    def memory(self) -> MemoryReading:
        return MemoryReading(total_bytes=_NOMINAL_BYTES, free_bytes=_NOMINAL_BYTES, used_bytes=0)

    @hookimpl
    def bedplate_probe(self) -> Probe:
        return Probe(present=True, detail="the host")

    @hookimpl
    def bedplate_init_device(self) -> Device:
        return self

    @hookimpl
    def bedplate_ops(self, fallback: Ops) -> Ops:
        weights = self._weights

        class Replacing(Ops):
            def pack(self, spec: WeightSpec, tensor: Tensor) -> Any:
                return self.fallback.pack(spec, weights.get(spec.name, tensor))

        return Replacing(fallback)

    @hookimpl
    def bedplate_determine_memory(self) -> MemoryBudget:
        return MemoryBudget(total_bytes=_NOMINAL_BYTES, items=())


class Oracle:
    """It imports torch, so start the device first. Any thread may then use it."""

    def __init__(
        self,
        folder: Path | str,
        weights: Mapping[str, Tensor] | None = None,
        kind: type[Spy] = Spy,
        *,
        has_add_ons: bool = False,
    ) -> None:
        """`weights` take the place of the checkpoint's, by name. A `kind` of spy may add hooks."""
        spy = kind(lambda config, cost: cost.total_bytes(config.max_blocks_per_seq))
        with _without_our_variables():
            self._engine = Engine(
                folder,
                plugins=[_Host(weights or {}), spy],
                disabled_plugins=() if has_add_ons else add_on_names(),
                dtype="float32",
                max_num_seqs=1,
                enable_prefix_caching=False,
                executor="in-process",
            )
        self.ops, self._cache = spy.parts.ops, spy.parts.cache
        self._model = spy.parts.runner.model

    def weight(self, name: str) -> Tensor:
        return self.ops.unpack(self._model.weights[name])

    def cached(self, token_ids: Sequence[int], layer: int) -> list[Tensor]:
        """Return what a layer caches of these tokens: keys and values, `[tokens, heads, size]`."""
        batch = self.ops.prepare(self._step(token_ids), self._cache)
        self._model.forward(batch, self._cache)
        return [x.flatten(0, 1)[: len(token_ids)].clone() for x in self._cache.layers[layer]]

    def logits(self, token_ids: Sequence[int]) -> Tensor:
        return self._engine.logits(token_ids)

    def embed(self, inputs: Sequence[Sequence[int]]) -> Tensor:
        return self._engine.embed(inputs)

    def attention(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend over one whole sequence."""
        spec = self._engine.plan.config.model.layers[layer]
        assert isinstance(spec, AttentionSpec)
        batch = self.ops.prepare(self._step([0] * len(query)), self._cache)
        return self.ops.attention(query, key, value, batch, self._cache.layers[layer], spec)

    def close(self) -> None:
        self._engine.close()

    def _step(self, token_ids: Sequence[int]) -> Step:
        return Step(
            token_ids=token_ids,
            query_lens=[len(token_ids)],
            cached_lens=[0],
            block_tables=[range(-(-len(token_ids) // self._cache.block_size))],
            rows=[],
            state_slots=[0],
        )


@contextmanager
def _without_our_variables() -> Iterator[None]:
    """`BEDPLATE_*` settings and options are meant for the device under test."""
    names = [name for name in os.environ if name.startswith("BEDPLATE_")]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)
