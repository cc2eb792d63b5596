"""Qwen3 with a mixture of experts in place of most MLPs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bedplate.builtin.models.balancing import Balanced
from bedplate.builtin.models.llama import (
    QWEN2_DEFAULTS,
    read_qwen_spec,
    with_attention_bias,
    with_defaults,
)
from bedplate.builtin.models.stored import experts_name
from bedplate.modeling import (
    Attention,
    Decoder,
    DecoderLayer,
    Experts,
    Fields,
    GatedMlp,
    LayerContext,
    WeightList,
)
from bedplate.plugin import ExpertsSpec, Layer, ModelSpec

_DEFAULTS = QWEN2_DEFAULTS | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
}


class Qwen3Moe(Balanced, Decoder):
    """Qwen3's attention, followed in each layer by either experts or a gated MLP."""

    transformers_classes = ("Qwen3MoeForCausalLM",)

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        # Unlike Qwen3's, its window is in every layer or none.
        fields = Fields({**raw, "max_window_layers": 0, "layer_types": None})
        spec = read_qwen_spec(with_defaults(fields, _DEFAULTS))
        count = fields.count(fields.spelling("num_local_experts", "num_experts"), 128)
        step, dense = fields.count("decoder_sparse_step", 1), fields.indices("mlp_only_layers")
        experts = ExpertsSpec(
            num_experts=count,
            top_k=fields.count("num_experts_per_tok", 8, most=count),
            intermediate_size=fields.count("moe_intermediate_size", 768),
            normalises=fields.flag("norm_topk_prob", False),
            dense_layers=tuple(n for n in range(len(spec.layers)) if (n + 1) % step or n in dense),
        )
        spec = with_attention_bias(spec, fields)
        return replace(spec, is_standard=cls is Qwen3Moe, experts=experts, head_norms=True)

    @classmethod
    def list_layer_weights(cls, weights: WeightList, model: ModelSpec, index: int) -> None:
        assert model.experts
        DecoderLayer.list_weights(weights, model)
        Attention.list_weights(weights, model, index)
        if index in model.experts.dense_layers:
            GatedMlp.list_weights(weights, model)
        else:
            Experts.list_weights(weights, model)

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        return experts_name(super().source_name(stored_name, spec))

    def make_layer(self, layer: LayerContext) -> Layer:
        experts = self.config.model.experts
        assert experts
        mlp = GatedMlp(layer) if layer.index in experts.dense_layers else Experts(layer)
        return DecoderLayer(layer, Attention(layer), mlp)
