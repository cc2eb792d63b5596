"""Gated MLPs: one for all tokens, or a mixture of experts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from bedplate.models.blocks.block import Block
from bedplate.plugin import ExpertsSpec, Weight

if TYPE_CHECKING:
    from torch import Tensor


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
