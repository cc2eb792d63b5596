"""LFM2: gated short convolutions, with attention in some layers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bedplate.builtin.models.balancing import Balanced
from bedplate.builtin.models.llama import read_spec_without_window, with_defaults
from bedplate.builtin.models.recurrent import list_taps, read_recurrent_layers
from bedplate.modeling import (
    Attention,
    Decoder,
    DecoderLayer,
    Fields,
    GatedMlp,
    LayerContext,
    Linear,
    WeightList,
)
from bedplate.plugin import Batch, Layer, ModelSpec, Section, ShortConvSpec, Split

if TYPE_CHECKING:
    from torch import Tensor

_DEFAULTS = {
    "architectures": ["Lfm2ForCausalLM"],
    "vocab_size": 65536,
    "hidden_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
}
# Its modules, by the names that Llama has for them.
_RENAMED = {
    "embedding_norm": "norm",
    "operator_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "q_layernorm": "q_norm",
    "k_layernorm": "k_norm",
    "out_proj": "o_proj",
    "feed_forward": "mlp",
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
}


class Lfm2(Balanced, Decoder):
    """Its attention has norms on the query and key heads."""

    transformers_classes = ("Lfm2ForCausalLM",)
    ported_model_types = ("lfm2",)

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        fields = with_defaults(Fields(raw), _DEFAULTS, theta=1e6)
        tied_key = fields.spelling("tie_embedding", "tie_word_embeddings")
        respelt = {
            "intermediate_size": _read_mlp_size(fields),
            "rms_norm_eps": fields.number("norm_eps", 1e-5),
            "tie_word_embeddings": fields.flag(tied_key, True),
            "hidden_act": None,
            "layer_types": None,
        }
        spec = read_spec_without_window(fields.changed({**fields.raw, **respelt}))
        width, indices = fields.count("conv_L_cache", 3, least=2), range(len(spec.layers))
        conv = ShortConvSpec(conv_size=spec.hidden_size, conv_width=width)
        attending = fields.indices("full_attn_idxs") if "full_attn_idxs" in fields else indices
        by_index = [index not in attending for index in indices]
        kinds = zip(spec.layers, read_recurrent_layers(fields, by_index, ("conv",)), strict=True)
        return replace(
            spec,
            layers=tuple(conv if is_conv else layer for layer, is_conv in kinds),
            head_norms=True,
            details={"conv_bias": fields.flag("conv_bias", False)},
        )

    @classmethod
    def list_layer_weights(cls, weights: WeightList, model: ModelSpec, index: int) -> None:
        DecoderLayer.list_weights(weights, model)
        if isinstance(spec := model.layers[index], ShortConvSpec):
            ShortConv.list_weights(weights, spec, bias=model.details["conv_bias"])
        else:
            Attention.list_weights(weights, model, index)
        GatedMlp.list_weights(weights, model)

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        renamed = ".".join(_RENAMED.get(part, part) for part in stored_name.split("."))
        return super().source_name(renamed, spec)

    def make_layer(self, layer: LayerContext) -> Layer:
        if isinstance(layer.spec, ShortConvSpec):
            return DecoderLayer(layer, ShortConv(layer, layer.spec), GatedMlp(layer))
        return DecoderLayer(layer, Attention(layer), GatedMlp(layer))


class ShortConv:
    """A convolution over the latest tokens, with a gate before it and another after."""

    @staticmethod
    def list_weights(weights: WeightList, spec: ShortConvSpec, *, bias: bool) -> None:
        size, features = spec.conv_size, Section(spec.conv_size, noun="convolved features")
        inputs, split = {"conv.in_proj": 3 * size}, Split(0, (features,) * 3)
        weights.linear("recurrent_input", inputs, size, bias=bias, sharding=split)
        list_taps(weights, spec, "conv.conv", features, bias=bias)
        output, split = {"conv.o_proj": size}, Split(1, (features,))
        weights.linear("recurrent_output", output, size, bias=bias, sharding=split)

    def __init__(self, layer: LayerContext, spec: ShortConvSpec) -> None:
        self.ops, self.spec, self.taps = layer.ops, spec, layer.weight("taps")
        self.input = Linear(layer, "recurrent_input")
        self.output = Linear(layer, "recurrent_output")

    def __call__(self, x: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        ops, spec = self.ops, self.spec
        before, after, value = ops.split(self.input(x), [spec.conv_size] * 3)
        gated = ops.gate(value, before, "identity")
        convolved = ops.causal_conv(gated, self.taps, "identity", batch, layer_cache, spec)
        return self.output(ops.gate(convolved, after, "identity"))


def _read_mlp_size(fields: Fields) -> int:
    size = fields.count(fields.spelling("block_ff_dim", "intermediate_size"), 12288)
    if not fields.flag("block_auto_adjust_ff_dim", True):
        return size
    size = int(fields.number("block_ffn_dim_multiplier", 1) * (2 * size // 3))
    return size + -size % fields.count("block_multiple_of", 256)
