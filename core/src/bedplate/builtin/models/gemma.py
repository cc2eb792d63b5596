"""Gemma 2 and 3: norms on both sides of each block, and a window in most layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, cast

from bedplate.builtin.models.llama import with_attention_bias, with_defaults, with_window_pattern
from bedplate.builtin.models.stored import as_part_of, text_fields, text_name, with_one_added
from bedplate.modeling import (
    Attention,
    Decoder,
    Fields,
    GatedMlp,
    LayerContext,
    RmsNorm,
    WeightList,
    read_activation,
    read_decoder_spec,
    read_rope,
)
from bedplate.plugin import (
    AttentionSpec,
    Batch,
    Config,
    ImageSpec,
    Layer,
    ModelSpec,
    RopeSpec,
    WeightSpec,
)

if TYPE_CHECKING:
    from torch import Tensor

GEMMA_DEFAULTS = {
    "architectures": ["Gemma2ForCausalLM"],
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA3_DEFAULTS = GEMMA_DEFAULTS | {
    "architectures": ["Gemma3ForCausalLM"],
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
}
_SCORE_CAP, _LOGITS_CAP = "attn_logit_softcapping", "final_logit_softcapping"
_NORMS = {
    "attention_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "post_mlp_norm": "post_feedforward_layernorm",
}


class Gemma2(Decoder):
    """Every other layer has the window. Scores and logits are soft-capped."""

    transformers_classes: ClassVar[tuple[str, ...]] = ("Gemma2ForCausalLM",)

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        fields = with_defaults(Fields({_SCORE_CAP: 50, _LOGITS_CAP: 30, **raw}), GEMMA_DEFAULTS)
        spec = read_gemma_spec(with_window_pattern(fields, 2))
        cap = fields.number(_SCORE_CAP) if _SCORE_CAP in fields else None
        layers = (replace(x, scale=_read_scale(fields), soft_cap=cap) for x in attention_of(spec))
        return replace(spec, layers=tuple(layers))

    @classmethod
    def weight_specs(cls, config: Config) -> Sequence[WeightSpec]:
        return with_one_added(super().weight_specs(config))

    @classmethod
    def list_layer_weights(cls, weights: WeightList, model: ModelSpec, index: int) -> None:
        GemmaLayer.list_weights(weights, model)
        Attention.list_weights(weights, model, index)
        GatedMlp.list_weights(weights, model)

    def make_layer(self, layer: LayerContext) -> Layer:
        return GemmaLayer(layer, Attention(layer), NormedMlp(layer))


class Gemma3(Gemma2):
    """Five layers in six have the window, with a RoPE of their own. Heads have norms."""

    transformers_classes = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        whole = Fields(raw)
        text = with_defaults(text_fields(whole), _GEMMA3_DEFAULTS)
        text = with_window_pattern(text, text.count("sliding_window_pattern", 6))
        if _SCORE_CAP in text:  # transformers ignores it.
            raise text.unsupported(_SCORE_CAP)
        ropes = text.section("rope_parameters")
        far = {"rope_theta": text.number("rope_theta", 1e6), **ropes.section("full_attention").raw}
        far |= text.section("rope_scaling").raw
        near = {"rope_theta": text.number("rope_local_base_freq", 1e4)}
        near |= ropes.section("sliding_attention").raw
        spec = read_gemma_spec(with_rope(text, far))
        local = read_layer_rope(text, near, text.count("head_dim"))
        layers = (
            replace(x, scale=_read_scale(text), rope=local if x.sliding_window else None)
            for x in attention_of(spec)
        )
        token_id = whole.count(whole.spelling("image_token_id", "image_token_index"), 262144)
        images = ImageSpec(token_id=token_id, is_bidirectional=True)
        return replace(
            as_part_of(spec, whole, is_tied=True),
            layers=tuple(layers),
            head_norms=True,
            images=images if "vision_config" in whole else None,
            max_positions=text.count("max_position_embeddings"),  # which counts the scaling
        )

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        return super().source_name(text_name(stored_name), spec)


class GemmaLayer:
    """Attention and then an MLP, each normalised before it is added to the residual stream.

    `mlp` takes the stream itself, and returns the sum over the tensor ranks.
    """

    @staticmethod
    def list_weights(weights: WeightList, model: ModelSpec) -> None:
        for name, module in _NORMS.items():
            weights.norm(name, module, model.hidden_size)

    def __init__(
        self, layer: LayerContext, attention: Layer, mlp: Callable[[Tensor], Tensor]
    ) -> None:
        self.ops, self.attention, self.mlp = layer.ops, attention, mlp
        self.attention_norm = RmsNorm(layer, "attention_norm")
        self.post_attention_norm = RmsNorm(layer, "post_attention_norm")
        self.post_mlp_norm = RmsNorm(layer, "post_mlp_norm")

    def __call__(self, hidden: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        ops = self.ops
        attended = self.attention(self.attention_norm(hidden), batch, layer_cache)
        hidden = ops.add(hidden, self.post_attention_norm(ops.all_reduce(attended)))
        return ops.add(hidden, self.post_mlp_norm(self.mlp(hidden)))


class NormedMlp:
    """A gated MLP, with the norm before it and the sum over the tensor ranks after."""

    def __init__(self, layer: LayerContext) -> None:
        self.ops, self.norm, self.mlp = layer.ops, RmsNorm(layer, "mlp_norm"), GatedMlp(layer)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.ops.all_reduce(self.mlp(self.norm(hidden)))


def read_gemma_spec(fields: Fields) -> ModelSpec:
    """Read what all of Gemma's generations share."""
    # "vision" lets only an image's tokens see those after them.
    if fields.raw.get("use_bidirectional_attention") not in (None, False, "vision"):
        advice = "Choose a model with causal attention."
        raise fields.unsupported("use_bidirectional_attention", advice)
    unread = dict.fromkeys((_SCORE_CAP, _LOGITS_CAP, "hidden_act"))
    spec = read_decoder_spec(fields.changed({**fields.raw, **unread}))
    return replace(
        with_attention_bias(spec, fields),
        activation=read_activation(fields, "hidden_activation", "gelu_pytorch_tanh"),
        embedding_scale=spec.hidden_size**0.5,
        logits_soft_cap=fields.number(_LOGITS_CAP) if _LOGITS_CAP in fields else None,
    )


def attention_of(spec: ModelSpec) -> tuple[AttentionSpec, ...]:
    return cast("tuple[AttentionSpec, ...]", spec.layers)


def with_rope(fields: Fields, parameters: Mapping[str, Any]) -> Fields:
    """Return the config as if every layer had these RoPE settings."""
    return fields.changed({**fields.raw, "rope_scaling": None, "rope_parameters": parameters})


def read_layer_rope(fields: Fields, parameters: Mapping[str, Any], head_size: int) -> RopeSpec:
    return read_rope(with_rope(fields, parameters), head_size)[0]


def _read_scale(fields: Fields) -> float:
    return math.pow(fields.number("query_pre_attn_scalar", 256), -0.5)
