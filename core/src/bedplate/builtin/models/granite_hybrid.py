"""Granite 4 H: Mamba2, attention in a few layers, and perhaps experts beside a shared MLP."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from bedplate.builtin.models.balancing import Balanced
from bedplate.modeling.config import LLAMA, read_llama_spec, read_recurrent_layers, read_top_k
from bedplate.modeling.decoder import Decoder
from bedplate.modeling.fields import Fields
from bedplate.modeling.weights import LayerWeights
from bedplate.plugin import AttentionSpec, ExpertsSpec, Mamba2Spec, ModelSpec, WeightSpec

_FAMILY = replace(
    LLAMA, architecture="GraniteMoeHybridForCausalLM", bias_switches=("attention_bias",)
)
# The second is how transformers writes infinity.
_NO_STEP_LIMIT = (None, [0, math.inf], [0, {"__float__": "Infinity"}])


class GraniteHybrid(Balanced, Decoder):
    transformers_classes = ("GraniteMoeHybridForCausalLM",)

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        fields = Fields(raw)
        if raw.get("time_step_limit") not in _NO_STEP_LIMIT:
            raise fields.unsupported("time_step_limit")
        spec = read_llama_spec(Fields({**raw, "layer_types": None}), _FAMILY)
        first = spec.layers[0]
        assert isinstance(first, AttentionSpec)
        attention = replace(first, scale=fields.number("attention_multiplier", 1))
        kinds = read_recurrent_layers(fields, [True] * len(spec.layers))
        mamba = _read_mamba(fields, spec.hidden_size) if any(kinds) else attention
        return replace(
            spec,
            intermediate_size=fields.count("shared_intermediate_size", 1024),
            layers=tuple(mamba if is_recurrent else attention for is_recurrent in kinds),
            rope=spec.rope if fields.text("position_embedding_type", "") == "rope" else None,
            experts=_read_experts(fields, spec.intermediate_size),
            details={
                **spec.details,
                "conv_bias": fields.flag("mamba_conv_bias", True),
                "mamba_bias": fields.flag("mamba_proj_bias", False),
                "embedding_scale": fields.number("embedding_multiplier", 1),
                "residual_scale": fields.number("residual_multiplier", 1),
                "logits_scale": 1 / fields.number("logits_scaling", 1),
            },
        )

    @classmethod
    def block_weights(cls, layer: LayerWeights) -> Iterator[WeightSpec]:
        hidden, inner = layer.model.hidden_size, layer.model.intermediate_size
        is_attention = isinstance(layer.spec, AttentionSpec)
        yield from layer.attention() if is_attention else _mamba_weights(layer)
        yield from layer.linear("gate_up", {"shared_mlp.input_linear": 2 * inner}, hidden)
        yield from layer.linear("down", {"shared_mlp.output_linear": hidden}, inner)
        if experts := layer.model.experts:
            count, size = experts.num_experts, experts.intermediate_size
            stored = "block_sparse_moe.{}.weight".format
            yield layer.copied("router", "router", stored("router.layer"), count, hidden)
            yield layer.copied(
                "experts_gate_up", "stack", stored("input_linear"), count, 2 * size, hidden
            )
            yield layer.copied(
                "experts_down", "stack", stored("output_linear"), count, hidden, size
            )


def _read_mamba(fields: Fields, hidden_size: int) -> Mamba2Spec:
    inner = fields.count("mamba_expand", 2) * hidden_size
    heads = fields.divisor("mamba_n_heads", 128, "mamba_expand × hidden_size", inner)
    if fields.raw.get("mamba_d_head") not in (None, "auto", inner // heads):
        raise fields.invalid("mamba_d_head", f"must be {inner // heads} for these sizes")
    return Mamba2Spec(
        num_heads=heads,
        num_groups=fields.divisor("mamba_n_groups", 1, "mamba_n_heads", heads),
        key_size=fields.count("mamba_d_state", 256),
        value_size=inner // heads,
        conv_width=fields.count("mamba_d_conv", 4, least=2),
    )


def _read_experts(fields: Fields, size: int) -> ExpertsSpec | None:
    if not (count := fields.count("num_local_experts", 8, least=0)):
        return None
    top_k = read_top_k(fields, 2, count)
    return ExpertsSpec(num_experts=count, top_k=top_k, intermediate_size=size, normalises=True)


def _mamba_weights(layer: LayerWeights) -> Iterator[WeightSpec]:
    spec, hidden, bias = layer.spec_as(Mamba2Spec), layer.model.hidden_size, layer.has("mamba_bias")
    inner = spec.num_heads * spec.value_size
    inputs = {"mamba.in_proj": inner + spec.conv_size + spec.num_heads}
    yield from layer.linear("recurrent_input", inputs, hidden, bias=bias)
    yield from layer.recurrence(
        "mamba", ("A_log", "dt_bias", "D"), conv_bias=layer.has("conv_bias")
    )
    yield layer.copied("recurrent_norm", "parameter", "mamba.norm.weight", inner)
    yield from layer.linear("recurrent_output", {"mamba.out_proj": hidden}, inner, bias=bias)
