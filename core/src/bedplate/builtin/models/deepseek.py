"""DeepSeek-V2 and V3: latent attention, and experts beside a shared MLP."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bedplate.builtin.models.balancing import Balanced
from bedplate.modeling.config import (
    MOST_LAYERS,
    read_activation,
    read_architecture,
    read_dtype,
    read_top_k,
    refuse_unimplemented,
)
from bedplate.modeling.decoder import Decoder
from bedplate.modeling.fields import Fields
from bedplate.modeling.rope import context_limit, read_rope, rope_section
from bedplate.modeling.weights import LayerWeights
from bedplate.plugin import ExpertsSpec, LatentAttentionSpec, ModelSpec, RopeSpec, WeightSpec

if TYPE_CHECKING:
    from torch import Tensor

SPARSE_ATTENTION = "It has sparse attention. Choose a model without that, such as DeepSeek-V3."
_LAYER_NUMBER = re.compile(r"model\.layers\.(\d{1,9})\.")


class DeepseekV2(Balanced, Decoder):
    transformers_classes = ("DeepseekV2ForCausalLM",)
    ported_model_types = ("deepseek_v2", "deepseek_v3")

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        return read_deepseek_spec(Fields(raw), is_v3=False)

    @classmethod
    def block_weights(cls, layer: LayerWeights) -> Iterator[WeightSpec]:
        model, experts = layer.model, layer.model.experts
        assert experts
        yield from _attention_weights(layer)
        if layer.index < model.details["dense_layers"]:
            yield from layer.mlp("mlp", model.intermediate_size)
            return
        yield from layer.experts()
        if experts.scoring == "sigmoid":
            stored = "mlp.gate.e_score_correction_bias"
            yield layer.copied("router_bias", "parameter", stored, experts.num_experts)
        if shared := model.details["shared_experts"]:
            yield from layer.mlp("mlp.shared_experts", shared * experts.intermediate_size)


class DeepseekV3(DeepseekV2):
    transformers_classes = ("DeepseekV3ForCausalLM",)
    unsupported_variants = dict.fromkeys(
        ("DeepseekV32ForCausalLM", "DeepseekV4ForCausalLM"), SPARSE_ATTENTION
    )

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        return read_deepseek_spec(Fields(raw), is_v3=True)

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        """The layer after the last one guesses a further token, which nothing here asks for."""
        found = _LAYER_NUMBER.match(stored_name)
        is_extra = found and int(found[1]) == len(spec.layers)
        return None if is_extra else super().source_name(stored_name, spec)


def _attention_weights(layer: LayerWeights) -> Iterator[WeightSpec]:
    spec, hidden, details = (
        layer.spec_as(LatentAttentionSpec),
        layer.model.hidden_size,
        layer.model.details,
    )
    heads, latent, rope = spec.num_heads, spec.latent_size, spec.rope_size
    key, value, rank = details["key_size"], details["value_size"], details["query_rank"]
    # `Ops.rotary` pairs halves. Reordering the queries and the keys alike changes no score.
    order = (
        [*range(0, rope, 2), *range(1, rope, 2)]
        if layer.has("rotates_neighbours")
        else [*range(rope)]
    )

    def reordered(weights: Iterator[WeightSpec], rows: list[int]) -> Iterator[WeightSpec]:
        return (replace(weight, arrange=lambda stored: stored[rows]) for weight in weights)

    def by_head(stored: Tensor) -> Tensor:
        return stored.view(heads, key + value, latent)

    bias = layer.has("qkv_bias")
    if rank:
        yield from layer.linear("q_down", {"self_attn.q_a_proj": rank}, hidden, bias=bias)
        yield from layer.norm("q_norm", "self_attn.q_a_layernorm", rank)
    starts = range(0, heads * (key + rope), key + rope)
    plain_rows = [start + row for start in starts for row in range(key)]
    rotated_rows = [start + key + row for start in starts for row in order]
    query = {"self_attn.q_b_proj" if rank else "self_attn.q_proj": heads * (key + rope)}
    yield from reordered(layer.linear("query", query, rank or hidden), plain_rows + rotated_rows)

    kv_down = layer.linear(
        "kv_down", {"self_attn.kv_a_proj_with_mqa": latent + rope}, hidden, bias=bias
    )
    yield from reordered(kv_down, [*range(latent), *(latent + row for row in order)])
    yield from layer.norm("latent_norm", "self_attn.kv_a_layernorm", latent)
    up = {"self_attn.kv_b_proj.weight": (heads * (key + value), latent)}
    yield layer.made("key_up", "stack", (heads, latent, key), up, lambda x: by_head(x)[:, :key].mT)
    yield layer.made("value_up", "stack", (heads, value, latent), up, lambda x: by_head(x)[:, key:])
    yield from layer.attention_output(heads * value)


# These are transformers' values for keys that a config leaves out.
_V2 = {
    "architectures": ["DeepseekV2ForCausalLM"],
    "vocab_size": 102400,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "q_lora_rank": 1536,
    "first_k_dense_replace": 0,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "moe_intermediate_size": 1407,
    "routed_scaling_factor": 1,
}
_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "routed_scaling_factor": 2.5,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
}


def read_deepseek_spec(fields: Fields, *, is_v3: bool) -> ModelSpec:
    fields = fields.changed({**(_V3 if is_v3 else _V2), **fields.raw})
    refuse_unimplemented(fields)
    if "index_topk" in fields:
        raise fields.unsupported("index_topk", SPARSE_ATTENTION)
    if fields.count("moe_layer_freq", 1) != 1:
        raise fields.unsupported("moe_layer_freq")
    key_size, rope_size = (
        fields.count("qk_nope_head_dim", 128),
        fields.count("qk_rope_head_dim", 64),
    )
    if rope_size % 2:
        raise fields.invalid("qk_rope_head_dim", "must be even")
    stated_len = fields.count("max_position_embeddings")
    rope = read_rope(fields, rope_size, stated_len)
    attention = LatentAttentionSpec(
        num_heads=fields.count("num_attention_heads"),
        latent_size=fields.count("kv_lora_rank", 512),
        rope_size=rope_size,
        scale=(key_size + rope_size) ** -0.5 * _sharpening(fields, rope),
    )
    has_bias = fields.flag("attention_bias", False)
    return ModelSpec(
        architecture=read_architecture(fields, ""),
        dtype=read_dtype(fields) or "float32",
        vocab_size=fields.count("vocab_size"),
        hidden_size=fields.count("hidden_size"),
        intermediate_size=fields.count("intermediate_size"),
        max_positions=context_limit(rope, stated_len),
        layers=(attention,) * fields.count("num_hidden_layers", most=MOST_LAYERS),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        activation=read_activation(fields, "hidden_act", "silu"),
        tied_embeddings=fields.flag("tie_word_embeddings", False),
        rope=rope,
        experts=_read_experts(fields, is_v3),
        details={
            "key_size": key_size,
            "value_size": fields.count("v_head_dim", 128),
            "query_rank": fields.count("q_lora_rank", 0, least=0),
            "rotates_neighbours": not is_v3 or fields.flag("rope_interleave", True),
            "dense_layers": fields.count("first_k_dense_replace", least=0),
            "shared_experts": fields.count("n_shared_experts", 0, least=0),
            "qkv_bias": has_bias,
            "output_bias": has_bias,
            "mlp_bias": not is_v3 and fields.flag("mlp_bias", False),
        },
    )


def _sharpening(fields: Fields, rope: RopeSpec) -> float:
    """With a stretched context, the features that do not rotate are scaled as well."""
    section = rope_section(fields)
    if rope.scaling == "default" or not section.raw.get("mscale_all_dim"):
        return 1
    growth = 0.1 * math.log(max(rope.parameters["factor"], 1))
    return (1 + growth * section.number("mscale_all_dim")) ** 2


def _read_experts(fields: Fields, is_v3: bool) -> ExpertsSpec:
    methods = ("noaux_tc",) if is_v3 else ("greedy", "group_limited_greedy")
    if (method := fields.text("topk_method", methods[0])) not in methods:
        raise fields.unsupported("topk_method", f"This family has: {', '.join(methods)}.")
    count = fields.count("n_routed_experts")
    spec = ExpertsSpec(
        num_experts=count,
        top_k=read_top_k(fields, None, count),
        intermediate_size=fields.count("moe_intermediate_size"),
        scoring="sigmoid" if is_v3 else "softmax",
        normalises=fields.flag("norm_topk_prob", is_v3),
        scale=fields.number("routed_scaling_factor"),
    )
    if fields.text("scoring_func", spec.scoring) != spec.scoring:
        raise fields.unsupported("scoring_func")
    if spec.normalises and not is_v3:  # DeepSeek's own code and transformers' disagree about it.
        raise fields.unsupported("norm_topk_prob")
    if method == "greedy":
        return spec
    groups = fields.divisor("n_group", None, "n_routed_experts", count)
    size = count // groups
    top_groups = fields.count("topk_group", least=-(-spec.top_k // size), most=groups)
    best = min(size, 2 if is_v3 else 1)
    return replace(spec, num_groups=groups, top_groups=top_groups, group_top_k=best)
