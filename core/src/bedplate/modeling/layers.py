"""What every part of a layer has."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from bedplate.plugin import (
    Activation,
    AttentionSpec,
    Batch,
    ExpertsSpec,
    GatedDeltaSpec,
    LatentAttentionSpec,
    Mamba2Spec,
    Ops,
    Weight,
)

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class Block:
    ops: Ops
    activation: Activation
    norm_eps: float

    @classmethod
    def pick(cls, offered: Mapping[str, Any]) -> Self:
        """Make one of those of a layer's weights and settings that it has fields for."""
        names = (field.name for field in dataclasses.fields(cls))
        return cls(**{name: offered[name] for name in names if name in offered})

    def normalise(self, x: Tensor, weight: Weight) -> Tensor:
        return rms_norm(self.ops, x, weight, self.norm_eps)


def rms_norm(ops: Ops, x: Tensor, weight: Weight, eps: float) -> Tensor:
    """Where a checkpoint stores a norm's difference from 1, the sum is kept in float32."""
    if weight.spec.role == "parameter":
        return ops.grouped_rms_norm(x, weight, eps, 1)
    return ops.rms_norm(x, weight, eps)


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


@dataclass(frozen=True, kw_only=True, eq=False)
class Mlp(Block):
    gate_up: Weight
    gate_up_bias: Weight | None = None
    down: Weight
    down_bias: Weight | None = None

    def __call__(self, x: Tensor) -> Tensor:
        ops = self.ops
        gate_up = ops.linear(x, self.gate_up, self.gate_up_bias)
        return ops.linear(ops.gated_activation(gate_up, self.activation), self.down, self.down_bias)


@dataclass(frozen=True, kw_only=True, eq=False)
class Mixture(Block):
    experts: ExpertsSpec
    router: Weight
    router_bias: Weight | None = None
    experts_gate_up: Weight
    experts_down: Weight
    shared: Mlp | None

    def __call__(self, x: Tensor) -> Tensor:
        ops, spec = self.ops, self.experts
        routing = ops.route(x, self.router, self.router_bias, spec)
        y = ops.experts(x, routing, self.experts_gate_up, self.experts_down, self.activation, spec)
        return y if self.shared is None else ops.add(y, self.shared(x))


@dataclass(frozen=True, kw_only=True, eq=False)
class _Recurrent(Block):
    recurrent_input: Weight
    recurrent_input_bias: Weight | None = None
    taps: Weight
    rates: Weight
    recurrent_norm: Weight
    recurrent_output: Weight
    recurrent_output_bias: Weight | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class GatedDeltaNet(_Recurrent):
    spec: GatedDeltaSpec

    def __call__(self, x: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        ops, spec, heads = self.ops, self.spec, self.spec.num_heads
        keys_size, values_size = spec.num_groups * spec.key_size, heads * spec.value_size
        inputs = ops.linear(x, self.recurrent_input, self.recurrent_input_bias)
        gate, raw, interval, strength = ops.split(
            inputs, (values_size, spec.conv_size, heads, heads)
        )
        convolved = ops.causal_conv(raw, self.taps, self.activation, batch, layer_cache, spec)
        query, key, value = ops.split(convolved, (keys_size, keys_size, values_size))
        y = ops.gated_delta(
            query, key, value, interval, strength, self.rates, batch, layer_cache, spec
        )
        y = ops.gate(self.normalise(y, self.recurrent_norm), gate, "silu")
        return ops.linear(y, self.recurrent_output, self.recurrent_output_bias)


@dataclass(frozen=True, kw_only=True, eq=False)
class Mamba2(_Recurrent):
    spec: Mamba2Spec
    whole_spec: Mamba2Spec
    tensor_rank: int

    def __call__(self, x: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        ops, spec, heads = self.ops, self.spec, self.spec.num_heads
        keys_size, values_size = spec.num_groups * spec.key_size, heads * spec.value_size
        inputs = ops.linear(x, self.recurrent_input, self.recurrent_input_bias)
        gate, raw, interval = ops.split(inputs, (values_size, spec.conv_size, heads))
        convolved = ops.causal_conv(raw, self.taps, self.activation, batch, layer_cache, spec)
        value, key, query = ops.split(convolved, (values_size, keys_size, keys_size))
        y = ops.selective_scan(query, key, value, interval, self.rates, batch, layer_cache, spec)
        # The norm's mean runs over a whole group of heads, which other ranks may have a part of.
        y = ops.all_gather(ops.gate(y, gate, "silu"))
        y = ops.grouped_rms_norm(y, self.recurrent_norm, self.norm_eps, self.whole_spec.num_groups)
        y = ops.split(y, [values_size] * (self.whole_spec.num_heads // heads))[self.tensor_rank]
        return ops.linear(y, self.recurrent_output, self.recurrent_output_bias)
