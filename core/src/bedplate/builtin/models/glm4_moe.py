"""GLM-4 MoE, which is GLM-4.5 and later: plain attention, and DeepSeek-V3's experts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bedplate.builtin.models.balancing import Balanced
from bedplate.builtin.models.deepseek import list_mlp, make_mlp, read_experts
from bedplate.builtin.models.llama import read_spec_without_window, with_defaults
from bedplate.builtin.models.stored import experts_name, layer_number
from bedplate.modeling import Attention, Decoder, DecoderLayer, Fields, LayerContext, WeightList
from bedplate.plugin import Layer, ModelSpec

_DEFAULTS = {
    "architectures": ["Glm4MoeForCausalLM"],
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "routed_scaling_factor": 1,
    "n_group": 1,
    "topk_group": 1,
}


class Glm4Moe(Balanced, Decoder):
    """Half of each head rotates. The first layers have a gated MLP in place of the experts."""

    transformers_classes = ("Glm4MoeForCausalLM",)

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        fields = with_defaults(Fields(raw), _DEFAULTS)
        spec = read_spec_without_window(fields, rotary_share=0.5)
        num_dense = min(fields.count("first_k_dense_replace", 1, least=0), len(spec.layers))
        return replace(
            spec,
            experts=replace(read_experts(fields, is_v3=True), dense_layers=(*range(num_dense),)),
            qkv_bias=fields.flag("attention_bias", False),
            head_norms=fields.flag("use_qk_norm", False),
            details={"shared_experts": fields.count("n_shared_experts", 1, least=0)},
        )

    @classmethod
    def list_layer_weights(cls, weights: WeightList, model: ModelSpec, index: int) -> None:
        DecoderLayer.list_weights(weights, model)
        Attention.list_weights(weights, model, index)
        list_mlp(weights, model, index)

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        """Skip the layer after the last one, which is for multi-token prediction."""
        if layer_number(stored_name) == len(spec.layers):
            return None
        return experts_name(super().source_name(stored_name, spec))

    def make_layer(self, layer: LayerContext) -> Layer:
        return DecoderLayer(layer, Attention(layer), make_mlp(layer))
