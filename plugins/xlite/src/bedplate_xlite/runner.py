"""Runs steps in Xlite, on the engine's own weights and cache."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import torch_npu
from torch import Tensor

from bedplate.plugin import Cache, Config, Device, GroupShape, MemoryTag, Runner, Step
from bedplate_xlite.binding import Binding
from bedplate_xlite.options import XliteOptions


class XliteRunner(Runner):
    """Steps that Xlite does not take go to `inner`, which shares the cache."""

    def __init__(self, inner: Runner, config: Config, device: Device, xlite: Any) -> None:
        super().__init__(inner)
        self._config = config
        self._device = torch.device(device.torch_device)
        self._xlite = xlite
        self._is_full = config.options(XliteOptions).mode == "full"
        self._caches: list[tuple[Tensor, Tensor]] | None = None
        self._num_steps = 0
        binding = Binding(xlite, config, self.model.weights, None)
        self._binding: Binding | None = binding
        self._pool_mib = binding.pool_mib

    def run(self, step: Step) -> Tensor:
        binding = self._binding
        # With experts, Xlite's collectives span the replicas, so all must enter it, or none.
        group = step.group or GroupShape(most_tokens=len(step.token_ids), is_decode=step.is_decode)
        # The profile measures torch's activations. Xlite's are in its pool, which is counted.
        if binding is None or step.kind == "profile" or not (self._is_full or group.is_decode):
            return self.inner.run(step)
        # Xlite finds its slots from the tables, and a dummy step's hold only the scratch block.
        meta = self._xlite.AttnMeta()
        meta.lens = list(step.query_lens)
        meta.cached_lens = list(step.cached_lens)
        meta.block_tables_cpu = [list(table) for table in step.block_tables]
        meta.positions = self._upload(step.positions(), torch.int64)
        normed = binding.output[: group.most_tokens]
        binding.model.forward(
            binding.runtime,
            self._upload(step.token_ids, torch.int32),
            meta,
            self._caches,
            binding.rotary_table,
            normed,
            # By keyword, since later releases put another argument before it.
            curr_stream=torch_npu.npu.current_stream().npu_stream,
        )
        self._num_steps += 1
        rows = self.model.ops.select_rows(normed, self._upload(step.rows, torch.int64))
        return self.model.logits(rows)

    def bind(self, cache: Cache) -> None:
        self.inner.bind(cache)
        self._caches = [(keys, values) for keys, values in cache.layers]

    def release(self, tags: Collection[MemoryTag]) -> None:
        if "kv_cache" in tags:
            self._caches = None
        if "weights" in tags:
            self._binding = None
        self.inner.release(tags)

    def restore(self, tags: Collection[MemoryTag]) -> None:
        self.inner.restore(tags)
        if "weights" in tags and self._binding is None:
            self._binding = Binding(self._xlite, self._config, self.model.weights, self._pool_mib)

    def describe(self) -> Mapping[str, str]:
        steps = "every step" if self._is_full else "decode steps"
        pool = f", with a pool of {self._binding.pool_mib} MiB" if self._binding else ""
        graph = "none, since Xlite takes every decode step"
        return {**self.inner.describe(), "graph": graph, "Xlite": f"runs {steps}{pool}"}

    def counters(self) -> Mapping[str, int]:
        return {**self.inner.counters(), "xlite_steps": self._num_steps}

    def close(self) -> None:
        self._binding = self._caches = None
        self.inner.close()

    def _upload(self, values: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=dtype).to(self._device)
