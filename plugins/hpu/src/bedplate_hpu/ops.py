"""Gaudi's fused ops. The rest is plain torch, which its compiler fuses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from habana_frameworks.torch.core import mark_step
from habana_frameworks.torch.hpex.kernels import RotaryPosEmbeddingMode, apply_rotary_pos_emb
from habana_frameworks.torch.hpex.normalization import FusedRMSNorm
from torch import Tensor

from bedplate.plugin import (
    Activation,
    AttentionSpec,
    Batch,
    Cache,
    EncoderAttentionSpec,
    ExpertsSpec,
    GatedDeltaSpec,
    LatentAttentionSpec,
    Step,
    Weight,
)
from bedplate_hpu.attention import attend, attend_patches
from bedplate_hpu.buckets import DecodeBucket, PromptBucket
from bedplate_hpu.cache import HpuCache
from bedplate_hpu.chunks import split_step
from bedplate_hpu.experts import mix_experts
from bedplate_hpu.fp8.modules import FUSED_ACTIVATIONS
from bedplate_hpu.fp8.weights import Fp8Weight, multiply
from bedplate_hpu.masks import look_up_rotation
from bedplate_hpu.packing import PackingOps
from bedplate_hpu.padding import PromptMetadata, pad_decodes, pad_prompt

_L2_EPS = 1e-6


class HpuOps(PackingOps):
    def describe(self) -> Mapping[str, str]:
        kernels = "FusedSDPA, flat paged attention, fused norm, rotary and experts; else torch"
        return {"kernels": kernels, **super().describe()}

    def prepare(self, step: Step, cache: Cache) -> Batch:
        """Keep the step's own shape. The runner does not come this way, since it pads."""
        cache = cast(HpuCache, cache)
        chunks = split_step(step, cache.block_size, cache.places)
        if step.is_decode:
            shape = DecodeBucket(len(chunks), sum(len(chunk.places) for chunk in chunks))
            parts = [pad_decodes(chunks, shape, cache, contiguous=False)]
        else:
            size = cache.block_size
            parts = [
                pad_prompt(
                    each, PromptBucket(len(each.token_ids), each.context_blocks(size)), 0, cache
                )
                for each in chunks
            ]
        rope_rows = [part.rope_rows for part in parts if part.rope_rows is not None]
        return Batch(
            rope_rows=torch.cat(rope_rows) if rope_rows else None,
            token_ids=torch.cat([part.token_ids for part in parts]),
            positions=torch.cat([part.positions for part in parts]),
            rows=torch.tensor(step.rows, dtype=torch.int64).to(cache.torch_device),
            attention=tuple(part.attention[0] for part in parts),
            runs=tuple(run for part in parts for run in part.runs),
            adapters=self.prepare_adapters(step.token_adapters(), step.rows),
        )

    def fill(self, inflow: Weight, rows: Tensor) -> None:
        """All of it, since in lazy mode each length of a slice would be a graph to compile."""
        whole = torch.zeros(inflow.spec.shape, dtype=inflow.data.dtype)
        whole[: len(rows)] = rows
        inflow.data.copy_(whole)
        mark_step()  # Or the copy would join the next pass's graph, and make that a new one.

    def fill_end(self, table: Weight, rows: Tensor) -> None:
        self.fallback.fill_end(table, rows)
        mark_step()

    def write_slot(self, weight: Weight, slot: int, matrix: Tensor) -> None:
        """All the slots, for the same reason."""
        whole = weight.data.cpu()
        whole[slot] = matrix
        weight.data.copy_(whole)

    def rms_norm(self, x: Tensor, weight: Weight, eps: float) -> Tensor:
        runs = x.reshape(x.shape[0], x.shape[1] // weight.spec.shape[0], weight.spec.shape[0])
        normed: Tensor = FusedRMSNorm.apply(runs, weight.data, eps)
        return normed.reshape(x.shape)

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        if self.recorder:
            self.recorder.observe(weight.spec, x)
        if not isinstance(weight.data, Fp8Weight):
            return self.fallback.linear(x, weight, bias)
        product = multiply(x, weight.data, None if bias is None else bias.data)
        return self.add_adapters(product, x, weight)

    def logits(self, x: Tensor, head: Weight) -> Tensor:
        return self.linear(x, head)

    def experts(
        self,
        x: Tensor,
        routing: Tensor,
        gate_up: Weight,
        down: Weight,
        activation: Activation,
        spec: ExpertsSpec,
    ) -> Tensor:
        if activation not in FUSED_ACTIVATIONS:
            return self.fallback.experts(x, routing, gate_up, down, activation, spec)
        return mix_experts(x, routing, (gate_up, down), activation, spec, self.recorder)

    def rotary(self, x: Tensor, positions: Tensor, table: Weight, head_size: int) -> Tensor:
        return _rotate(x, *look_up_rotation(table, positions), head_size)

    def rotate_heads(
        self, parts: Sequence[Tensor], batch: Batch, table: Weight, head_size: int
    ) -> Sequence[Tensor]:
        if (shared := batch.attention[0].shared) is None:
            return super().rotate_heads(parts, batch, table, head_size)
        cos, sin = shared.rotations[table.spec.name]
        return [_rotate(x, cos, sin, head_size) for x in parts]

    def gated_delta(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        interval: Tensor,
        strength: Tensor,
        rates: Weight,
        batch: Batch,
        layer_cache: Any,
        spec: GatedDeltaSpec,
    ) -> Tensor:
        is_prompt = isinstance(batch.attention[0], PromptMetadata)
        normalise = _normalise_outside_graphs if is_prompt else _normalise
        query, key = normalise(query, key, spec.key_size)
        return self.delta_rule(
            query, key, value, interval, strength, rates, batch, layer_cache, spec
        )

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        batch: Batch,
        layer_cache: Any,
        spec: AttentionSpec,
    ) -> Tensor:
        if self.recorder:
            self.recorder.observe_cache(layer_cache, key, value)
        if len(batch.attention) == 1:
            return attend(query, key, value, batch.attention[0], layer_cache, spec)
        lengths = [len(metadata.slots) for metadata in batch.attention]
        queries, keys, values = (torch.split(x, lengths) for x in (query, key, value))
        parts = zip(queries, keys, values, batch.attention, strict=True)
        return torch.cat([attend(*part, layer_cache, spec) for part in parts])

    def patch_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        is_real: Tensor | None,
        spec: EncoderAttentionSpec,
    ) -> Tensor:
        return attend_patches(query, key, value, is_real, spec)

    def latent_attention(
        self,
        query: Tensor,
        rope_query: Tensor,
        latent: Tensor,
        rope_key: Tensor,
        batch: Batch,
        layer_cache: Any,
        spec: LatentAttentionSpec,
    ) -> Tensor:
        """It is attention with one KV head, whose values are its keys."""
        tokens, heads, size = query.shape[0], spec.num_heads, spec.latent_size + spec.rope_size
        shared = AttentionSpec(num_heads=heads, num_kv_heads=1, head_size=size, scale=spec.scale)
        queries = torch.cat([x.reshape(tokens, heads, -1) for x in (query, rope_query)], dim=-1)
        key = torch.cat([latent, rope_key], dim=-1)
        mixed = self.attention(queries.flatten(1), key, key, batch, layer_cache, shared)
        return mixed.reshape(tokens, heads, size)[..., : spec.latent_size].flatten(1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, head_size: int) -> Tensor:
    heads, size = x.reshape(x.shape[0], -1, head_size), cos.shape[2]
    turning = heads if size == head_size else heads[..., :size]
    rotated: Tensor = apply_rotary_pos_emb(
        turning, cos, sin, None, 0, RotaryPosEmbeddingMode.BLOCKWISE
    )
    # The table is float32, and so the result is.
    rotated = rotated.to(x.dtype)
    if size < head_size:
        rotated = torch.cat([rotated, heads[..., size:]], dim=-1)
    return rotated.flatten(1)


def _normalise(query: Tensor, key: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """An L2 norm, by the fused RMS norm."""
    gain = torch.full((size,), size**-0.5, dtype=torch.float32, device=key.device)
    query, key = (
        FusedRMSNorm.apply(x.float().reshape(x.shape[0], -1, size), gain, _L2_EPS / size).flatten(1)
        for x in (query, key)
    )
    return query, key


# The backend miscompiles the norm in a prompt's graph.
_normalise_outside_graphs = torch.compiler.disable(_normalise)  # type: ignore[no-untyped-call]
