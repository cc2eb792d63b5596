"""Attention over cached keys and values, and over a cached latent."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bedplate.models.blocks.block import Block
from bedplate.plugin import AttentionSpec, Batch, LatentAttentionSpec, Weight

if TYPE_CHECKING:
    from torch import Tensor

# DeepSeek's inner norms do not read `rms_norm_eps`.
_LATENT_NORM_EPS = 1e-6


@dataclass(frozen=True, kw_only=True, eq=False)
class Attention(Block):
    spec: AttentionSpec
    rotary_table: Weight | None = None
    qkv: Weight
    """Any outputs after the values are a gate for the result."""
    qkv_bias: Weight | None = None
    q_norm: Weight | None = None
    k_norm: Weight | None = None
    attention_output: Weight
    attention_output_bias: Weight | None = None

    def __call__(self, x: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        ops, spec = self.ops, self.spec
        sizes = [n * spec.head_size for n in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)]
        if gate_size := self.qkv.spec.shape[0] - sum(sizes):
            sizes.append(gate_size)
        query, key, value, *gates = ops.split(ops.linear(x, self.qkv, self.qkv_bias), sizes)
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.normalise(query, self.q_norm), self.normalise(key, self.k_norm)
        if self.rotary_table is not None:
            query = ops.rotary(query, batch.positions, self.rotary_table, spec.head_size)
            key = ops.rotary(key, batch.positions, self.rotary_table, spec.head_size)
        attended = ops.attention(query, key, value, batch, layer_cache, spec)
        for gate in gates:
            attended = ops.gate(attended, gate, "sigmoid")
        return ops.linear(attended, self.attention_output, self.attention_output_bias)


@dataclass(frozen=True, kw_only=True, eq=False)
class LatentAttention(Block):
    """The matrices that would make keys and values of a latent act on the other side instead."""

    spec: LatentAttentionSpec
    rotary_table: Weight
    q_down: Weight | None = None
    q_down_bias: Weight | None = None
    q_norm: Weight | None = None
    query: Weight
    kv_down: Weight
    kv_down_bias: Weight | None = None
    latent_norm: Weight
    key_up: Weight
    value_up: Weight
    attention_output: Weight
    attention_output_bias: Weight | None = None

    def __call__(self, x: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        ops, spec = self.ops, self.spec
        compressed = ops.linear(x, self.kv_down, self.kv_down_bias)
        latent, rope_key = ops.split(compressed, (spec.latent_size, spec.rope_size))
        if self.q_down is not None and self.q_norm is not None:
            x = ops.linear(x, self.q_down, self.q_down_bias)
            x = ops.rms_norm(x, self.q_norm, _LATENT_NORM_EPS)
        sizes = [spec.num_heads * size for size in (self.key_up.spec.shape[2], spec.rope_size)]
        query, rope_query = ops.split(ops.linear(x, self.query), sizes)
        mixed = ops.latent_attention(
            ops.stacked_linear(query, self.key_up),
            ops.rotary(rope_query, batch.positions, self.rotary_table, spec.rope_size),
            ops.rms_norm(latent, self.latent_norm, _LATENT_NORM_EPS),
            ops.rotary(rope_key, batch.positions, self.rotary_table, spec.rope_size),
            batch,
            layer_cache,
            spec,
        )
        attended = ops.stacked_linear(mixed, self.value_up)
        return ops.linear(attended, self.attention_output, self.attention_output_bias)
