"""A model in Xlite's terms: its configuration, and which weight is which attribute."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, cast

from bedplate.plugin import AttentionSpec, Config, RopeSpec, UnsupportedError
from bedplate_xlite.options import XliteOptions

META_ATTRIBUTES = ("lens", "cached_lens", "block_tables_cpu", "positions")

_LAYER_ATTRIBUTES = {
    "attention_norm": "attn_norm",
    "qkv": "mha_qkv",
    "qkv_bias": "mha_qkv_bias",
    "q_norm": "mha_q_norm",
    "k_norm": "mha_k_norm",
    "attention_output": "attn_out",
    "mlp_norm": "mlp_norm",
    "gate_up": "mlp_up_gate",  # Xlite too has the gate's rows first, despite the name.
    "down": "mlp_down",
}


def weight_attributes(config: Config, names: Collection[str]) -> dict[str, str | list[str]]:
    """Return each attribute of Xlite's `Model`, with its weight's name or one for each layer."""
    layers = range(len(config.model.layers))
    attributes: dict[str, str | list[str]] = {
        "embed": "embedding" if "embedding" in names else "head",
        "head": "head",
        "norm": "final_norm",
    }
    used = {"embedding", "head", "final_norm", "rotary_table"}
    for ours, theirs in _LAYER_ATTRIBUTES.items():
        per_layer = [f"layers.{index}.{ours}" for index in layers]
        if all(name in names for name in per_layer):
            attributes[theirs] = per_layer
            used.update(per_layer)
    if unused := [name for name in names if name not in used]:
        raise UnsupportedError(
            f"Xlite has no place for this model's weight {unused[0]}. Leave out the runner."
        )
    return attributes


def config_attributes(config: Config, attention_type: Any) -> dict[str, Any]:
    """Return each attribute of Xlite's `ModelConfig`, with its value."""
    model, settings = config.model.whole, config.settings
    heads, rope = cast(AttentionSpec, model.layers[0]), cast(RopeSpec, model.rope)
    return {
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.intermediate_size,
        "n_layers": len(model.layers),
        "n_dense_layers": len(model.layers),
        "n_heads": heads.num_heads,
        "n_kv_heads": heads.num_kv_heads,
        "head_dim": heads.head_size,
        "rope_head_dim": rope.size,
        "rope_theta": rope.theta,
        "norm_eps": model.norm_eps,
        "softmax_scale": heads.scale,
        "attn_type": attention_type,
        "qkv_bias": model.qkv_bias,
        "qk_norm": model.head_norms,
        "def_tp_size": settings.tensor_parallel_size,
        "def_dp_size": settings.data_parallel_size,
        "moe_tp_size": 1,
        "moe_ep_size": 1,
        "max_seq_len": config.max_model_len,
        "max_batch_size": settings.max_num_seqs,
        "block_size": settings.block_size,
        "max_m": most_tokens(config),
        "weight_nz": False,
    }


def most_tokens(config: Config) -> int:
    """Return the most tokens in a step that Xlite runs."""
    settings, ranks = config.settings, config.settings.tensor_parallel_size
    if config.options(XliteOptions).mode == "full":
        return -(-settings.max_num_batched_tokens // ranks) * ranks
    return settings.max_num_seqs
