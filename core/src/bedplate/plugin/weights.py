"""Weights: their roles, how they are made and sharded, and their form on a device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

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
    "tensor",
    "adapter_down",
    "adapter_up",
]
"""Which ops read a weight, and its shape. Leave a role that you don't know to the fallback.

- `embedding`, `[entries, hidden]`: `embed`.
- `head`, `[vocab, hidden]`: `logits`; and `embed` too, if the model ties its embeddings.
- `linear`, `[outputs, inputs]`: `linear`.
- `stack`, `[matrices, outputs, inputs]`: `stacked_linear` and the experts' ops.
- `router`, `[experts, hidden]`: `route`.
- `bias`, `[outputs]`: `linear` and `layer_norm`.
- `norm`, `[size]`: `rms_norm` and `layer_norm`.
- `parameter`, small and of any shape: the op that names it.
- `rotary_table`, `[max_model_len, size]`: `rotary`. A row holds cosines, then sines.
  For positions in three axes, it has `max_num_batched_tokens` more rows, for `fill_end`.
- `inflow`, `[max_num_batched_tokens, hidden]`: `fill` and `embed`. A pipeline's later stages have
  it in place of an embedding: it holds the previous stage's output, and token ids index it.
  With the feature "images", others hold the rows of a step's images, for `embed_share`.
- `tensor`, of any shape: no op. With the feature "torch-models", the model's own code reads its
  `data`, so that must be a torch tensor on the device. Integers stay as they are stored.
- `adapter_down`, `[slots, rank, inputs]`, and `adapter_up`, `[slots, rank, outputs]`: `write_slot`,
  and the ops of the weight whose `AdapterSlots` they are. Unused rows are zeros.
"""


@dataclass(frozen=True, kw_only=True)
class WeightSource:
    """One tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]
    """As stored. A checkpoint that differs is refused."""
    transposed: bool = False
    """Whether the checkpoint stores the matrix, or each of a stack, as `[inputs, outputs]`."""
    interleaved: bool = False
    """Whether each matrix's outputs alternate between the weight's two halves: gate, up, gate."""


@dataclass(frozen=True)
class Section:
    """A run of equal units along a weight's axis, such as heads. No unit is cut in two."""

    count: int
    width: int = 1
    """How many rows or columns one unit has."""
    _: KW_ONLY
    noun: str = "features"
    """What an error calls the units, if the ranks do not divide them."""
    may_repeat: bool = False
    """With fewer units than ranks, neighbouring ranks get copies of one, as with KV heads."""


@dataclass(frozen=True)
class Split:
    """Gives each tensor rank an equal part of each section. They lie end to end along `axis`."""

    axis: int
    sections: tuple[Section, ...]


Sharding: TypeAlias = Split | Literal["replicated", "first_rank", "vocabulary"]
"""What each tensor rank gets of a weight.

- A `Split`: its part of each section.
- `replicated`: all of it.
- `first_rank`: all of it on the first rank and zeros on the others, for a bias on outputs that the
  ranks then sum.
- `vocabulary`: its run of the rows, which are padded with zeros to divide.
"""


@dataclass(frozen=True, kw_only=True)
class WeightSpec:
    """How to make one weight, either from the checkpoint or by `compute`.

    The `sources` are stacked along the first axis. Then `row_order`, `arrange` and `sharding`
    apply, in that order.
    """

    name: str
    """Such as `layers.0.qkv`. A canonical name lets a foreign runtime borrow the weight."""
    role: WeightRole
    shape: tuple[int, ...]
    """A model gives the whole weight's. On one of several ranks, it is that of the rank's shard."""
    sources: tuple[WeightSource, ...] = ()
    compute: Callable[[], Tensor] | None = None
    row_order: tuple[int, ...] | None = field(default=None, repr=False)
    """For each of the weight's rows, its index in the stacked sources."""
    arrange: Callable[[Tensor], Tensor] | None = None
    """Any other change to the stacked sources. The result is reshaped to the whole weight's shape.

    Sources whose other axes differ are flattened before they are stacked.
    """
    sharding: Sharding | None = None
    """On several tensor ranks, only a norm or a canonical weight may leave this out."""
    is_quantizable: bool = True
    """If not, as in a vision tower, it should stay in `dtype` whatever `quantization` is."""

    @property
    def is_float32(self) -> bool:
        """Whether the weight stays in float32 whatever the settings, for the sake of accuracy."""
        return self.role in ("router", "parameter", "rotary_table", "tensor")


class AdapterSlots(NamedTuple):
    """A matrix's LoRA adapters. That in slot `n` adds `x @ down[n].T @ up[n]` to its outputs."""

    down: Weight
    up: Weight


@dataclass(kw_only=True, eq=False)
class Weight:
    """A loaded weight. The object lives as long as the model; its `data` may be replaced."""

    spec: WeightSpec
    data: Any
    """What `Ops.pack` returned. The reference ops keep a contiguous tensor on the device."""
    adapters: AdapterSlots | None = None
    """With the feature "adapters", what `linear` and `logits` add to their product."""
    embedding_adapters: AdapterSlots | None = None
    """The same for `embed`, where a token's input is 1 at its id and 0 elsewhere."""


@dataclass(frozen=True, kw_only=True)
class PortableWeight:
    """A packed weight as host tensors, in a form that is independent of the device and lossless."""

    scheme: str
    """How the tensors make the weight. It is stored in checkpoints, so its meaning never changes.

    Any device can load four. `plain` is just `weight`. `row-scaled` is integers in `weight`, and a
    float32 for each of their rows in `scales`. `equalised` adds one for each column, in
    `input_scales`. `quantized` is a `QuantizedWeight`.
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
