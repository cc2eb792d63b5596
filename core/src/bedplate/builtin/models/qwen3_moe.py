"""Qwen3 with a mixture of experts in place of most MLPs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from bedplate.builtin.models.balancing import Balanced
from bedplate.modeling.config import QWEN3, read_llama_spec, read_top_k
from bedplate.modeling.decoder import Decoder
from bedplate.modeling.fields import Fields
from bedplate.modeling.weights import LayerWeights
from bedplate.plugin import ExpertsSpec, ModelSpec, WeightSpec

_FAMILY = replace(QWEN3, architecture="Qwen3MoeForCausalLM", head_dim=None)
_DEFAULTS = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
}


class Qwen3Moe(Balanced, Decoder):
    transformers_classes = ("Qwen3MoeForCausalLM",)

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        # Unlike Qwen3's, its window is in every layer or none.
        fields = Fields({**_DEFAULTS, **raw, "max_window_layers": 0, "layer_types": None})
        spec = read_llama_spec(fields, _FAMILY)
        count = fields.count(fields.spelling("num_local_experts", "num_experts"), 128)
        experts = ExpertsSpec(
            num_experts=count,
            top_k=read_top_k(fields, 8, count),
            intermediate_size=fields.count("moe_intermediate_size", 768),
            normalises=fields.flag("norm_topk_prob", False),
        )
        step, dense = fields.count("decoder_sparse_step", 1), fields.indices("mlp_only_layers")
        sparse = tuple(n for n in range(step - 1, len(spec.layers), step) if n not in dense)
        return replace(spec, experts=experts, details={**spec.details, "sparse_layers": sparse})

    @classmethod
    def block_weights(cls, layer: LayerWeights) -> Iterator[WeightSpec]:
        yield from layer.attention()
        if layer.index in layer.model.details["sparse_layers"]:
            yield from layer.experts()
        else:
            yield from layer.mlp("mlp", layer.model.intermediate_size)
