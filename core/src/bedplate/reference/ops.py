"""Every op in plain torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from bedplate.plugin import (
    Activation,
    AttentionSpec,
    Batch,
    Cache,
    Config,
    EncoderAttentionSpec,
    ExpertsSpec,
    GatedDeltaSpec,
    LatentAttentionSpec,
    Mamba2Spec,
    Ops,
    PortableWeight,
    RecurrentSpec,
    RowSampling,
    Sampled,
    ShortConvSpec,
    Step,
    Weight,
    WeightSpec,
)
from bedplate.reference import experts, recurrence, sampling
from bedplate.reference.attention import (
    build_metadata,
    encoder_attention,
    latent_attention,
    paged_attention,
)

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
}


class TensorGroup:
    """The tensor-parallel ranks' collectives. `process_group` is replaced after a failure."""

    def __init__(self, size: int, flush: Callable[[], None]) -> None:
        self.size = size
        self._flush = flush
        self.process_group: dist.ProcessGroup | None = None

    def all_reduce(self, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        self._flush()
        dist.all_reduce(total, group=self.process_group)
        return total

    def all_gather(self, x: Tensor) -> Tensor:
        parts = [x.new_empty(x.shape) for _ in range(self.size)]
        own = x.contiguous()
        self._flush()
        dist.all_gather(parts, own, group=self.process_group)
        return torch.cat(parts, dim=1)


class ReferenceOps(Ops):
    """Plain torch ops, in the weights' dtype. Norms, RoPE, attention and state use float32."""

    def __init__(self, torch_device: str, config: Config, group: TensorGroup | None = None) -> None:
        self._device = torch_device
        self._group = group
        self._dtype: torch.dtype = getattr(torch, config.dtype)
        self._has_blocks, self._needs_runs = config.model.has_blocks, config.model.needs_runs
        self._has_rope_rows = config.has_rope_rows
        self._sees_ahead = "image-attention" in config.features
        self._num_slots = config.settings.max_adapters
        self._adapter_masks: tuple[Tensor, ...] = ()

    def describe(self) -> Mapping[str, str]:
        return {"kernels": "reference (plain torch)"}

    def pack(self, spec: WeightSpec, tensor: Tensor) -> Any:
        dtype = torch.float32 if spec.is_float32 else self._dtype
        if spec.role == "tensor" and not tensor.is_floating_point():
            dtype = tensor.dtype
        return tensor.to(dtype).contiguous().to(self._device, copy=True)

    def unpack(self, weight: Weight) -> Tensor:
        tensor: Tensor = weight.data.to("cpu", copy=True)
        return tensor

    def drop(self, weight: Weight) -> None:
        """Do nothing: a tensor's memory goes with its last reference."""

    def export(self, weight: Weight) -> None:
        """Return None: these weights are stored as their plain values."""

    def adopt(self, spec: WeightSpec, portable: PortableWeight) -> None:
        """Return None: the reference has no storage scheme of its own."""

    def prepare(self, step: Step, cache: Cache) -> Batch:
        def indices(values: Sequence[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int64).to(self._device)

        attention = None
        if self._has_blocks:
            attention = build_metadata(step, cache, self._device, sees_ahead=self._sees_ahead)
        return Batch(
            token_ids=indices(step.token_ids),
            positions=indices(step.positions()),
            rows=indices(step.rows),
            attention=attention,
            runs=step.runs(indices) if self._needs_runs else (),
            adapters=self.prepare_adapters(step.token_adapters(), step.rows),
            rope_rows=indices(step.rope_rows or step.positions()) if self._has_rope_rows else None,
        )

    def prepare_adapters(self, slots: Sequence[int], rows: Sequence[int]) -> tuple[Tensor, ...]:
        if not self._num_slots:
            return ()
        mask = torch.tensor(slots)[:, None, None] == torch.arange(self._num_slots)[:, None]
        return mask.to(self._device), mask[list(rows)].to(self._device)

    def select_adapters(self, batch: Batch) -> None:
        self._adapter_masks = batch.adapters

    def add_adapters(self, y: Tensor, x: Tensor, weight: Weight) -> Tensor:
        if weight.adapters is None:
            return y
        inner = functional.linear(x, weight.adapters.down.data.flatten(0, 1))
        mask = self._adapter_masks[1 if weight.spec.role == "head" else 0]
        return y + _masked_product(inner, mask, weight.adapters.up.data)

    def write_slot(self, weight: Weight, slot: int, matrix: Tensor) -> None:
        weight.data[slot].copy_(matrix.to(self._dtype))

    def embed(self, ids: Tensor, table: Weight) -> Tensor:
        rows = torch.index_select(table.data, 0, ids)
        if (adapters := table.embedding_adapters) is None:
            return rows
        inner = torch.index_select(adapters.down.data.flatten(0, 1), 1, ids).T
        return rows + _masked_product(inner, self._adapter_masks[0], adapters.up.data)

    def fill(self, inflow: Weight, rows: Tensor) -> None:
        inflow.data[: len(rows)].copy_(rows.to(self._dtype))

    def fill_end(self, table: Weight, rows: Tensor) -> None:
        table.data[-len(rows) :].copy_(rows)

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        product = functional.linear(x, weight.data, None if bias is None else bias.data)
        return self.add_adapters(product, x, weight)

    def stacked_linear(self, x: Tensor, stack: Weight) -> Tensor:
        parts = torch.unflatten(x, 1, (stack.spec.shape[0], -1)).transpose(0, 1)
        return torch.bmm(parts, stack.data.transpose(1, 2)).transpose(0, 1).flatten(1)

    def route(self, x: Tensor, router: Weight, bias: Weight | None, spec: ExpertsSpec) -> Tensor:
        logits = functional.linear(x.float(), router.data)
        return experts.route(logits, None if bias is None else bias.data, spec).to(x.dtype)

    def experts(
        self,
        x: Tensor,
        routing: Tensor,
        gate_up: Weight,
        down: Weight,
        activation: Activation,
        spec: ExpertsSpec,
    ) -> Tensor:
        first, second = experts.Stack(gate_up.data), experts.Stack(down.data)
        activate = _ACTIVATIONS[activation]
        return experts.mix(x, routing, first, second, lambda gate, up: activate(gate) * up, spec)

    def clamped_experts(
        self,
        x: Tensor,
        routing: Tensor,
        gate_up: tuple[Weight, Weight],
        down: tuple[Weight, Weight],
        spec: ExpertsSpec,
    ) -> Tensor:
        first, second = (experts.Stack(stack.data, bias.data) for stack, bias in (gate_up, down))
        gating = partial(experts.clamped_gating, spec=spec)
        return experts.mix(x, routing, first, second, gating, spec)

    def logits(self, x: Tensor, head: Weight) -> Tensor:
        return self.linear(x, head)

    def sample(self, logits: Tensor, rows: Sequence[RowSampling | None]) -> Sampled:
        return sampling.sample(logits, rows)

    def rms_norm(self, x: Tensor, weight: Weight, eps: float) -> Tensor:
        return self.grouped_rms_norm(x, weight, eps, 1)

    def grouped_rms_norm(self, x: Tensor, weight: Weight, eps: float, groups: int) -> Tensor:
        runs = torch.unflatten(x.float(), 1, (-1, groups, weight.spec.shape[0] // groups))
        normed = runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps)
        weighted: Tensor = normed.flatten(2) * weight.data
        return weighted.flatten(1).to(x.dtype)

    def layer_norm(self, x: Tensor, weight: Weight, bias: Weight, eps: float) -> Tensor:
        scale, shift = weight.data.float(), bias.data.float()
        return functional.layer_norm(x.float(), weight.spec.shape, scale, shift, eps).to(x.dtype)

    def rotary(self, x: Tensor, positions: Tensor, table: Weight, head_size: int) -> Tensor:
        cos, sin = torch.index_select(table.data, 0, positions)[:, None].chunk(2, dim=-1)
        half = table.spec.shape[1] // 2
        heads = torch.unflatten(x.float(), 1, (-1, head_size))
        first, second, rest = torch.split(heads, [half, half, head_size - 2 * half], dim=-1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
        return rotated.flatten(1).to(x.dtype)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        batch: Batch,
        layer_cache: Any,
        spec: AttentionSpec,
    ) -> Tensor:
        return paged_attention(query, (key, value), batch, layer_cache, spec)

    def sink_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Weight,
        batch: Batch,
        layer_cache: Any,
        spec: AttentionSpec,
    ) -> Tensor:
        return paged_attention(query, (key, value), batch, layer_cache, spec, sinks.data)

    def shared_attention(
        self, query: Tensor, batch: Batch, layer_cache: Any, spec: AttentionSpec
    ) -> Tensor:
        return paged_attention(query, None, batch, layer_cache, spec)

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
        return latent_attention(query, rope_query, latent, rope_key, batch, layer_cache, spec)

    def encoder_attention(
        self, query: Tensor, key: Tensor, value: Tensor, batch: Batch, spec: EncoderAttentionSpec
    ) -> Tensor:
        return encoder_attention(query, key, value, batch, spec)

    def biased_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Weight,
        batch: Batch,
        spec: EncoderAttentionSpec,
    ) -> Tensor:
        return encoder_attention(query, key, value, batch, spec, bias.data)

    def patch_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        is_real: Tensor | None,
        spec: EncoderAttentionSpec,
    ) -> Tensor:
        q, k, v = (
            x.view(1, len(x), spec.num_heads, -1).transpose(1, 2) for x in (query, key, value)
        )
        mask = None if is_real is None else is_real.view(1, 1, 1, -1)
        mixed = functional.scaled_dot_product_attention(q, k, v, mask, scale=spec.scale)
        return mixed[0].transpose(0, 1).flatten(1)

    def causal_conv(
        self,
        x: Tensor,
        taps: Weight,
        activation: Activation,
        batch: Batch,
        layer_cache: Any,
        spec: RecurrentSpec | ShortConvSpec,
    ) -> Tensor:
        sums = recurrence.convolve(x, taps.data, batch, layer_cache[0])
        return _ACTIVATIONS[activation](sums).to(x.dtype)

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
        query, key = (recurrence.normalise(x, spec) for x in (query, key))
        return self.delta_rule(
            query, key, value, interval, strength, rates, batch, layer_cache, spec
        )

    def delta_rule(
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
        return recurrence.delta_rule(
            query, key, value, interval, strength, rates.data, batch, layer_cache[1], spec
        )

    def selective_scan(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        interval: Tensor,
        rates: Weight,
        batch: Batch,
        layer_cache: Any,
        spec: Mamba2Spec,
    ) -> Tensor:
        return recurrence.selective_scan(
            query, key, value, interval, rates.data, batch, layer_cache[1], spec
        )

    def activation(self, x: Tensor, kind: Activation) -> Tensor:
        return _ACTIVATIONS[kind](x)

    def gated_activation(self, x: Tensor, kind: Activation) -> Tensor:
        gate, up = x.chunk(2, dim=1)
        return _ACTIVATIONS[kind](gate) * up

    def gate(self, x: Tensor, gate: Tensor, kind: Activation) -> Tensor:
        return _ACTIVATIONS[kind](gate) * x

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def scale_features(self, x: Tensor, factors: Weight) -> Tensor:
        scaled: Tensor = x * factors.data
        return scaled.to(x.dtype)

    def add_bias(self, x: Tensor, bias: Weight) -> Tensor:
        shifted: Tensor = torch.unflatten(x, 1, (-1, bias.spec.shape[0])) + bias.data
        return shifted.flatten(1).to(x.dtype)

    def soft_cap(self, x: Tensor, bound: float) -> Tensor:
        return ((x.float() / bound).tanh() * bound).to(x.dtype)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def split(self, x: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        return torch.split(x, list(sizes), dim=1)

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return torch.index_select(x, 0, rows)

    def all_reduce(self, x: Tensor) -> Tensor:
        return x if self._group is None else self._group.all_reduce(x)

    def all_gather(self, x: Tensor) -> Tensor:
        return x if self._group is None else self._group.all_gather(x)

    def apply(self, name: str, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return function(*inputs)


def _masked_product(inner: Tensor, mask: Tensor, up: Tensor) -> Tensor:
    """Every token pays for every slot, so that no shape depends on which adapters a step has."""
    # Not a product with the mask, or one adapter's overflow would make NaN of every token.
    own = torch.where(mask, torch.unflatten(inner, 1, up.shape[:2]), 0)
    return own.flatten(1) @ up.flatten(0, 1)
