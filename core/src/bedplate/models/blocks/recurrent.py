"""Gated delta net and Mamba2, which stand where other layers have attention."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bedplate.models.blocks.block import Block
from bedplate.plugin import Batch, GatedDeltaSpec, Mamba2Spec, Weight

if TYPE_CHECKING:
    from torch import Tensor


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
