"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bedplate.builtin.models.balancing import Balanced
from bedplate.builtin.models.llama import MISTRAL_DEFAULTS, with_defaults
from bedplate.builtin.models.stored import experts_name
from bedplate.modeling import (
    Attention,
    Decoder,
    DecoderLayer,
    Experts,
    Fields,
    LayerContext,
    WeightList,
    read_decoder_spec,
)
from bedplate.plugin import ExpertsSpec, Layer, ModelSpec

_DEFAULTS = MISTRAL_DEFAULTS | {
    "architectures": ["MixtralForCausalLM"],
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}
_RENAMED = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class Mixtral(Balanced, Decoder):
    """Mistral's attention, followed by experts whose scores are normalised."""

    transformers_classes = ("MixtralForCausalLM",)

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        fields = with_defaults(Fields({**raw, "layer_types": None}), _DEFAULTS, theta=1e6)
        spec = read_decoder_spec(fields)
        count = fields.count(fields.spelling("num_experts", "num_local_experts"), 8)
        experts = ExpertsSpec(
            num_experts=count,
            top_k=fields.count("num_experts_per_tok", 2, most=count),
            intermediate_size=spec.intermediate_size,
            normalises=True,
        )
        return replace(spec, experts=experts)

    @classmethod
    def list_layer_weights(cls, weights: WeightList, model: ModelSpec, index: int) -> None:
        DecoderLayer.list_weights(weights, model)
        Attention.list_weights(weights, model, index)
        Experts.list_weights(weights, model)

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        renamed = ".".join(_RENAMED.get(part, part) for part in stored_name.split("."))
        return experts_name(super().source_name(renamed, spec))

    def make_layer(self, layer: LayerContext) -> Layer:
        return DecoderLayer(layer, Attention(layer), Experts(layer))
