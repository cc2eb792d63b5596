"""Each op as a call of a kernel. Running op by op and recording share this, and so their bits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from bedplate.plugin import (
    Activation,
    AttentionSpec,
    Batch,
    EncoderAttentionSpec,
    ExpertsSpec,
    GatedDeltaSpec,
    LatentAttentionSpec,
    Mamba2Spec,
    Ops,
    RecurrentSpec,
    ShortConvSpec,
    Weight,
)
from bedplate_cpu import _native

ValueT = TypeVar("ValueT")

TORCH = "torch"
"""The `kernel` of a call that has none. Its constant `function` takes inputs, then indices."""


@dataclass(frozen=True, eq=False)
class Call(Generic[ValueT]):
    """A method of `_native.Program`, and its arguments by name, but for `out`."""

    kernel: str
    width: int
    """The features of the result."""
    inputs: Mapping[str, ValueT]
    indices: Mapping[str, ValueT] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)

    @property
    def pacer(self) -> ValueT:
        """The argument that has an entry for each row of the result."""
        return next(iter((self.indices or self.inputs).values()))


class KernelOps(Ops, ABC):
    """Values are tensors or stand-ins for them; here, all that they need is a `shape`."""

    num_ranks: int
    """Those that share each layer."""
    exchange: _native.Exchange | None = None
    """Carries the collectives, in place of the process group."""
    _adapter_slots: Sequence[Any] = ()
    """Those of each token and of each wanted row, counted from 1. Empty if none has an adapter."""

    @abstractmethod
    def call(self, call: Call[Any], sequences: Any = None) -> Any:
        """Return the result of the call."""

    def embed(self, ids: Any, table: Weight) -> Any:
        return self.embed_share(ids, table, None)

    def embed_share(self, ids: Any, table: Weight, first_id: int | None) -> Any:
        is_inflow = table.spec.role == "inflow"
        constants = {
            "table": table.data if is_inflow else table.data.parts[0],
            "first_id": first_id,
        }
        kernel = "look_up" if is_inflow else "embed"
        rows = self.call(Call(kernel, table.spec.shape[1], {}, {"ids": ids}, constants))
        return self._add_looked_up(rows, ids, table, first_id or 0)

    def linear(self, x: Any, weight: Weight, bias: Weight | None = None) -> Any:
        constants = {"matrix": weight.data.native, "bias": None if bias is None else bias.data}
        y = self.call(Call("linear", weight.spec.shape[0], {"x": x}, constants=constants))
        return self.add_adapters(y, x, weight)

    def select_adapters(self, batch: Batch) -> None:
        self._adapter_slots = batch.adapters

    def add_adapters(self, y: Any, x: Any, weight: Weight) -> Any:
        if not (weight.adapters and self._adapter_slots):
            return y
        down, up = weight.adapters
        slots = {"slots": self._adapter_slots[weight.spec.role == "head"]}
        inner = self._slotted(down, {"x": x}, slots)
        return self._slotted(up, {"x": inner, "addend": y}, slots)

    def stacked_linear(self, x: Any, stack: Weight) -> Any:
        count, outputs, _ = stack.spec.shape
        constants = {"stack": stack.data.native}
        return self.call(Call("stacked_linear", count * outputs, {"x": x}, constants=constants))

    def route(self, x: Any, router: Weight, bias: Weight | None, spec: ExpertsSpec) -> Any:
        scoring = spec.scoring == "sigmoid", spec.normalises, spec.scale
        groups = spec.num_groups, spec.top_groups, spec.group_top_k
        rule = _native.Routing(spec.top_k, *scoring, *groups)
        of_logits, of_ranks = (None, bias) if spec.limit is None else (bias, None)
        constants = {"bias": None if of_ranks is None else of_ranks.data, "rule": rule}
        logits = self.linear(x, router, of_logits)
        return self.call(Call("route", spec.num_experts, {"x": logits}, constants=constants))

    def experts(
        self,
        x: Any,
        routing: Any,
        gate_up: Weight,
        down: Weight,
        activation: Activation,
        spec: ExpertsSpec,
    ) -> Any:
        stacks = {"gate_up": gate_up.data.native, "down": down.data.native}
        constants = {**stacks, "activation": _native.Activation[activation]}
        inputs = {"x": x, "routing": routing}
        return self.call(Call("experts", down.spec.shape[1], inputs, constants=constants))

    def clamped_experts(
        self,
        x: Any,
        routing: Any,
        gate_up: tuple[Weight, Weight],
        down: tuple[Weight, Weight],
        spec: ExpertsSpec,
    ) -> Any:
        stacks = {"gate_up": gate_up[0].data.native, "down": down[0].data.native}
        clamping = gate_up[1].data, down[1].data, spec.limit, spec.gate_slope
        inputs, constants = {"x": x, "routing": routing}, {**stacks, "clamping": clamping}
        return self.call(Call("experts", down[0].spec.shape[1], inputs, constants=constants))

    def logits(self, x: Any, head: Weight) -> Any:
        return self.linear(x, head)

    def rms_norm(self, x: Any, weight: Weight, eps: float) -> Any:
        return self._normalize(x, (weight.data, None, eps))

    def grouped_rms_norm(self, x: Any, weight: Weight, eps: float, groups: int) -> Any:
        if groups == 1:
            return self.rms_norm(x, weight, eps)
        constants = {"norm": (weight.data, None, eps), "groups": groups}
        return self.call(Call("normalize", x.shape[1], {"x": x}, constants=constants))

    def layer_norm(self, x: Any, weight: Weight, bias: Weight, eps: float) -> Any:
        return self._normalize(x, (weight.data, bias.data, eps))

    def rotary(self, x: Any, positions: Any, table: Weight, head_size: int) -> Any:
        constants = {"table": table.data, "head_size": head_size}
        return self.call(Call("rotary", x.shape[1], {"x": x}, {"positions": positions}, constants))

    def attention(
        self, query: Any, key: Any, value: Any, batch: Batch, layer_cache: int, spec: AttentionSpec
    ) -> Any:
        return self._attend({"query": query, "key": key, "value": value}, batch, layer_cache, spec)

    def sink_attention(
        self,
        query: Any,
        key: Any,
        value: Any,
        sinks: Weight,
        batch: Batch,
        layer_cache: int,
        spec: AttentionSpec,
    ) -> Any:
        inputs = {"query": query, "key": key, "value": value}
        return self._attend(inputs, batch, layer_cache, spec, sinks=sinks.data)

    def shared_attention(
        self, query: Any, batch: Batch, layer_cache: int, spec: AttentionSpec
    ) -> Any:
        assert spec.kv_source is not None
        return self._attend({"query": query}, batch, spec.kv_source, spec)

    def latent_attention(
        self,
        query: Any,
        rope_query: Any,
        latent: Any,
        rope_key: Any,
        batch: Batch,
        layer_cache: int,
        spec: LatentAttentionSpec,
    ) -> Any:
        inputs = {"query": query, "rope_query": rope_query, "latent": latent, "rope_key": rope_key}
        constants = {"layer": layer_cache, "scale": spec.scale}
        call = Call("latent_attention", query.shape[1], inputs, constants=constants)
        return self.call(call, batch.attention)

    def encoder_attention(
        self, query: Any, key: Any, value: Any, batch: Batch, spec: EncoderAttentionSpec
    ) -> Any:
        return self.biased_attention(query, key, value, None, batch, spec)

    def biased_attention(
        self,
        query: Any,
        key: Any,
        value: Any,
        bias: Weight | None,
        batch: Batch,
        spec: EncoderAttentionSpec,
    ) -> Any:
        inputs = {"query": query, "key": key, "value": value}
        scoring = {"scale": spec.scale, "radius": spec.radius, "bias": bias and bias.data}
        constants = {"heads": spec.num_heads, **scoring}
        call = Call("encoder_attention", query.shape[1], inputs, constants=constants)
        return self.call(call, batch.attention)

    def causal_conv(
        self,
        x: Any,
        taps: Weight,
        activation: Activation,
        batch: Batch,
        layer_cache: int,
        spec: RecurrentSpec | ShortConvSpec,
    ) -> Any:
        kind = _native.Activation[activation]
        constants = {"taps": taps.data, "activation": kind, "layer": layer_cache}
        call = Call("convolve", x.shape[1], {"x": x}, constants=constants)
        return self.call(call, batch.attention)

    def gated_delta(
        self,
        query: Any,
        key: Any,
        value: Any,
        interval: Any,
        strength: Any,
        rates: Weight,
        batch: Batch,
        layer_cache: int,
        spec: GatedDeltaSpec,
    ) -> Any:
        inputs = {"query": query, "key": key, "value": value, "interval": interval}
        return self._recur({**inputs, "strength": strength}, rates, batch, layer_cache)

    def selective_scan(
        self,
        query: Any,
        key: Any,
        value: Any,
        interval: Any,
        rates: Weight,
        batch: Batch,
        layer_cache: int,
        spec: Mamba2Spec,
    ) -> Any:
        inputs = {"query": query, "key": key, "value": value, "interval": interval}
        return self._recur(inputs, rates, batch, layer_cache)

    def activation(self, x: Any, kind: Activation) -> Any:
        return self._activate(x, kind, gated=False)

    def gated_activation(self, x: Any, kind: Activation) -> Any:
        return self._activate(x, kind, gated=True)

    def gate(self, x: Any, gate: Any, kind: Activation) -> Any:
        constants = {"activation": _native.Activation[kind]}
        return self.call(Call("gate", x.shape[1], {"x": x, "gate": gate}, constants=constants))

    def scale(self, x: Any, factor: float) -> Any:
        return self.call(Call("scale", x.shape[1], {"x": x}, constants={"factor": factor}))

    def scale_features(self, x: Any, factors: Weight) -> Any:
        constants = {"factors": factors.data}
        return self.call(Call("scale_features", x.shape[1], {"x": x}, constants=constants))

    def add_bias(self, x: Any, bias: Weight) -> Any:
        offsets = torch.from_numpy(bias.data).repeat(x.shape[1] // bias.spec.shape[0])
        return self.apply("a norm's bias", offsets.add, x)

    def soft_cap(self, x: Any, bound: float) -> Any:
        return self.call(Call("soft_cap", x.shape[1], {"x": x}, constants={"bound": bound}))

    def add(self, x: Any, y: Any) -> Any:
        return self.call(Call("add", x.shape[1], {"x": x, "y": y}))

    def select_rows(self, x: Any, rows: Any) -> Any:
        return self.call(Call("select_rows", x.shape[1], {"x": x}, {"rows": rows}))

    def all_reduce(self, x: Any) -> Any:
        return self._gather(x, sums=True)

    def all_gather(self, x: Any) -> Any:
        return self._gather(x, sums=False)

    def _add_looked_up(self, rows: Any, ids: Any, table: Weight, first_id: int) -> Any:
        if not (table.embedding_adapters and self._adapter_slots):
            return rows
        (down, up), slots = table.embedding_adapters, {"slots": self._adapter_slots[0]}
        inner = self._slotted(down, {}, {**slots, "ids": ids}, first_id=first_id)
        return self._slotted(up, {"x": inner, "addend": rows}, slots)

    def _slotted(
        self, weight: Weight, inputs: Mapping[str, Any], indices: Mapping[str, Any], **more: Any
    ) -> Any:
        width = weight.spec.shape[1 if weight.spec.role == "adapter_down" else 2]
        constants = {"matrices": weight.data, **more}
        return self.call(Call("slotted_linear", width, inputs, indices, constants))

    def _gather(self, x: Any, *, sums: bool) -> Any:
        if self.num_ranks == 1:
            return x
        width = x.shape[1] * (1 if sums else self.num_ranks)
        if self.exchange:
            constants = {"exchange": self.exchange, "sums": sums}
            return self.call(Call("gather", width, {"x": x}, constants=constants))
        function = self._sum_ranks if sums else self.fallback.all_gather
        return self._in_torch(function, width, {"x": x})

    def _sum_ranks(self, x: Tensor) -> Tensor:
        """gloo's own order of adding depends on a token's place in the batch."""
        return reduce(torch.add, self.fallback.all_gather(x).chunk(self.num_ranks, dim=1))

    def _in_torch(
        self,
        function: Callable[..., Tensor],
        width: int,
        inputs: Mapping[str, Any] | None = None,
        indices: Mapping[str, Any] | None = None,
    ) -> Any:
        return self.call(Call(TORCH, width, inputs or {}, indices or {}, {"function": function}))

    def _attend(
        self, inputs: Mapping[str, Any], batch: Batch, layer: int, spec: AttentionSpec, **more: Any
    ) -> Any:
        scoring = {"scale": spec.scale, "window": spec.sliding_window, "soft_cap": spec.soft_cap}
        constants = {"layer": layer, **scoring, **more}
        call = Call("attention", inputs["query"].shape[1], inputs, constants=constants)
        return self.call(call, batch.attention)

    def _recur(self, inputs: Mapping[str, Any], rates: Weight, batch: Batch, layer: int) -> Any:
        constants = {"rates": rates.data, "layer": layer}
        call = Call("recur", inputs["value"].shape[1], inputs, constants=constants)
        return self.call(call, batch.attention)

    def _normalize(self, x: Any, norm: tuple[Any, Any, float]) -> Any:
        return self.call(Call("normalize", x.shape[1], {"x": x}, constants={"norm": norm}))

    def _activate(self, x: Any, kind: Activation, *, gated: bool) -> Any:
        if kind not in _native.Activation.__members__:
            reference = self.fallback.gated_activation if gated else self.fallback.activation
            return self.apply(kind, lambda part: reference(part, kind), x)
        width = x.shape[1] // 2 if gated else x.shape[1]
        constants = {"activation": _native.Activation[kind], "gated": gated}
        return self.call(Call("activate", width, {"x": x}, constants=constants))
