"""gpt-oss: attention with sinks, windowed in every other layer, and clamped experts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from bedplate.builtin.models.llama import with_attention_bias, with_defaults, with_window_pattern
from bedplate.modeling import (
    Attention,
    Decoder,
    DecoderLayer,
    Fields,
    LayerContext,
    WeightList,
    read_decoder_spec,
)
from bedplate.plugin import AttentionSpec, ExpertsSpec, Layer, ModelSpec, Section, Split

if TYPE_CHECKING:
    from torch import Tensor

_DEFAULTS = {
    "architectures": ["GptOssForCausalLM"],
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "sliding_window": 128,
    "attention_bias": True,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}


class GptOss(Decoder):
    """Every matrix of a layer has a bias."""

    transformers_classes = ("GptOssForCausalLM",)

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        fields = with_window_pattern(with_defaults(Fields(raw), _DEFAULTS, theta=150000), 2)
        spec = with_attention_bias(read_decoder_spec(fields), fields)
        count = fields.count(fields.spelling("num_experts", "num_local_experts"), 128)
        experts = ExpertsSpec(
            num_experts=count,
            top_k=fields.count("num_experts_per_tok", 4, most=count),
            intermediate_size=spec.intermediate_size,
            normalises=True,
            limit=fields.number("swiglu_limit", 7),
            gate_slope=fields.number("swiglu_alpha", 1.702),
        )
        layers = (replace(cast(AttentionSpec, layer), has_sinks=True) for layer in spec.layers)
        return replace(spec, layers=tuple(layers), experts=experts)

    @classmethod
    def list_layer_weights(cls, weights: WeightList, model: ModelSpec, index: int) -> None:
        DecoderLayer.list_weights(weights, model)
        Attention.list_weights(weights, model, index)
        ClampedExperts.list_weights(weights, model)

    def make_layer(self, layer: LayerContext) -> Layer:
        return DecoderLayer(layer, Attention(layer), ClampedExperts(layer))


class ClampedExperts:
    """The mixture that `Ops.clamped_experts` computes."""

    @staticmethod
    def list_weights(weights: WeightList, model: ModelSpec) -> None:
        assert model.experts
        count, size, hidden = model.experts.num_experts, model.intermediate_size, model.hidden_size
        features = Section(size, noun="features in an MLP")
        by_outputs, by_inputs = Split(1, (features, features)), Split(2, (features,))
        gate_up, down = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
        router, shape = "mlp.router", (count, hidden)
        weights.tensor("router", "router", f"{router}.weight", shape, sharding="replicated")
        weights.tensor(
            "router_bias", "parameter", f"{router}.bias", (count,), sharding="replicated"
        )
        weights.fused(
            "experts_gate_up",
            "stack",
            {gate_up: (count, hidden, 2 * size)},
            (count, 2 * size, hidden),
            transposed=True,
            interleaved=True,
            sharding=by_outputs,
        )
        weights.fused(
            "experts_gate_up_bias",
            "parameter",
            {f"{gate_up}_bias": (count, 2 * size)},
            (count, 2 * size),
            arrange=lambda stored: stored.view(count, size, 2).mT,
            sharding=by_outputs,
        )
        weights.fused(
            "experts_down",
            "stack",
            {down: (count, size, hidden)},
            (count, hidden, size),
            transposed=True,
            sharding=by_inputs,
        )
        weights.tensor(
            "experts_down_bias", "parameter", f"{down}_bias", shape, sharding="first_rank"
        )

    def __init__(self, layer: LayerContext) -> None:
        assert layer.config.model.experts
        self.ops, self.spec = layer.ops, layer.config.model.experts
        self.router, self.gate_up, self.down = (
            (layer.weight(name), layer.weight(f"{name}_bias"))
            for name in ("router", "experts_gate_up", "experts_down")
        )

    def __call__(self, x: Tensor) -> Tensor:
        routing = self.ops.route(x, *self.router, self.spec)
        return self.ops.clamped_experts(x, routing, self.gate_up, self.down, self.spec)
