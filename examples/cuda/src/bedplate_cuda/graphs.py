"""Decode steps as CUDA graphs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial

import torch
from torch import Tensor, cuda

from bedplate.plugin import Batch, Cache, Config, Device, MemoryTag, Runner, SequenceShape, Step
from bedplate_cuda.buckets import Bucket, list_buckets


class GraphRunner(Runner):
    def __init__(self, inner: Runner, config: Config, device: Device) -> None:
        super().__init__(inner)
        self._buckets = list_buckets(config)
        self._graphs: dict[Bucket, tuple[cuda.CUDAGraph, Batch]] = {}
        self._captures = 0
        self._cache: Cache | None = None
        # Every graph writes here. It is allocated now, so that the budget counts it.
        shape = self._buckets[-1].num_seqs, config.model.output_size
        self._new_logits = partial(
            torch.empty, shape, dtype=torch.float32, device=device.torch_device
        )
        self._logits = self._new_logits()

    def run(self, step: Step) -> Tensor:
        cache = self._cache
        if cache is None or not step.is_decode or step.kind == "profile":
            return self.inner.run(step)
        bucket = next((bucket for bucket in self._buckets if bucket.holds(step, cache)), None)
        if bucket is None:
            return self.inner.run(step)
        batch = self.model.ops.prepare(step.padded(cache, *bucket), cache)
        if bucket not in self._graphs:
            self._graphs[bucket] = self._capture(bucket, cache)
        graph, inputs = self._graphs[bucket]
        for captured, fresh in zip(inputs.tensors(), batch.tensors(), strict=True):
            captured.copy_(fresh)
        graph.replay()
        return self._logits[list(step.rows)]

    def _capture(self, bucket: Bucket, cache: Cache) -> tuple[cuda.CUDAGraph, Batch]:
        # Not a real step, whose recurrent state would advance here and again in the replay.
        blank = Step.made_up([SequenceShape(query_len=1)], cache).padded(cache, *bucket)
        batch = self.model.ops.prepare(blank, cache)
        # cuBLAS sets itself up on first use, which it may not do during a capture.
        self.model.forward(batch, cache)
        pool = next((other.pool() for other, _ in self._graphs.values()), None)
        graph = cuda.CUDAGraph()
        # "thread_local" lets the program's other threads use CUDA meanwhile.
        with cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            self._logits[: len(batch.rows)] = self.model.forward(batch, cache)
        self._captures += 1
        return graph, batch

    def bind(self, cache: Cache) -> None:
        self._cache = cache
        self.inner.bind(cache)

    def release(self, tags: Collection[MemoryTag]) -> None:
        # A graph holds the addresses of both the weights and the cache.
        self._graphs.clear()
        if "kv_cache" in tags:
            self._cache = None
        if "weights" in tags:
            self._logits = torch.empty(0)
        self.inner.release(tags)

    def restore(self, tags: Collection[MemoryTag]) -> None:
        self.inner.restore(tags)
        if "weights" in tags:
            self._logits = self._new_logits()

    def describe(self) -> Mapping[str, str]:
        return {**self.inner.describe(), "graph": f"CUDA graphs for {len(self._buckets)} shapes"}

    def counters(self) -> Mapping[str, int]:
        return {**self.inner.counters(), "compiles": self._captures}

    def close(self) -> None:
        self._graphs.clear()
        del self._logits
        self.inner.close()
