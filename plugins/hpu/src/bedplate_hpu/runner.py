"""Runs a step as padded passes, and watches for compiles that a request has to wait for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import cast

import torch
from habana_frameworks.torch import hpu
from habana_frameworks.torch.core import mark_step
from habana_frameworks.torch.hpu.metrics import metric_localcontext
from torch import Tensor

from bedplate.plugin import (
    Cache,
    Config,
    EncoderAttentionSpec,
    Logger,
    MemoryTag,
    RowSampling,
    Runner,
    Sampled,
    Step,
    UnsupportedError,
)
from bedplate_hpu.buckets import Bucket, Buckets, DecodeBucket, Limits
from bedplate_hpu.cache import HpuCache
from bedplate_hpu.chunks import Chunk, split_step
from bedplate_hpu.compiler import Compiler
from bedplate_hpu.defragmenter import plan_swaps
from bedplate_hpu.errors import MORE_RESERVE, SMALLER_STEPS, explaining_memory
from bedplate_hpu.graphs import CompiledLayers, EagerLayers, GraphedLayers
from bedplate_hpu.options import HpuOptions
from bedplate_hpu.packing import find_recorder
from bedplate_hpu.padding import pad_decodes, pad_prompt
from bedplate_hpu.passes import Pass, decode_passes, prompt_passes
from bedplate_hpu.results import Results
from bedplate_hpu.sampling import choose, fetch_row

_log = Logger("hpu")


class BucketRunner(Runner):
    buckets: Buckets
    cache: HpuCache
    _layers: EagerLayers

    def __init__(self, inner: Runner, config: Config, options: HpuOptions) -> None:
        super().__init__(inner)
        self._config = config
        self._options = options
        self._counters = Counter(compiles=0, compiles_while_serving=0, missed_buckets=0)
        self._is_encoder = any(isinstance(x, EncoderAttentionSpec) for x in config.model.layers)
        self._is_bound = False
        self._compiler = Compiler(options)
        self._warmed_blocks = 0
        self.warmed: set[str] = set()
        """The warm-up tasks that have finished, for a cache of `_warmed_blocks`."""

    @property
    def is_contiguous(self) -> bool:
        can_slice = self._config.model.has_blocks and not self._is_profiling
        return bool(self._options.contiguous) and can_slice

    @property
    def _is_profiling(self) -> bool:
        """The temporary cache has nothing to slice, and a graph made for it would be wasted."""
        return self.cache.num_blocks == 0

    @property
    def _has_hpu_graphs(self) -> bool:
        return self._options.mode == "lazy" and not self._config.settings.enforce_eager

    def bind(self, cache: Cache) -> None:
        self.inner.bind(cache)
        self.cache = cast(HpuCache, cache)
        self._layers = self._make_layers(cache)
        self._is_bound = True
        if cache.num_blocks not in (0, self._warmed_blocks):
            self._warmed_blocks = cache.num_blocks
            self.warmed.clear()
        self.size_buckets(max(1, cache.num_blocks))

    def size_buckets(self, num_blocks: int) -> None:
        settings = self._config.settings
        limits = Limits(
            block_size=settings.block_size,
            # The core cuts the context to what the cache holds.
            max_model_len=min(self._config.max_model_len, num_blocks * settings.block_size),
            max_tokens=settings.max_num_batched_tokens,
            max_seqs=settings.max_num_seqs,
            num_blocks=num_blocks,
            is_encoder=self._is_encoder,
        )
        self.buckets = Buckets(limits, self._options)
        self._expect_buckets()

    def check_sleep(self) -> None:
        if self._has_hpu_graphs:
            raise UnsupportedError(
                "Device 'hpu' cannot sleep in lazy mode with HPU graphs. It goes on serving. "
                "To sleep, set enforce_eager, or set hpu.mode to compile."
            )
        self.inner.check_sleep()

    def release(self, tags: Collection[MemoryTag]) -> None:
        if self._is_bound:
            self._layers.clear()
            if self._has_hpu_graphs:
                self.warmed.clear()
            if "kv_cache" in tags:
                self._is_bound = False
                del self._layers, self.cache
        self.inner.release(tags)

    def close(self) -> None:
        self.release({"kv_cache"})
        self._compiler.close()
        self.inner.close()

    def counters(self) -> Mapping[str, int]:
        return {**self.inner.counters(), **self._counters}

    def describe(self) -> Mapping[str, str]:
        return {
            **self.inner.describe(),
            "graph": self._layers.summary,
            "shapes": f"{self.buckets}, {self._options.bucketing}",
            "decoding": "slices the cache" if self.is_contiguous else "gathers blocks",
        }

    def run(self, step: Step) -> Tensor:
        return self.sample(replace(step, sampling=())).logits

    def sample(self, step: Step) -> Sampled:
        results = Results(step, self._config.model.output_size, self._layers.compiler)
        remedy = SMALLER_STEPS if self._is_profiling else MORE_RESERVE
        recorder = find_recorder(self.model.ops) if step.kind == "real" else None
        recording = recorder.recording(self.cache) if recorder else nullcontext()
        before = self._counters["compiles"]
        with explaining_memory("in a step", remedy), self.counting_compiles(), recording:
            if self.is_contiguous:
                self._defragment(step)
            for each in self._plan(step):
                if each.is_miss and not self._is_profiling:
                    self._note_miss(each.bucket)
                if (logits := self.run_pass(each)) is not None:
                    results.collect(each, logits)
            hpu.synchronize()
        if step.kind == "real" and (count := self._counters["compiles"] - before):
            self._note_compiles(count, step)
        return results.finish()

    def run_pass(self, each: Pass, *, is_scoring: bool = False) -> Tensor | None:
        """Return the logits on the card, padding and all, or None if no sequence wants any."""
        bucket, chunks, _ = each
        if isinstance(bucket, DecodeBucket):
            batch = pad_decodes(chunks, bucket, self.cache, contiguous=self.is_contiguous)
            rows = list(range(bucket.batch))
        else:
            chunk = chunks[0] if chunks else None
            wanted = len(chunk.rows) if chunk else 0
            most = min(bucket.query, self._config.max_rows)
            num_rows = max(most, wanted) if is_scoring or wanted > 1 else 1
            batch = pad_prompt(chunk, bucket, num_rows, self.cache)
            rows = [0] * num_rows  # They all have the prompt's adapter.
        slots = [chunk.adapter_slot for chunk in chunks for _ in chunk.token_ids]
        slots += [-1] * (len(batch.token_ids) - len(slots))
        batch = replace(batch, adapters=self.model.ops.prepare_adapters(slots, rows))
        hidden = self._layers.run(batch)
        if chunks and not any(chunk.rows for chunk in chunks):
            return None
        self._layers.compiler.mark([batch.rows, *batch.adapters])
        return self._layers.logits(hidden, batch)

    @property
    def sampled_sizes(self) -> list[int]:
        """The numbers of rows that passes may sample, largest first."""
        if "sampling" not in self._config.features or self._config.model.feeds_stage:
            return []
        return sorted({1, *(bucket.batch for bucket in self.buckets.decodes)}, reverse=True)

    def run_sampler(self, num_rows: int) -> None:
        """Run each of its graphs once."""
        shape, compiler = (num_rows, self._config.model.output_size), self._layers.compiler
        logits = torch.zeros(shape, dtype=torch.bfloat16).to(self.cache.torch_device)
        for temperature in 0, 1:
            choose(logits, [RowSampling(temperature=temperature)] * num_rows, compiler)
        fetch_row(logits, 0, compiler)

    def swap(self, pairs: Sequence[tuple[int, int]]) -> None:
        self.cache.swap(pairs)
        mark_step()

    @contextmanager
    def counting_compiles(self) -> Iterator[None]:
        """What runs inside must end by waiting for the device."""
        with metric_localcontext("graph_compilation") as metric:
            yield
        self._counters["compiles"] += dict(metric.stats())["TotalNumber"]

    def _make_layers(self, cache: Cache) -> EagerLayers:
        if self._is_profiling or self._config.settings.enforce_eager:
            return EagerLayers(self.model, cache, self._options)
        if self._has_hpu_graphs:
            return GraphedLayers(self.model, cache, self._options)
        return CompiledLayers(self.model, cache, self._options, self._compiler)

    def _expect_buckets(self) -> None:
        if isinstance(self._layers, CompiledLayers):
            self._compiler.expect(len(self.buckets))

    def _plan(self, step: Step) -> Iterator[Pass]:
        chunks = split_step(step, self.cache.block_size, self.cache.places)
        decodes = []
        for chunk in chunks:
            if len(chunk.token_ids) > 1 or self._is_encoder:
                yield from prompt_passes(chunk, self.buckets, self.cache.block_size)
            else:
                decodes.append(chunk)
        yield from decode_passes(decodes, self.buckets, self._count_blocks)

    def _count_blocks(self, chunks: Sequence[Chunk]) -> int:
        if self.is_contiguous:
            return max(self._real_places(chunks), default=0) + 1
        return sum(len(chunk.places) for chunk in chunks)

    def _real_places(self, chunks: Sequence[Chunk]) -> set[int]:
        return {place for chunk in chunks for place in chunk.places} - {self.cache.scratch_block}

    def _defragment(self, step: Step) -> None:
        chunks = split_step(step, self.cache.block_size, self.cache.places)
        if pairs := plan_swaps(self._real_places(chunks)):
            self.swap(pairs)
            self._counters["blocks_moved"] += len(pairs)

    def _note_miss(self, bucket: Bucket) -> None:
        self._counters["missed_buckets"] += 1
        self._expect_buckets()
        _log.warning(
            f"No bucket held a sequence, so {bucket} was added. "
            "Raise or unset hpu.prompt_context_max and hpu.decode_blocks_max."
        )

    def _note_compiles(self, count: int, step: Step) -> None:
        self._counters["compiles_while_serving"] += count
        # Where warm-up was left out on purpose, compiling is what the user asked for.
        log = _log.warning if self.warmed else _log.info
        log(
            f"A step of {len(step.token_ids)} tokens in {len(step.query_lens)} sequences waited "
            f"for {count} graph{'s' * (count > 1)} to compile."
        )
