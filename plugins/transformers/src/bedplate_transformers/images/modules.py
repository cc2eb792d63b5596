"""The parts of a tower that run on the device's ops: linear layers, activations and attention."""

from __future__ import annotations

from typing import Any

import transformers
from torch import Tensor, nn

from bedplate import plugin
from bedplate.plugin import EncoderAttentionSpec, Weight
from bedplate_transformers.packed import Backend

_ATTENTION = "bedplate_patches"


class Linear(nn.Module):
    def __init__(self, backend: Backend, weight: Weight, bias: Weight | None) -> None:
        super().__init__()
        self._backend, self._weight, self._bias = backend, weight, bias

    def forward(self, x: Tensor) -> Tensor:
        product = self._backend.ops.linear(self._backend.rows(x), self._weight, self._bias)
        return product.float().reshape(*x.shape[:-1], -1)


class Activation(nn.Module):
    def __init__(self, backend: Backend, kind: plugin.Activation) -> None:
        super().__init__()
        self._backend, self._kind = backend, kind

    def forward(self, x: Tensor) -> Tensor:
        return self._backend.ops.activation(self._backend.rows(x), self._kind).float().view(x.shape)


def attend_on_ops(module: Any, backend: Backend) -> None:
    """If this is a tower's attention, have it call `Ops.patch_attention`."""
    if type(module).__name__.endswith("Attention"):
        module.config._attn_implementation, module.backend = _ATTENTION, backend


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    scaling: float,
    is_real: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The inputs are `[1, heads, patches, size]`. transformers makes no mask for a name of ours."""
    _, heads, count, size = query.shape
    backend: Backend = module.backend
    q, k, v = (backend.rows(x[0].transpose(0, 1).flatten(1)) for x in (query, key, value))
    spec = EncoderAttentionSpec(num_heads=heads, head_size=size, scale=scaling)
    mixed = backend.ops.patch_attention(q, k, v, None if is_real is None else is_real[:, 0], spec)
    return mixed.float().view(1, count, heads, size), None


transformers.AttentionInterface.register(_ATTENTION, _attend)
