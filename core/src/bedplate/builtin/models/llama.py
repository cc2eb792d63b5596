"""Llama, and the families that differ from it only in their config: Mistral, Qwen2 and Qwen3."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from bedplate.builtin.models.balancing import Balanced
from bedplate.modeling import (
    MAX_LAYERS,
    Attention,
    Decoder,
    DecoderLayer,
    Fields,
    GatedMlp,
    LayerContext,
    WeightList,
    read_decoder_spec,
)
from bedplate.plugin import Layer, ModelSpec

# transformers' values for the keys that a config leaves out.
LLAMA_DEFAULTS = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
MISTRAL_DEFAULTS = LLAMA_DEFAULTS | {
    "architectures": ["MistralForCausalLM"],
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
QWEN2_DEFAULTS = LLAMA_DEFAULTS | {
    "architectures": ["Qwen2ForCausalLM"],
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}
_QWEN3_DEFAULTS = QWEN2_DEFAULTS | {"architectures": ["Qwen3ForCausalLM"], "head_dim": 128}


class Llama(Balanced, Decoder):
    """Grouped-query attention with RoPE, and a gated MLP."""

    transformers_classes: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM",)

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        fields = with_defaults(Fields(raw), LLAMA_DEFAULTS)
        spec = with_attention_bias(read_spec_without_window(fields), fields)
        return replace(spec, is_standard=_is_ours(cls), mlp_bias=fields.flag("mlp_bias", False))

    @classmethod
    def list_layer_weights(cls, weights: WeightList, model: ModelSpec, index: int) -> None:
        DecoderLayer.list_weights(weights, model)
        Attention.list_weights(weights, model, index)
        GatedMlp.list_weights(weights, model)

    def make_layer(self, layer: LayerContext) -> Layer:
        return DecoderLayer(layer, Attention(layer), GatedMlp(layer))


class Mistral(Llama):
    """Llama with a sliding window, and no biases."""

    transformers_classes = ("MistralForCausalLM",)

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        spec = read_decoder_spec(with_defaults(Fields(raw), MISTRAL_DEFAULTS))
        return replace(spec, is_standard=_is_ours(cls))


class Qwen2(Llama):
    """Llama with a bias on `qkv`, and an optional window in its later layers."""

    transformers_classes = ("Qwen2ForCausalLM",)

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        spec = read_qwen_spec(with_defaults(Fields(raw), QWEN2_DEFAULTS))
        return replace(spec, is_standard=_is_ours(cls), qkv_bias=True)


class Qwen3(Llama):
    """Llama with norms on its query and key heads, and windows as in Qwen2."""

    transformers_classes = ("Qwen3ForCausalLM",)

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        fields = with_defaults(Fields(raw), _QWEN3_DEFAULTS)
        spec = with_attention_bias(read_qwen_spec(fields), fields)
        return replace(spec, is_standard=_is_ours(cls), head_norms=True)


def with_defaults(
    fields: Fields, defaults: Mapping[str, Any], *, theta: float | None = None
) -> Fields:
    """Fill in the keys that are missing or null, except where a null has a meaning.

    `theta` is RoPE's base, for a config that has it in none of its places.
    """
    if theta and "rope_theta" not in fields.section("rope_parameters"):
        defaults = {**defaults, "rope_theta": theta}
    # A null means a KV head for each query head, or no window.
    stated = {"num_key_value_heads", "sliding_window"} & fields.raw.keys()
    missing = (key for key in defaults if key not in fields and key not in stated)
    return fields.changed({**fields.raw, **{key: defaults[key] for key in missing}})


def with_window_pattern(fields: Fields, period: int) -> Fields:
    """Unless `layer_types` is there, give the window to all layers but the last of each period."""
    numbers = range(1, fields.count("num_hidden_layers", most=MAX_LAYERS) + 1)
    kinds = ["sliding_attention" if number % period else "full_attention" for number in numbers]
    return with_defaults(fields, {"layer_types": kinds})


def with_attention_bias(spec: ModelSpec, fields: Fields) -> ModelSpec:
    """Apply the key `attention_bias`, which covers both of attention's projections."""
    bias = fields.flag("attention_bias", False)
    return replace(spec, qkv_bias=bias, output_bias=bias)


def read_spec_without_window(fields: Fields, *, rotary_share: float | None = None) -> ModelSpec:
    """Read a family that has no sliding window. Refuse one that would cut the context."""
    spec = read_decoder_spec(fields, rotary_share=rotary_share)
    if "sliding_window" not in fields:
        return spec
    if fields.count("sliding_window") < spec.max_positions:
        raise fields.unsupported(
            "sliding_window",
            f"{spec.architecture} has no window: remove the key, or name "
            "MistralForCausalLM if the model was trained with one.",
        )
    return read_decoder_spec(_without_window(fields), rotary_share=rotary_share)


def read_qwen_spec(fields: Fields) -> ModelSpec:
    """Read a family whose window must be switched on, and then starts at `max_window_layers`."""
    if not fields.flag("use_sliding_window", False):
        return read_decoder_spec(_without_window(fields))
    first = fields.count("max_window_layers", 28, least=0)
    return read_decoder_spec(fields, first_sliding_layer=first)


def _without_window(fields: Fields) -> Fields:
    return fields.changed({**fields.raw, "sliding_window": None})


def _is_ours(family: type) -> bool:
    """A subclass from elsewhere may compute something else, so it is not taken for standard."""
    return family.__module__ == __name__
