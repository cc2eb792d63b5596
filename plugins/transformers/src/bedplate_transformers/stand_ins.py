"""Made-up weights and ops, on which a model of any size runs in little time and memory."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bedplate.plugin import (
    Activation,
    AttentionSpec,
    Batch,
    Cache,
    ExpertsSpec,
    Ops,
    Step,
    Weight,
    WeightSpec,
)
from bedplate_transformers.blueprint import Role
from bedplate_transformers.building import list_tensors, tensor_at
from bedplate_transformers.sources import outline_weights


class StandInOps(Ops):
    """The ops that a `Network` calls. A matrix has one value in each row, so it is never stored."""

    def __init__(self) -> None:
        self.unpacked: set[str] = set()
        """The weights whose values the model has read. From then on they are dense."""
        self.lookups: list[tuple[Weight, Tensor]] = []
        self._draws = torch.Generator().manual_seed(0)
        self._noise: dict[tuple[int, ...], Tensor] = {}
        self._columns: dict[tuple[int, int], Tensor] = {}

    def make_weights(self, module: Any, roles: Mapping[str, Role]) -> dict[str, Weight]:
        weights = {}
        for name in list_tensors(module):
            tensor = tensor_at(module, name)
            for spec in outline_weights(module, name, roles.get(name, "tensor")):
                data = self._values(name, tensor) if spec.role == "tensor" else None
                weights[spec.name] = Weight(spec=spec, data=data)
        return weights

    def unpack(self, weight: Weight) -> Tensor:
        self.unpacked.add(weight.spec.name)
        return self._normal(*weight.spec.shape)

    def prepare(self, step: Step, cache: Cache) -> Batch:
        token_ids, positions, rows = map(
            torch.tensor, (step.token_ids, step.positions(), step.rows)
        )
        return Batch(token_ids=token_ids, positions=positions, rows=rows, attention=step)

    def embed(self, ids: Tensor, table: Weight) -> Tensor:
        self.lookups.append((table, ids))
        if table.spec.name in self.unpacked:
            return self.unpack(table)[ids]
        return ((ids[:, None] + 0.5) * self._normal(table.spec.shape[1])).sin()

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        if weight.spec.name in self.unpacked:
            return functional.linear(x, self.unpack(weight))
        return self._project(x, weight.spec)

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
        factors = routing @ self._normal(spec.num_experts)
        return self._project(x, down.spec).tanh() * factors[:, None]

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        batch: Batch,
        layer_cache: Any,
        spec: AttentionSpec,
    ) -> Tensor:
        return _attend(query, key, value, None, batch.attention, layer_cache, spec)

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
        return _attend(query, key, value, sinks.data, batch.attention, layer_cache, spec)

    def _project(self, x: Tensor, spec: WeightSpec) -> Tensor:
        outputs, inputs = spec.shape[-2], x.shape[1]
        if (outputs, inputs) not in self._columns:
            columns = torch.randint(inputs, (outputs,), generator=self._draws)
            self._columns[outputs, inputs] = columns
        # Weights of one shape differ in where they start.
        shifted = x.roll(zlib.crc32(spec.name.encode()) % inputs, dims=1)
        return shifted[:, self._columns[outputs, inputs]] * self._normal(outputs)

    def _values(self, name: str, tensor: Tensor) -> Tensor:
        """Return a plain tensor's values. Zeros could hide a part of the model."""
        if not isinstance(tensor, nn.Parameter):  # a buffer, which transformers has filled
            return tensor
        if not tensor.is_floating_point():
            return torch.zeros_like(tensor, device="cpu")
        if tensor.ndim > 1:
            return self._normal(*tensor.shape)
        if name.endswith("dt_bias"):  # From step sizes that a model may clamp, to large ones.
            return torch.linspace(-12, 0, len(tensor))
        centre = -2 if name.endswith("A_log") else 0.7  # A low one makes recurrent state last.
        return centre + 0.2 * self._normal(*tensor.shape)

    def _normal(self, *shape: int) -> Tensor:
        """Return the one random tensor of this shape. A matrix's rows have a length of about 1."""
        if shape not in self._noise:
            scale = max(shape[-1], 1) ** -0.5 if len(shape) > 1 else 1
            self._noise[shape] = torch.randn(shape, generator=self._draws).mul_(scale)
        return self._noise[shape]


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    step: Step,
    cached: dict[int, Tensor],
    spec: AttentionSpec,
) -> Tensor:
    """Attend as `Ops.attention` does, with each sequence's keys and values under its id."""
    entries = torch.unflatten(torch.stack([key, value], dim=1), 2, (spec.num_kv_heads, -1))
    entries = entries.repeat_interleave(spec.num_heads // spec.num_kv_heads, dim=2)
    queries, lens = torch.unflatten(query, 1, (spec.num_heads, -1)), list(step.query_lens)
    outputs = []
    for sequence, own, new in zip(
        step.sequence_ids, torch.split(queries, lens), torch.split(entries, lens), strict=True
    ):
        cached[sequence] = torch.cat([cached.get(sequence, new[:0]), new])
        keys, values = cached[sequence].unbind(1)
        scores = torch.einsum("qhd,khd->hqk", own, keys) * spec.scale
        if spec.soft_cap:
            scores = (scores / spec.soft_cap).tanh() * spec.soft_cap
        positions = torch.arange(len(keys))
        age = positions[-len(own) :, None] - positions
        scores = scores.masked_fill((age < 0) | (age >= (spec.sliding_window or len(keys))), -1e30)
        shares = scores.softmax(dim=-1)
        if sinks is not None:
            shares = shares * (scores.logsumexp(-1, keepdim=True) - sinks.view(-1, 1, 1)).sigmoid()
        outputs.append(torch.einsum("hqk,khd->qhd", shares, values).flatten(1))
    return torch.cat(outputs)
