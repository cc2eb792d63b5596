"""The three ways to run a model's layers on a padded pass."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from habana_frameworks.torch import hpu
from habana_frameworks.torch.core import mark_step
from torch import Tensor

from bedplate.plugin import Batch, Cache, Layer, Model
from bedplate_hpu.options import HpuOptions


def _call_layer(layer: Layer, hidden: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
    return layer(hidden, batch, layer_cache)


class EagerLayers:
    summary = "none: op by op"
    _call: Callable[[Layer, Tensor, Batch, Any], Tensor]

    def __init__(self, model: Model, cache: Cache, options: HpuOptions) -> None:
        self._model = model
        self._cache = cache
        self._layers_per_launch = options.layers_per_launch
        self._call = _call_layer

    def run(self, batch: Batch) -> Tensor:
        """Return the last layer's output, which is valid until the next call."""
        self._model.ops.select_adapters(batch)
        hidden = self._model.embed(batch)
        layers = zip(self._model.layers, self._cache.layers, strict=True)
        for index, (layer, layer_cache) in enumerate(layers):
            # In lazy mode, equal layers then make equal graphs, which compile once.
            if index % self._layers_per_launch == 0:
                mark_step()
            hidden = self._call(layer, hidden, batch, layer_cache)
        mark_step()
        return hidden

    def expect(self, num_buckets: int) -> None:
        """Make room for the graphs of this many buckets."""

    def clear(self) -> None:
        """Drop the graphs, and the addresses that they hold."""


class CompiledCall:
    """Its graphs take weights and caches as inputs, so they outlast both."""

    def __init__(self, options: HpuOptions) -> None:
        # Dynamo keeps and counts graphs by code object, so a copy keeps ours apart from others'.
        self._code = _call_layer.__code__.replace()
        self.call: Callable[[Layer, Tensor, Batch, Any], Tensor] = torch.compile(
            FunctionType(self._code, globals()),
            backend="hpu_backend",
            dynamic=False,
            fullgraph=options.full_graph,
        )

    def close(self) -> None:
        torch._dynamo.eval_frame.remove_from_cache(self._code)


class CompiledLayers(EagerLayers):
    summary = "torch.compile with hpu_backend, a layer at a time"

    def __init__(
        self, model: Model, cache: Cache, options: HpuOptions, compiled: CompiledCall
    ) -> None:
        super().__init__(model, cache, options)
        self._call = compiled.call

    def expect(self, num_buckets: int) -> None:
        # A bucket has a graph for each kind of layer, and dynamo's default is 8 graphs in all.
        limit, dynamo = 1 + 5 * num_buckets, torch._dynamo.config
        dynamo.cache_size_limit = max(dynamo.cache_size_limit, limit)
        dynamo.accumulated_cache_size_limit = max(dynamo.accumulated_cache_size_limit, 8 * limit)


class GraphedLayers(EagerLayers):
    summary = "HPU graphs, in lazy mode"

    def __init__(self, model: Model, cache: Cache, options: HpuOptions) -> None:
        super().__init__(model, cache, options)
        module = _AsModule(EagerLayers(model, cache, options))
        self._graphed = hpu.wrap_in_hpu_graph(module, disable_tensor_cache=True)

    def run(self, batch: Batch) -> Tensor:
        # Graphs are keyed by their arguments, so those are only tensors and tuples, and not rows.
        hidden: Tensor = self._graphed(
            batch.token_ids,
            batch.positions,
            batch.attention,
            batch.runs,
            batch.adapters[:1],
            batch.rope_rows,
        )
        return hidden

    def clear(self) -> None:
        self._graphed.clear_cache()


class _AsModule(torch.nn.Module):
    def __init__(self, layers: EagerLayers) -> None:
        super().__init__()
        self._layers = layers

    def forward(
        self,
        token_ids: Tensor,
        positions: Tensor,
        attention: Any,
        runs: Any,
        adapters: Any,
        rope_rows: Tensor | None,
    ) -> Tensor:
        # No layer reads `rows`, or their adapters.
        batch = Batch(
            token_ids=token_ids,
            positions=positions,
            rows=positions,
            attention=attention,
            runs=runs,
            adapters=adapters,
            rope_rows=rope_rows,
        )
        return self._layers.run(batch)
