"""`wrap_in_hpu_graph`: one captured graph for each form that the arguments take."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from bedplate_hpu.simulator.card import Card
from bedplate_testing.simulation import Graph


class _HpuGraph:
    """With the tensor cache, it keeps its temporaries and the first call's tensors, and copies
    later arguments over those. Without, it borrows both for each replay.
    """

    def __init__(
        self, card: Card, forward: Callable[[], Any], inputs: list[Tensor], *, caches_tensors: bool
    ) -> None:
        self._card = card
        self._device = device = card.simulated
        self._cached_inputs = inputs if caches_tensors else None
        self._graph = Graph(device, keeps_operands=True, freezes_uploads=True)
        with card.using_workspace(), self._graph.capture(() if caches_tensors else inputs):
            self._outputs = forward()
        device.compiles += 1
        self._workspace = device.reserve(self._graph.workspace_bytes if caches_tensors else 0)

    def replay(self, inputs: list[Tensor]) -> Any:
        if self._cached_inputs is None:
            with self._card.using_workspace():
                workspace = self._device.reserve(self._graph.workspace_bytes)
            self._graph.replay(inputs)
            del workspace
        else:
            self._refill(self._cached_inputs, inputs)
            self._graph.replay()
        return self._outputs

    def _refill(self, cached_inputs: list[Tensor], inputs: list[Tensor]) -> None:
        # These copies are part of the replay, not a lazy graph of their own.
        watcher, self._device.watcher = self._device.watcher, None
        try:
            for cached, given in zip(cached_inputs, inputs, strict=True):
                if cached is not given:
                    cached.copy_(given)
        finally:
            self._device.watcher = watcher


def wrap_in_hpu_graph(
    card: Card,
    module: torch.nn.Module,
    asynchronous: bool = False,
    disable_tensor_cache: bool = False,
    dry_run: bool = False,
    max_graphs: int | None = None,
) -> torch.nn.Module:
    if (variable := os.environ.get("PT_HPUGRAPH_DISABLE_TENSOR_CACHE")) is not None:
        disable_tensor_cache = variable == "1"
    original = module.forward
    graphs: dict[Hashable, _HpuGraph] = {}

    def forward(*args: Any, **kwargs: Any) -> Any:
        bypass = kwargs.pop("bypass_hpu_graphs", False)
        key = None if bypass else _key((args, kwargs))
        if bypass or (key not in graphs and len(graphs) == max_graphs):
            return original(*args, **kwargs)
        card.mark_step()
        inputs = list(_device_tensors((args, kwargs)))
        if key not in graphs:
            graphs[key] = _HpuGraph(
                card,
                lambda: original(*args, **kwargs),
                inputs,
                caches_tensors=not disable_tensor_cache,
            )
        return graphs[key].replay(inputs)

    vars(module).update(forward=forward, clear_cache=graphs.clear)
    return module


def _key(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.storage_offset()
    if isinstance(value, dict):
        return _key(list(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return hash(value)


def _device_tensors(value: Any) -> Iterator[Tensor]:
    """Tensors inside any other object are not inputs: the graph keeps those that it first saw."""
    if isinstance(value, Tensor) and not value.is_cpu:
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _device_tensors(part)
