"""Describes a model without torch, so that a plugin can judge it before anything loads.

A field that changes what is computed names a feature in its metadata. A model in which that field
is not at its default is then refused by every plugin that does not declare the feature.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from bedplate.plugin.settings import DType

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid", "identity"]
"""Only a `ShortConvSpec` layer uses "identity"."""
Capture = Literal["layers", "whole", "none"]
Task = Literal["generate", "embed", "classify", "score"]
"""What a caller can ask of a model. A `ModelSpec` has one of the first two."""


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """Describes one layer's attention or recurrence, and what it caches. Each kind is a subclass.

    A device lists the kinds that it runs in `Capabilities.layers`, and the core refuses the others.
    """

    @property
    def token_shapes(self) -> tuple[tuple[int, int], ...]:
        """The `(heads, size)` of a token's keys, and of its values. Empty if none are cached."""
        return ()

    @property
    def state_shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shapes of a sequence's recurrent state. Empty if the layer has none."""
        return ()

    def sharded(self, ranks: int) -> Self:
        """Return the spec of what one of this many tensor ranks computes."""
        return self


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(LayerSpec):
    """Causal attention. Query head `h` reads KV head `h // (num_heads // num_kv_heads)`."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    """Multiplies the scores before the softmax."""
    sliding_window: int | None = None
    """How many positions a token sees, its own included. None means all before it."""
    has_rope: bool = field(default=True, metadata={"feature": "ops"})
    """False if this layer goes without the model's RoPE."""
    rope: RopeSpec | None = field(default=None, hash=False, metadata={"feature": "ops"})
    """This layer's RoPE, if it is not the model's."""
    soft_cap: float | None = field(default=None, metadata={"feature": "soft-capping"})
    """A scaled score `s` becomes `soft_cap * tanh(s / soft_cap)`."""
    has_sinks: bool = field(default=False, metadata={"feature": "attention-sinks"})
    """Whether the layer uses `Ops.sink_attention`."""
    kv_source: int | None = field(default=None, metadata={"feature": "shared-kv"})
    """The earlier layer whose cache this one reads, through `Ops.shared_attention`."""

    @property
    def token_shapes(self) -> tuple[tuple[int, int], ...]:
        return ((self.num_kv_heads, self.head_size),) * 2 if self.kv_source is None else ()

    def sharded(self, ranks: int) -> Self:
        return replace(
            self,
            num_heads=max(1, self.num_heads // ranks),
            num_kv_heads=max(1, self.num_kv_heads // ranks),
        )


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(LayerSpec):
    """Causal attention in which all heads read one latent, as both key and value (MLA).

    A token also has one rotated key. The cache holds that as its key, and the latent as its value.
    """

    num_heads: int
    latent_size: int
    rope_size: int
    scale: float

    @property
    def token_shapes(self) -> tuple[tuple[int, int], ...]:
        return (1, self.rope_size), (1, self.latent_size)

    def sharded(self, ranks: int) -> Self:
        return replace(self, num_heads=max(1, self.num_heads // ranks))


@dataclass(frozen=True, kw_only=True)
class EncoderAttentionSpec(LayerSpec):
    """Bidirectional attention. A whole sequence runs in one step, and nothing is cached."""

    num_heads: int
    head_size: int
    scale: float
    radius: int | None = field(default=None, metadata={"feature": "encoder-window"})
    """How many positions a token sees on either side. None means all."""
    has_bias: bool = field(default=False, metadata={"feature": "relative-bias"})
    """Whether the layer uses `Ops.biased_attention`."""
    rope: RopeSpec | None = field(default=None, hash=False, metadata={"feature": "ops"})

    def sharded(self, ranks: int) -> Self:
        return replace(self, num_heads=max(1, self.num_heads // ranks))


@dataclass(frozen=True, kw_only=True)
class RecurrentSpec(LayerSpec):
    """A recurrent layer: a short convolution over the tokens, then a state matrix for each head.

    Head `h` has the query and key of group `h // (num_heads // num_groups)`.
    """

    num_heads: int
    num_groups: int
    key_size: int
    value_size: int
    conv_width: int
    """How many tokens the convolution sees, the present one included. At least 2."""

    @property
    def conv_size(self) -> int:
        """The features that are convolved: queries, keys and values."""
        return 2 * self.num_groups * self.key_size + self.num_heads * self.value_size

    @property
    def state_shapes(self) -> tuple[tuple[int, ...], ...]:
        """The convolution's latest inputs, oldest first, and the heads' matrices."""
        history = (self.conv_width - 1, self.conv_size)
        return history, (self.num_heads, self.key_size, self.value_size)

    def sharded(self, ranks: int) -> Self:
        return replace(
            self,
            num_heads=max(1, self.num_heads // ranks),
            num_groups=max(1, self.num_groups // ranks),
        )


@dataclass(frozen=True, kw_only=True)
class GatedDeltaSpec(RecurrentSpec):
    """Gated delta net. `Ops.gated_delta` has the rule."""


@dataclass(frozen=True, kw_only=True)
class Mamba2Spec(RecurrentSpec):
    """Mamba2, whose C, B and x are the query, key and value. `Ops.selective_scan` has the rule."""


@dataclass(frozen=True, kw_only=True)
class ShortConvSpec(LayerSpec):
    """A layer that mixes tokens by `Ops.causal_conv` alone."""

    conv_size: int
    """The features that are convolved."""
    conv_width: int
    """How many tokens the convolution sees, the present one included. At least 2."""

    @property
    def state_shapes(self) -> tuple[tuple[int, ...], ...]:
        """The convolution's latest inputs, oldest first."""
        return ((self.conv_width - 1, self.conv_size),)

    def sharded(self, ranks: int) -> Self:
        return replace(self, conv_size=self.conv_size // ranks)


ALL_LAYERS: tuple[type[LayerSpec], ...] = (
    AttentionSpec,
    LatentAttentionSpec,
    EncoderAttentionSpec,
    GatedDeltaSpec,
    Mamba2Spec,
)
"""Every kind of layer in version 1 of the contract. It never grows."""


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """A mixture of gated MLPs, and how `Ops.route` chooses among them."""

    num_experts: int
    top_k: int
    """How many experts each token uses."""
    intermediate_size: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalises: bool = False
    """Whether the chosen experts' scores are divided by their sum."""
    scale: float = 1
    """Multiplies the scores, after any normalising."""
    num_groups: int = 1
    top_groups: int = 1
    """A token chooses only within this many of the groups, which are runs of equal length."""
    group_top_k: int = 1
    """A group is ranked by the sum of this many of its best experts."""
    dense_layers: tuple[int, ...] = ()
    """The whole model's layers that have a gated MLP in place of the experts."""
    limit: float | None = field(default=None, metadata={"feature": "clamped-experts"})
    """If set, the layer uses `Ops.clamped_experts`, and the router's bias joins its logits."""
    gate_slope: float = field(default=1, metadata={"feature": "clamped-experts"})


@dataclass(frozen=True, kw_only=True)
class RopeSpec:
    """Rotary positions. Compute with the model's rotary table, which has the scaling applied."""

    size: int
    """Features of each head that rotate."""
    theta: float
    scaling: str = "default"
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """The scaling's own numbers, named as in `config.json`."""
    short_context: int | None = field(default=None, metadata={"feature": "scaled-rope"})
    """If set, the angles are different at every position once `max_model_len` exceeds this."""


@dataclass(frozen=True, kw_only=True)
class ImageSpec:
    """How a language model takes the rows that an image encoder makes."""

    token_id: int
    """The token that stands in the prompt for each row."""
    num_deep_layers: int = 0
    """The first so many layers each have a further row added to their output (DeepStack)."""
    rope_sections: tuple[int, ...] = ()
    """RoPE's pairs for time, height and width, which are interleaved. Empty for one axis."""
    is_bidirectional: bool = False
    """Whether a span's tokens all see each other. That needs the feature "image-attention"."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The dimensions of a model, or of the shard of it that one rank holds."""

    architecture: str
    """As in `config.json`, such as `LlamaForCausalLM`."""
    dtype: DType
    """The type that the checkpoint was saved in."""
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    activation: Activation
    is_standard: bool = False
    """Whether the model is Llama but for what these fields say, so that a runtime can rebuild it.

    That means canonical weights, RMS norms before attention and before a gated MLP, RoPE over
    whole heads, and layers that differ only in their windows. With the feature "experts", they
    may stand in for MLPs: chosen by a softmax, with no bias, groups or shared expert.
    """
    tied_embeddings: bool = field(default=False, metadata={"feature": "tied-embeddings"})
    qkv_bias: bool = field(default=False, metadata={"feature": "qkv-bias"})
    output_bias: bool = field(default=False, metadata={"feature": "output-bias"})
    mlp_bias: bool = field(default=False, metadata={"feature": "mlp-bias"})
    head_norms: bool = field(default=False, metadata={"feature": "head-norms"})
    """Whether each query and key head has an RMS norm before it is rotated."""
    added_biases: frozenset[str] = field(default=frozenset(), metadata={"feature": "added-biases"})
    """The whole model's norms and matrices that have a bias only in this checkpoint."""
    embedding_scale: float = field(default=1, metadata={"feature": "multipliers"})
    residual_scale: float = field(default=1, metadata={"feature": "multipliers"})
    """Multiplies each block's output, before it is added to the residual stream."""
    logits_scale: float = field(default=1, metadata={"feature": "multipliers"})
    logits_soft_cap: float | None = field(default=None, metadata={"feature": "soft-capping"})
    """The bound for `Ops.soft_cap`, which the logits pass through last."""
    learned_scales: bool = field(default=False, metadata={"feature": "learned-scales"})
    """Whether the model uses `Ops.scale_features`."""
    capture: Capture = field(default="layers", metadata={"feature": "torch-models"})
    """What a runner may compile or record: any `layers`, only the `whole` forward, or `none`.

    With `none`, every step must reach the innermost runner. With either of the last two, the model
    may have weights of the role `tensor`, and may call ops between torch code of its own.
    """
    rope: RopeSpec | None = None
    experts: ExpertsSpec | None = None
    """The mixture of experts, in the layers that have one."""
    images: ImageSpec | None = None
    """Set if the model can see. Without the feature "images", it reads only text."""
    task: Task = "generate"
    """With "embed", the core pools the rows of a whole input into one."""
    labels: tuple[str, ...] = field(default=(), metadata={"feature": "ops"})
    """A classifier's. Its task is "embed", and each of its rows has a logit for each label."""
    num_token_types: int = field(default=1, metadata={"feature": "ops"})
    """A token of type `n`, as in a pair's second text, has `n * vocab_size` added to its id."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """What the model's own code needs to find its weights in the checkpoint. Not for others."""
    share_of: ModelSpec | None = None
    """The whole model, if this describes one rank's shard."""
    feeds_stage: bool = False
    """Whether a later pipeline stage follows. If so, a step returns every token's hidden state."""

    @property
    def whole(self) -> ModelSpec:
        """The unsharded model."""
        return self.share_of or self

    @property
    def output_size(self) -> int:
        """The width of a row of logits. Without a head, those are the hidden states."""
        if self.task == "generate" and not self.feeds_stage:
            return self.vocab_size
        return self.hidden_size if self.feeds_stage else len(self.labels) or self.hidden_size

    @property
    def has_blocks(self) -> bool:
        """Whether any layer caches something for each token."""
        return any(layer.token_shapes for layer in self.layers)

    @property
    def needs_runs(self) -> bool:
        """Whether any layer's reference op reads `Batch.runs`."""
        return not all(x.token_shapes or isinstance(x, AttentionSpec) for x in self.layers)

    @property
    def state_size(self) -> int:
        """How many values of recurrent state one sequence has, over all layers."""
        return sum(math.prod(shape) for layer in self.layers for shape in layer.state_shapes)
