"""DeepSeek-V2 and V3: latent attention, and experts beside a shared MLP."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from bedplate.builtin.models.balancing import Balanced
from bedplate.builtin.models.stored import layer_number
from bedplate.modeling import (
    MAX_LAYERS,
    Decoder,
    DecoderLayer,
    Experts,
    Fields,
    GatedMlp,
    LayerContext,
    Linear,
    RmsNorm,
    WeightList,
    read_activation,
    read_architecture,
    read_dtype,
    read_rope,
    refuse_unimplemented,
)
from bedplate.plugin import (
    Batch,
    ExpertsSpec,
    LatentAttentionSpec,
    Layer,
    ModelSpec,
    RopeSpec,
    Section,
    Split,
)

if TYPE_CHECKING:
    from torch import Tensor

_SPARSE_ATTENTION = "It has sparse attention. Choose a model without that, such as DeepSeek-V3."
# The norms inside attention do not read `rms_norm_eps`.
_LATENT_NORM_EPS = 1e-6

# transformers' values for the keys that a config leaves out.
_V2_DEFAULTS = {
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
_V3_DEFAULTS = {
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


class DeepseekV2(Balanced, Decoder):
    """Latent attention, followed by a gated MLP in the first layers and by experts in the rest."""

    transformers_classes = ("DeepseekV2ForCausalLM",)
    # They were published with remote code before transformers had them, and it now runs its own.
    ported_model_types = ("deepseek_v2", "deepseek_v3")

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        return _read_spec(Fields({**_V2_DEFAULTS, **raw}), is_v3=False)

    @classmethod
    def list_layer_weights(cls, weights: WeightList, model: ModelSpec, index: int) -> None:
        spec = model.layers[index]
        assert isinstance(spec, LatentAttentionSpec)
        DecoderLayer.list_weights(weights, model)
        _list_attention(weights, spec, model)
        list_mlp(weights, model, index)

    def make_layer(self, layer: LayerContext) -> Layer:
        compresses_query = self.config.model.details["query_rank"] > 0
        attention = LatentAttention(layer, compresses_query=compresses_query)
        return DecoderLayer(layer, attention, make_mlp(layer))


class DeepseekV3(DeepseekV2):
    """V2's layers, with experts chosen by sigmoid scores and a bias."""

    transformers_classes = ("DeepseekV3ForCausalLM",)
    unsupported_variants: ClassVar[Mapping[str, str]] = {
        "DeepseekV32ForCausalLM": _SPARSE_ATTENTION,
        "DeepseekV4ForCausalLM": _SPARSE_ATTENTION,
    }

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        return _read_spec(Fields({**_V3_DEFAULTS, **raw}), is_v3=True)

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        """Skip the layer after the last one, which is for multi-token prediction."""
        is_extra = layer_number(stored_name) == len(spec.layers)
        return None if is_extra else super().source_name(stored_name, spec)


class LatentAttention:
    """Multi-head latent attention (MLA), in its absorbed form.

    The latent is never expanded into keys and values: `key_up` is applied to the queries instead,
    and `value_up` to the result.
    """

    def __init__(self, layer: LayerContext, *, compresses_query: bool) -> None:
        assert isinstance(layer.spec, LatentAttentionSpec)
        assert layer.rotary_table
        self.ops, self.spec, self.rotary_table = layer.ops, layer.spec, layer.rotary_table
        self.q_down = Linear(layer, "q_down") if compresses_query else None
        self.q_norm = RmsNorm(layer, "q_norm", eps=_LATENT_NORM_EPS) if compresses_query else None
        self.query = Linear(layer, "query")
        self.kv_down = Linear(layer, "kv_down")
        self.latent_norm = RmsNorm(layer, "latent_norm", eps=_LATENT_NORM_EPS)
        self.key_up, self.value_up = layer.weight("key_up"), layer.weight("value_up")
        self.output = Linear(layer, "attention_output")

    def __call__(self, x: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        ops, spec = self.ops, self.spec
        latent, rope_key = ops.split(self.kv_down(x), (spec.latent_size, spec.rope_size))
        if self.q_down is not None and self.q_norm is not None:
            x = self.q_norm(self.q_down(x))
        sizes = [spec.num_heads * size for size in (self.key_up.spec.shape[2], spec.rope_size)]
        query, rope_query = ops.split(self.query(x), sizes)
        rope_query, rope_key = ops.rotate_heads(
            (rope_query, rope_key), batch, self.rotary_table, spec.rope_size
        )
        mixed = ops.latent_attention(
            ops.stacked_linear(query, self.key_up),
            rope_query,
            self.latent_norm(latent),
            rope_key,
            batch,
            layer_cache,
            spec,
        )
        return self.output(ops.stacked_linear(mixed, self.value_up))


def list_mlp(weights: WeightList, model: ModelSpec, index: int) -> None:
    """List a dense layer's MLP, or else the routed and the shared experts."""
    experts = model.experts
    assert experts
    if index in experts.dense_layers:
        GatedMlp.list_weights(weights, model)
        return
    Experts.list_weights(weights, model)
    if experts.scoring == "sigmoid":
        stored, shape = "mlp.gate.e_score_correction_bias", (experts.num_experts,)
        weights.tensor("router_bias", "parameter", stored, shape, sharding="replicated")
    if size := model.details["shared_experts"] * experts.intermediate_size:
        GatedMlp.list_weights(weights, model, module="mlp.shared_experts", size=size)


def make_mlp(layer: LayerContext) -> GatedMlp | Experts:
    model = layer.config.model
    assert model.experts
    if layer.index in model.experts.dense_layers:
        return GatedMlp(layer)
    return Experts(layer, shared=GatedMlp(layer) if model.details["shared_experts"] else None)


def _list_attention(weights: WeightList, spec: LatentAttentionSpec, model: ModelSpec) -> None:
    hidden, details = model.hidden_size, model.details
    heads, latent, rope = spec.num_heads, spec.latent_size, spec.rope_size
    key, value, rank = details["key_size"], details["value_size"], details["query_rank"]
    bias = model.qkv_bias
    # `Ops.rotary` pairs halves. Reordering the queries and the keys alike changes no score.
    evens_then_odds = [*range(0, rope, 2), *range(1, rope, 2)]
    rope_order = evens_then_odds if details["rotates_neighbours"] else range(rope)

    def by_heads(axis: int, *widths: int) -> Split:
        return Split(axis, tuple(Section(heads, width, noun="attention heads") for width in widths))

    def keys_transposed(stored: Tensor) -> Tensor:
        return stored.view(heads, key + value, latent)[:, :key].mT

    if rank:
        q_down = {"self_attn.q_a_proj": rank}
        weights.linear("q_down", q_down, hidden, bias=bias, sharding="replicated")
        weights.norm("q_norm", "self_attn.q_a_layernorm", rank)
    # Every head's plain features come first, and then every head's rotated ones.
    starts = range(0, heads * (key + rope), key + rope)
    plain = (start + row for start in starts for row in range(key))
    rotated = (start + key + row for start in starts for row in rope_order)
    query = {"self_attn.q_b_proj" if rank else "self_attn.q_proj": heads * (key + rope)}
    order, split = (*plain, *rotated), by_heads(0, key, rope)
    weights.linear("query", query, rank or hidden, row_order=order, sharding=split)

    kv_down = {"self_attn.kv_a_proj_with_mqa": latent + rope}
    order = (*range(latent), *(latent + row for row in rope_order))
    weights.linear("kv_down", kv_down, hidden, bias=bias, row_order=order, sharding="replicated")
    weights.norm("latent_norm", "self_attn.kv_a_layernorm", latent)
    up = {"self_attn.kv_b_proj.weight": (heads * (key + value), latent)}
    shape, split = (heads, latent, key), by_heads(0, 1)
    weights.fused("key_up", "stack", up, shape, arrange=keys_transposed, sharding=split)
    order = tuple(row for row in range(heads * (key + value)) if row % (key + value) >= key)
    weights.fused("value_up", "stack", up, (heads, value, latent), row_order=order, sharding=split)
    output, split = {"self_attn.o_proj": hidden}, by_heads(1, value)
    weights.linear("attention_output", output, heads * value, bias=bias, sharding=split)


def _read_spec(fields: Fields, *, is_v3: bool) -> ModelSpec:
    refuse_unimplemented(fields)
    if "index_topk" in fields:
        raise fields.unsupported("index_topk", _SPARSE_ATTENTION)
    if fields.count("moe_layer_freq", 1) != 1:
        raise fields.unsupported("moe_layer_freq")
    key_size = fields.count("qk_nope_head_dim", 128)
    rope_size = fields.count("qk_rope_head_dim", 64)
    if rope_size % 2:
        raise fields.invalid("qk_rope_head_dim", "must be even")
    rope, max_positions = read_rope(fields, rope_size)
    attention = LatentAttentionSpec(
        num_heads=fields.count("num_attention_heads"),
        latent_size=fields.count("kv_lora_rank", 512),
        rope_size=rope_size,
        scale=(key_size + rope_size) ** -0.5 * _score_factor(fields, rope),
    )
    num_layers = fields.count("num_hidden_layers", most=MAX_LAYERS)
    dense_layers = tuple(range(min(fields.count("first_k_dense_replace", least=0), num_layers)))
    bias = fields.flag("attention_bias", False)
    return ModelSpec(
        architecture=read_architecture(fields, ""),
        dtype=read_dtype(fields) or "float32",
        vocab_size=fields.count("vocab_size"),
        hidden_size=fields.count("hidden_size"),
        intermediate_size=fields.count("intermediate_size"),
        max_positions=max_positions,
        layers=(attention,) * num_layers,
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        activation=read_activation(fields, "hidden_act", "silu"),
        tied_embeddings=fields.flag("tie_word_embeddings", False),
        rope=rope,
        experts=replace(read_experts(fields, is_v3=is_v3), dense_layers=dense_layers),
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=not is_v3 and fields.flag("mlp_bias", False),
        details={
            "key_size": key_size,
            "value_size": fields.count("v_head_dim", 128),
            "query_rank": fields.count("q_lora_rank", 0, least=0),
            "rotates_neighbours": not is_v3 or fields.flag("rope_interleave", True),
            "shared_experts": fields.count("n_shared_experts", 0, least=0),
        },
    )


def _score_factor(fields: Fields, rope: RopeSpec) -> float:
    """Return YaRN's factor on the attention scores, which covers the unrotated features too."""
    section = fields.section(
        "rope_scaling" if fields.raw.get("rope_scaling") else "rope_parameters"
    )
    if rope.scaling == "default" or not section.raw.get("mscale_all_dim"):
        return 1
    growth = 0.1 * math.log(max(rope.parameters["factor"], 1))
    return (1 + growth * section.number("mscale_all_dim")) ** 2


def read_experts(fields: Fields, *, is_v3: bool) -> ExpertsSpec:
    methods = ("noaux_tc",) if is_v3 else ("greedy", "group_limited_greedy")
    if (method := fields.text("topk_method", methods[0])) not in methods:
        raise fields.unsupported("topk_method", f"This family has: {', '.join(methods)}.")
    count = fields.count("n_routed_experts")
    spec = ExpertsSpec(
        num_experts=count,
        top_k=fields.count("num_experts_per_tok", most=count),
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
