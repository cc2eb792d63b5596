"""Operands that exist twice: for the device's ops, and for the reference's."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bedplate.plugin import Ops, SequenceShape, Step, Weight, WeightRole, WeightSpec
from bedplate_testing.kit.spy import Parts
from bedplate_testing.kit.tolerance import require_same_weight, to_host
from bedplate_testing.kit.verdict import expecting

_CANONICAL_NAMES: dict[WeightRole, str] = {
    "embedding": "embedding",
    "head": "head",
    "linear": "layers.0.down",
    "stack": "layers.0.experts_down",
    "router": "layers.0.router",
    "parameter": "layers.0.router_bias",
    "bias": "layers.0.down_bias",
    "norm": "final_norm",
    "rotary_table": "rotary_table",
    "inflow": "inflow",
}


class Pair(NamedTuple):
    device: Any
    reference: Any


class Operands:
    """Its values are exact in the weights' dtype, so both sides begin from the same numbers."""

    def __init__(self, parts: Parts, reference: Ops) -> None:
        self.parts = parts
        self.reference = reference
        self._generator = torch.Generator().manual_seed(0)
        self._weight_dtype: torch.dtype = getattr(torch, parts.config.dtype)
        with expecting("The model embeds a token.", "Ops.prepare and Ops.embed"):
            step = Step.made_up([SequenceShape(query_len=1)], parts.cache)
            self.dtype = parts.runner.model.embed(parts.ops.prepare(step, parts.cache)).dtype
        """The type of the device's activations."""

    def values(self, *shape: int, spread: float = 1, mean: float = 0) -> Tensor:
        drawn = torch.randn(shape, generator=self._generator) * spread + mean
        return drawn.to(self._weight_dtype).to(self.dtype).float()

    def upload(self, values: Tensor) -> Tensor:
        return values.to(self.dtype).to(self.parts.device.torch_device, copy=True)

    def activations(self, values: Tensor, *, as_view: bool) -> Pair:
        """A view's rows are not adjacent, as after `Ops.split`."""
        if not as_view:
            return Pair(self.upload(values), values)
        width = values.shape[1]
        wide = self.upload(torch.cat([-values, values, -values], dim=1))
        return Pair(wide[:, width : 2 * width], values)

    def pack(self, role: WeightRole, tensor: Tensor) -> Weight:
        spec = WeightSpec(name=_CANONICAL_NAMES[role], role=role, shape=tuple(tensor.shape))
        return Weight(spec=spec, data=self.parts.ops.pack(spec, tensor))

    def weight(self, role: WeightRole, values: Tensor) -> Pair:
        """The reference gets what the device says that it computes with, once that is checked."""
        config = self.parts.config
        is_float32 = WeightSpec(name="", role=role, shape=()).is_float32
        given = values.to(torch.float32 if is_float32 else self._weight_dtype, copy=True)
        weight = self.pack(role, given)
        given.zero_()  # The core unmaps a weight's file once `pack` has returned.
        unpacked = to_host(self.parts.ops.unpack(weight))
        expected = (
            f"In {config.dtype}, a {role} weight of shape {list(values.shape)} is copied by pack "
            "and comes back from unpack"
        )
        require_same_weight(unpacked, values, config, expected)
        data = self.reference.pack(weight.spec, unpacked)
        return Pair(weight, Weight(spec=weight.spec, data=data))
