"""Weights: their canonical names and roles, where they come from, and their form on a device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from bedplate.plugin.errors import ModelError

if TYPE_CHECKING:
    from torch import Tensor

WeightRole = Literal[
    "embedding",
    "head",
    "linear",
    "stack",
    "router",
    "bias",
    "norm",
    "parameter",
    "rotary_table",
    "inflow",
]
"""Which ops read a weight, and its shape. Leave a role that you don't know to the fallback.

- `embedding`, `[entries, hidden]`: `embed`.
- `head`, `[vocab, hidden]`: `logits`; and `embed` too, if the model ties its embeddings.
- `linear`, `[outputs, inputs]`: `linear`.
- `stack`, `[matrices, outputs, inputs]`: `stacked_linear` and `experts`.
- `router`, `[experts, hidden]`: `route`.
- `bias`, `[outputs]`: `linear` and `layer_norm`.
- `norm`, `[size]`: `rms_norm` and `layer_norm`.
- `parameter`, small and of any shape: the op that names it.
- `rotary_table`, `[max_model_len, size]`: `rotary`. A row holds cosines, then sines.
- `inflow`, `[max_num_batched_tokens, hidden]`: `fill` and `embed`. A pipeline's later stages have
  it in place of an embedding, so a runner needs no other way to feed them.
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
    arrange: Callable[[Tensor], Tensor] | None = None
    """Turns the stacked sources into the weight's values, which are then given its shape.

    Sources whose other axes differ come to it flattened.
    """

    @property
    def is_float32(self) -> bool:
        """Whether it stays in float32 whatever the settings, since rounding it would cost much."""
        return self.role in ("router", "parameter", "rotary_table")


@dataclass(kw_only=True, eq=False)
class Weight:
    """A loaded weight. The object lasts as long as the model; its `data` may be replaced."""

    spec: WeightSpec
    data: Any
    """What `Ops.pack` returned. The reference ops keep a contiguous tensor on the device."""


@dataclass(frozen=True, kw_only=True)
class PortableWeight:
    """A packed weight as host tensors, in no device's layout, with nothing rounded again."""

    scheme: str
    """How the tensors make the weight. It is stored in checkpoints, so its meaning never changes.

    Any device can load three. `plain` is just `weight`. `row-scaled` is integers in `weight`, and a
    float32 for each of their rows in `scales`. `equalised` adds one for each column, in
    `input_scales`.
    """
    tensors: Mapping[str, Tensor]

    def tensor(self, name: str, dtype: str, *shape: int) -> Tensor:
        """Return one of `tensors`. Raise `ModelError` unless it has this dtype and shape."""
        found = self.tensors.get(name)
        if found is None or (str(found.dtype), found.shape) != (f"torch.{dtype}", shape):
            raise ModelError(
                f"The scheme {self.scheme!r} needs a tensor {name!r} of {dtype}, {list(shape)}."
            )
        return found


@dataclass(frozen=True, kw_only=True)
class SavedTensor:
    """One tensor of a sharded checkpoint."""

    name: str
    """The weight's name, a dot, and its name in the `PortableWeight`."""
    dtype: str
    """As torch spells it, such as `int8`."""
    shape: tuple[int, ...]
    rank: int
