"""What every part of a layer has."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from bedplate.plugin import Activation, Ops, Weight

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
