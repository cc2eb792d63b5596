"""Decode steps as `NPUGraph`s. Every other step runs op by op."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from bedplate.plugin import (
    Batch,
    Cache,
    Config,
    MemoryTag,
    Progress,
    Runner,
    RunStep,
    SequenceShape,
    Step,
    WarmUp,
)
from bedplate_ascend.device import AscendDevice
from bedplate_ascend.errors import explaining_memory

if TYPE_CHECKING:
    from torch import Tensor


class Shape(NamedTuple):
    num_seqs: int
    table_width: int


class _Captured(NamedTuple):
    graph: Any
    inputs: Batch
    logits: Tensor


class GraphRunner(Runner):
    def __init__(
        self,
        inner: Runner,
        config: Config,
        device: AscendDevice,
        sizes: Sequence[int],
        table_widths: Sequence[int],
    ) -> None:
        super().__init__(inner)
        self._config = config
        self._npu = device.npu
        counts = {min(size, config.settings.max_num_seqs) for size in sizes}
        self.shapes = sorted(Shape(count, width) for count in counts for width in table_widths)
        self._captured: dict[Shape, _Captured] = {}
        self._pool = None
        self._cache: Cache | None = None
        self._num_captures = 0

    def run(self, step: Step) -> Tensor:
        shape, cache = self._shape_for(step), self._cache
        if shape is None or cache is None:
            return self.inner.run(step)
        batch = self.model.ops.prepare(step.padded(cache, *shape), cache)
        if shape not in self._captured:
            with explaining_memory("capturing a graph", "Raise the device's workspace_share."):
                self._captured[shape] = self._capture(shape, cache)
        graph, inputs, logits = self._captured[shape]
        for target, source in zip(inputs.tensors(), batch.tensors(), strict=True):
            target.copy_(source)
        graph.replay()
        return logits.cpu()[list(step.rows)]

    def warm_up(self, run_step: RunStep, progress: Progress) -> str:
        """Capture the largest first, so that the others fit in the pool that it leaves."""
        if not self._config.settings.warm_up:
            return f"{len(self.shapes)} decode graphs to capture, unless a runner takes their steps"
        for done, shape in enumerate(reversed(self.shapes), start=1):
            length = shape.table_width * self._config.settings.block_size
            cached_len = min(length, self._config.max_model_len) - 1
            run_step([SequenceShape(query_len=1, cached_len=cached_len)] * shape.num_seqs)
            if not self._captured:
                return "captured no graph, since another runner takes the decode steps"
            progress("Capturing graphs", done, len(self.shapes))
        return f"captured {len(self._captured)} decode graphs"

    def bind(self, cache: Cache) -> None:
        self._cache = cache
        self.inner.bind(cache)

    def release(self, tags: Collection[MemoryTag]) -> None:
        self._captured.clear()
        self._pool = None
        if "kv_cache" in tags:
            self._cache = None
        self.inner.release(tags)

    def describe(self) -> Mapping[str, str]:
        sizes = ", ".join(map(str, sorted({shape.num_seqs for shape in self.shapes})))
        return {**self.inner.describe(), "graph": f"NPUGraph, for decoding {sizes} sequences"}

    def counters(self) -> Mapping[str, int]:
        return {**self.inner.counters(), "compiles": self._num_captures}

    def close(self) -> None:
        self._captured.clear()
        self.inner.close()

    def _shape_for(self, step: Step) -> Shape | None:
        if step.kind == "profile" or not step.is_decode:
            return None
        count = len(step.token_ids)
        width = max(step.cached_lens) // self._config.settings.block_size + 1
        return next(
            (s for s in self.shapes if s.num_seqs >= count and s.table_width >= width), None
        )

    def _capture(self, shape: Shape, cache: Cache) -> _Captured:
        # Not a real step, whose recurrent state would advance here and again in the replay.
        blank = Step.made_up([SequenceShape(query_len=1)], cache).padded(cache, *shape)
        batch = self.model.ops.prepare(blank, cache)
        # A kernel sets itself up on its first call, which it cannot do during a capture.
        self.model.forward(batch, cache)
        self._pool = self._pool or self._npu.graph_pool_handle()
        graph = self._npu.NPUGraph()
        with self._npu.graph(graph, pool=self._pool):
            logits = self.model.forward(batch, cache)
        self._num_captures += 1
        return _Captured(graph, batch, logits)


def warm_up(runner: Runner, run_step: RunStep, progress: Progress, atb_note: str) -> WarmUp:
    """Capture the graphs, if there is a `GraphRunner` under whatever was put around it."""
    started = time.perf_counter()
    layer: Runner | None = runner
    while layer is not None and not isinstance(layer, GraphRunner):
        layer = getattr(layer, "inner", None)
    summary = layer.warm_up(run_step, progress) if layer else "no graphs"
    return WarmUp(summary=f"{summary}; {atb_note}", seconds=time.perf_counter() - started)
