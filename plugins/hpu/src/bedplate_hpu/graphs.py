"""The three ways to run a model's layers on a padded pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from habana_frameworks.torch import hpu
from habana_frameworks.torch.core import mark_step
from torch import Tensor

from bedplate.plugin import Batch, Cache, Layer, Model, Weight
from bedplate_hpu.cache import LayerCache
from bedplate_hpu.compiler import Compiler, Eager
from bedplate_hpu.masks import look_up_rotation, make_shared
from bedplate_hpu.options import HpuOptions
from bedplate_hpu.padding import PromptMetadata, Shared


def _begin(
    model: Model,
    batch: Batch,
    block_size: int,
    windows: Sequence[int | None],
    tables: Sequence[Weight],
) -> tuple[Tensor, Shared]:
    rows = batch.positions if batch.rope_rows is None else batch.rope_rows
    rotations = {table.spec.name: look_up_rotation(table, rows) for table in tables}
    return model.embed(batch), make_shared(batch.attention[0], block_size, windows, rotations)


def _call_layer(layer: Layer, hidden: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
    return layer(hidden, batch, layer_cache)


def _call_recurrent(
    layer: Layer, hidden: Tensor, batch: Batch, states: Sequence[Tensor], slots: Tensor
) -> tuple[Tensor, Sequence[Tensor]]:
    rows = tuple(state.index_select(0, slots) for state in states)
    return layer(hidden, batch, rows), rows


def _write_states(states: Sequence[Tensor], slots: Tensor, rows: Sequence[Tensor]) -> None:
    for state, new in zip(states, rows, strict=True):
        state.index_copy_(0, slots, new)


def _end(model: Model, hidden: Tensor, rows: Tensor) -> Tensor:
    return model.logits(model.final_norm(model.ops.select_rows(hidden, rows)))


class EagerLayers:
    summary = "none: op by op"
    compiler = Eager()

    def __init__(self, model: Model, cache: Cache, options: HpuOptions) -> None:
        self._model = model
        self._cache = cache
        self._layers_per_launch = options.layers_per_launch
        paged = (spec for spec in model.config.model.layers if spec.token_shapes)
        self._windows = tuple(dict.fromkeys(getattr(x, "sliding_window", None) for x in paged))
        self._tables = tuple(x for x in model.weights.values() if x.spec.role == "rotary_table")

    def run(self, batch: Batch) -> Tensor:
        """Return the last layer's output, which is valid until the next call."""
        model, mark = self._model, self.compiler.mark
        model.ops.select_adapters(batch)
        mark(batch.tensors())
        hidden, shared = self.compiler(_begin)(
            model, batch, self._cache.block_size, self._windows, self._tables
        )
        mark([shared.owned_by, *shared.masks.values()], axes=2)
        mark(x for pair in shared.rotations.values() for x in pair)
        batch = replace(batch, attention=(batch.attention[0]._replace(shared=shared),))
        layers = zip(model.layers, self._cache.layers, strict=True)
        for index, (layer, layer_cache) in enumerate(layers):
            # In lazy mode, equal layers then make equal graphs, which compile once.
            if index % self._layers_per_launch == 0:
                mark_step()
            mark([hidden])
            hidden = self._run_layer(layer, hidden, batch, layer_cache)
        mark_step()
        return hidden

    def logits(self, hidden: Tensor, batch: Batch) -> Tensor:
        self._model.ops.select_adapters(batch)  # A replayed graph has not.
        self.compiler.mark([hidden])
        logits = self.compiler(_end)(self._model, hidden, batch.rows)
        mark_step()
        return logits

    def clear(self) -> None:
        """Drop the graphs, and the addresses that they hold."""

    def _run_layer(self, layer: Layer, hidden: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        return self.compiler(_call_layer)(layer, hidden, batch, layer_cache)


class CompiledLayers(EagerLayers):
    summary = "torch.compile with hpu_backend, a layer at a time"

    def __init__(self, model: Model, cache: Cache, options: HpuOptions, compiler: Compiler) -> None:
        super().__init__(model, cache, options)
        self.compiler = compiler

    def _run_layer(self, layer: Layer, hidden: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        """A graph copies an input that it reads and then writes, so another writes the state."""
        if isinstance(layer_cache, LayerCache) or not layer_cache:
            return super()._run_layer(layer, hidden, batch, layer_cache)
        [run] = batch.runs
        in_order = torch.arange(len(run.state_slots)).to(hidden.device)
        self.compiler.mark([in_order])
        own = replace(batch, runs=(run._replace(state_slots=in_order),))
        call = self.compiler(_call_recurrent, may_break=True)
        hidden, rows = call(layer, hidden, own, layer_cache, run.state_slots)
        self.compiler.mark(rows)
        self.compiler(_write_states)(layer_cache, run.state_slots, rows)
        return hidden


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
            bypass_hpu_graphs=self._is_long(batch),
        )
        return hidden

    def clear(self) -> None:
        self._graphed.clear_cache()

    def _is_long(self, batch: Batch) -> bool:
        """A long prompt's graph would hold much memory, to save launches that hardly count."""
        [metadata], settings = batch.attention, self._model.config.settings
        if not isinstance(metadata, PromptMetadata) or metadata.context is None:
            return False
        context = (len(metadata.context) - 1) * settings.block_size
        return len(batch.token_ids) + context > settings.max_num_batched_tokens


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
