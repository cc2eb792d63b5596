"""A model in Xlite's terms: its configuration, and which weight is which attribute."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple, cast

from bedplate.plugin import AttentionSpec, Config, RopeSpec, UnsupportedError
from bedplate_xlite.options import XliteOptions

META_ATTRIBUTES = ("lens", "cached_lens", "block_tables_cpu", "positions")

NORMS = {
    "attention_norm": "attn_norm",
    "mlp_norm": "mlp_norm",
    "q_norm": "mha_q_norm",
    "k_norm": "mha_k_norm",
}
MATRICES = {
    "qkv": "mha_qkv",
    "attention_output": "attn_out",
    "gate_up": "mlp_up_gate",  # Xlite too has the gate's rows first, despite the name.
    "down": "mlp_down",
}
EXPERTS = {"router": "gate", "experts_gate_up": "re_up_gate", "experts_down": "re_down"}
W8A8_PARTS = ("deq_scale", "input_scale", "input_offset", "quant_bias")

_ATTRIBUTES = {
    "embedding": "embed",
    "head": "head",
    "final_norm": "norm",
    "final_norm_bias": "norm_bias",
    **NORMS,
    **{f"{ours}_bias": f"{theirs}_bias" for ours, theirs in NORMS.items()},
    **MATRICES,
    **EXPERTS,
    "qkv_bias": "mha_qkv_bias",
}
# The rotary table is an argument of each pass, and a static matrix's `quant_bias` holds its bias.
_PASSED_OTHERWISE = ("rotary_table", *(f"{name}_bias" for name in MATRICES))


class Ranks(NamedTuple):
    """The arguments of `Runtime` that follow the size."""

    rank: int
    tp_size: int
    dp_size: int
    moe_tp_size: int
    moe_ep_size: int


def has_experts(config: Config) -> bool:
    return _num_dense_layers(config) < len(config.model.layers)


def xlite_ranks(config: Config) -> Ranks:
    """Replicas divide the experts among them. Those of a dense model have nothing to share."""
    tensor_size, replicas = config.settings.tensor_parallel_size, config.settings.data_parallel_size
    if has_experts(config):
        return Ranks(config.placement.rank, tensor_size, replicas, tensor_size, replicas)
    return Ranks(config.placement.tensor_rank, tensor_size, 1, 1, 1)


def weight_attributes(names: Collection[str]) -> set[str]:
    """Return the attributes of Xlite's `Model` that these weights become."""
    kinds = {name: name.rpartition(".")[2] for name in names}
    for name, kind in kinds.items():
        if kind not in _ATTRIBUTES and kind not in _PASSED_OTHERWISE:
            raise no_place_for(name)
    return {"embed", *(_ATTRIBUTES[kind] for kind in kinds.values() if kind in _ATTRIBUTES)}


def no_place_for(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"Xlite has no place for this model's weight {name}. Leave out the runner."
    )


def config_attributes(config: Config, attention_type: Any) -> dict[str, Any]:
    """Return each attribute of Xlite's `ModelConfig`, with its value."""
    model, settings, ranks = config.model.whole, config.settings, xlite_ranks(config)
    heads, rope = cast(AttentionSpec, model.layers[0]), cast(RopeSpec, model.rope)
    attributes = {
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.intermediate_size,
        "n_layers": len(model.layers),
        "n_dense_layers": _num_dense_layers(config),
        "n_heads": heads.num_heads,
        "n_kv_heads": heads.num_kv_heads,
        "head_dim": heads.head_size,
        "rope_head_dim": rope.size,
        "rope_theta": rope.theta,
        "norm_eps": model.norm_eps,
        "softmax_scale": heads.scale,
        "attn_type": attention_type,
        "qkv_bias": model.qkv_bias or any(name.endswith(".qkv") for name in model.added_biases),
        "qk_norm": model.head_norms,
        "def_tp_size": ranks.tp_size,
        "def_dp_size": ranks.dp_size,
        "moe_tp_size": ranks.moe_tp_size,
        "moe_ep_size": ranks.moe_ep_size,
        "max_seq_len": config.max_model_len,
        "max_batch_size": settings.max_num_seqs,
        "block_size": settings.block_size,
        "max_m": most_tokens(config),
        "weight_nz": False,
    }
    if model.experts and has_experts(config):
        attributes |= {
            "n_routed_experts": model.experts.num_experts,
            "n_act_experts": model.experts.top_k,
            "moe_intermediate_size": model.experts.intermediate_size,
            "norm_topk_prob": model.experts.normalises,
        }
    return attributes


def most_tokens(config: Config) -> int:
    """Return the most tokens in a step that Xlite runs."""
    settings, ranks = config.settings, config.settings.tensor_parallel_size
    if config.options(XliteOptions).mode == "full":
        return -(-settings.max_num_batched_tokens // ranks) * ranks
    return settings.max_num_seqs


def _num_dense_layers(config: Config) -> int:
    experts, count = config.model.experts, len(config.model.layers)
    return sum(index < count for index in experts.dense_layers) if experts else count
