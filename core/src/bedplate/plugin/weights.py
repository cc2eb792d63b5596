"""Weights: their canonical names and roles, where they come from, and their form on a device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

WeightRole = Literal["embedding", "head", "linear", "bias", "norm", "rotary_table"]
"""Which ops read a weight, and its shape.

- `embedding`, `[entries, hidden]`: `embed`.
- `head`, `[vocab, hidden]`: `logits`; and `embed` too, if the model ties its embeddings.
- `linear`, `[outputs, inputs]`: `linear`.
- `bias`, `[outputs]`: `linear` and `layer_norm`.
- `norm`, `[size]`: `rms_norm` and `layer_norm`.
- `rotary_table`, `[max_model_len, size]`: `rotary`. A row holds cosines, then sines.
"""


@dataclass(frozen=True, kw_only=True)
class WeightSource:
    """One tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]
    """As stored. A checkpoint that differs is refused."""
    transposed: bool = False
    """The checkpoint stores it as `[inputs, outputs]`."""


@dataclass(frozen=True, kw_only=True)
class WeightSpec:
    """How to make one weight: by stacking `sources` along the first axis, or by `compute`."""

    name: str
    """Canonical, so that a foreign runtime can borrow it, such as `layers.0.qkv`."""
    role: WeightRole
    shape: tuple[int, ...]
    sources: tuple[WeightSource, ...] = ()
    compute: Callable[[], Tensor] | None = None


@dataclass(kw_only=True, eq=False)
class Weight:
    """A loaded weight. The object lasts as long as the model; its `data` may be replaced."""

    spec: WeightSpec
    data: Any
    """What `Ops.pack` returned. The reference ops keep a contiguous tensor on the device."""
