"""Every op in plain torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bedplate.plugin import (
    Activation,
    AttentionSpec,
    Batch,
    Cache,
    DType,
    Ops,
    PortableWeight,
    Step,
    Weight,
    WeightSpec,
)
from bedplate.reference.attention import build_metadata, paged_attention

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
}


class ReferenceOps(Ops):
    """Activations have the weights' dtype; norms, rotation and attention work in float32."""

    def __init__(self, torch_device: str, dtype: DType) -> None:
        self._device = torch_device
        self._dtype: torch.dtype = getattr(torch, dtype)

    def describe(self) -> Mapping[str, str]:
        return {"kernels": "reference (plain torch)"}

    def pack(self, spec: WeightSpec, tensor: Tensor) -> Any:
        dtype = torch.float32 if spec.role == "rotary_table" else self._dtype
        return tensor.to(dtype).contiguous().to(self._device, copy=True)

    def unpack(self, weight: Weight) -> Tensor:
        tensor: Tensor = weight.data.to("cpu", copy=True)
        return tensor

    def export(self, weight: Weight) -> None:
        """The values are all there is."""

    def adopt(self, spec: WeightSpec, portable: PortableWeight) -> None:
        """It has no scheme of its own."""

    def prepare(self, step: Step, cache: Cache) -> Batch:
        def indices(values: Sequence[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int64).to(self._device)

        return Batch(
            token_ids=indices(step.token_ids),
            positions=indices(step.positions()),
            rows=indices(step.rows),
            attention=build_metadata(step, cache, self._device),
        )

    def embed(self, ids: Tensor, table: Weight) -> Tensor:
        return torch.index_select(table.data, 0, ids)

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        return functional.linear(x, weight.data, None if bias is None else bias.data)

    def logits(self, x: Tensor, head: Weight) -> Tensor:
        return functional.linear(x, head.data)

    def rms_norm(self, x: Tensor, weight: Weight, eps: float) -> Tensor:
        runs = torch.unflatten(x.float(), 1, (-1, weight.spec.shape[0]))
        normed: Tensor = (
            runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps) * weight.data
        )
        return normed.flatten(1).to(x.dtype)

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
        return paged_attention(
            query, key, value, batch.positions, batch.attention, layer_cache, spec
        )

    def activation(self, x: Tensor, kind: Activation) -> Tensor:
        return _ACTIVATIONS[kind](x)

    def gated_activation(self, x: Tensor, kind: Activation) -> Tensor:
        gate, up = x.chunk(2, dim=1)
        return _ACTIVATIONS[kind](gate) * up

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def split(self, x: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        return torch.split(x, list(sizes), dim=1)

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return torch.index_select(x, 0, rows)

    def apply(self, name: str, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return function(*inputs)
