"""How the configs of Llama and its relatives are read, and how the families differ."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from bedplate.models.common_config import (
    MOST_LAYERS,
    read_activation,
    read_architecture,
    read_dtype,
    refuse_unimplemented,
)
from bedplate.models.fields import Fields
from bedplate.models.rope_config import context_limit, read_rope
from bedplate.plugin import AttentionSpec, ModelSpec

_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True, kw_only=True)
class Family:
    """The numbers are transformers' defaults for keys that a config leaves out."""

    architecture: str
    vocab_size: int
    intermediate_size: int
    max_position_embeddings: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    windows: Literal["never", "all_layers", "later_layers"] = "never"
    bias_switches: tuple[str, ...] = ()
    """The keys that can give its linear layers a bias."""
    qkv_bias: bool = False
    head_norms: bool = False
    rotary_share: float | None = None


LLAMA = Family(
    architecture="LlamaForCausalLM",
    vocab_size=32000,
    intermediate_size=11008,
    max_position_embeddings=2048,
    bias_switches=("attention_bias", "mlp_bias"),
)
MISTRAL = Family(
    architecture="MistralForCausalLM",
    vocab_size=32000,
    intermediate_size=14336,
    max_position_embeddings=131072,
    num_key_value_heads=8,
    windows="all_layers",
)
QWEN2 = Family(
    architecture="Qwen2ForCausalLM",
    vocab_size=151936,
    intermediate_size=22016,
    max_position_embeddings=32768,
    num_key_value_heads=32,
    windows="later_layers",
    qkv_bias=True,
)
QWEN3 = Family(
    architecture="Qwen3ForCausalLM",
    vocab_size=151936,
    intermediate_size=22016,
    max_position_embeddings=32768,
    num_key_value_heads=32,
    head_dim=128,
    windows="later_layers",
    bias_switches=("attention_bias",),
    head_norms=True,
)


def read_llama_spec(fields: Fields, family: Family) -> ModelSpec:
    refuse_unimplemented(fields)
    hidden_size = fields.count("hidden_size", 4096)
    num_heads, num_kv_heads, head_size = _read_heads(fields, family, hidden_size)
    stated_len = fields.count("max_position_embeddings", family.max_position_embeddings)
    rope = read_rope(fields, head_size, stated_len, family.rotary_share)
    max_positions = context_limit(rope, stated_len)
    biases = {key for key in family.bias_switches if fields.flag(key, False)}
    return ModelSpec(
        architecture=read_architecture(fields, family.architecture),
        dtype=read_dtype(fields) or "float32",
        vocab_size=fields.count("vocab_size", family.vocab_size),
        hidden_size=hidden_size,
        intermediate_size=fields.count("intermediate_size", family.intermediate_size),
        max_positions=max_positions,
        layers=tuple(
            AttentionSpec(
                num_heads=num_heads,
                num_kv_heads=num_kv_heads,
                head_size=head_size,
                scale=head_size**-0.5,
                sliding_window=window,
            )
            for window in _read_windows(fields, family, max_positions)
        ),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        activation=read_activation(fields, "hidden_act", "silu"),
        tied_embeddings=fields.flag("tie_word_embeddings", False),
        rope=rope,
        details={
            "qkv_bias": family.qkv_bias or "attention_bias" in biases,
            "output_bias": "attention_bias" in biases,
            "mlp_bias": "mlp_bias" in biases,
            "head_norms": family.head_norms,
        },
    )


def _read_heads(fields: Fields, family: Family, hidden_size: int) -> tuple[int, int, int]:
    num_heads = fields.count("num_attention_heads", 32)
    # A null means one for each query head, even where a missing key means something else.
    usual_kv_heads = None if "num_key_value_heads" in fields.raw else family.num_key_value_heads
    num_kv_heads = fields.count("num_key_value_heads", usual_kv_heads or num_heads)
    if num_heads % num_kv_heads:
        raise fields.invalid(
            "num_attention_heads", f"must be a multiple of num_key_value_heads ({num_kv_heads})"
        )
    if "head_dim" not in fields and not family.head_dim and hidden_size % num_heads:
        raise fields.invalid(
            "hidden_size", f"must be a multiple of num_attention_heads ({num_heads})"
        )
    head_size = fields.count("head_dim", family.head_dim or hidden_size // num_heads)
    if head_size % 2:
        raise fields.invalid("head_dim", f"must be even for RoPE, and is {head_size}")
    return num_heads, num_kv_heads, head_size


def _read_windows(fields: Fields, family: Family, max_positions: int) -> list[int | None]:
    """Return each layer's sliding window."""
    num_layers = fields.count("num_hidden_layers", 32, most=MOST_LAYERS)
    window = _read_window(fields, family, max_positions)
    if "layer_types" not in fields:
        first_sliding = 0
        if window and family.windows == "later_layers":
            first_sliding = fields.count("max_window_layers", 28, least=0)
        return [window if index >= first_sliding else None for index in range(num_layers)]

    kinds = fields.texts("layer_types")
    if unknown := sorted(set(kinds) - {_FULL, _SLIDING}):
        raise fields.unsupported("layer_types", f"Choose a model without {unknown[0]} layers.")
    if len(kinds) != num_layers:
        raise fields.invalid("layer_types", f"must have num_hidden_layers ({num_layers}) entries")
    if _SLIDING in kinds and window is None:
        raise fields.invalid("layer_types", "needs a sliding_window, and none is in use")
    return [window if kind == _SLIDING else None for kind in kinds]


def _read_window(fields: Fields, family: Family, max_positions: int) -> int | None:
    if family.windows == "never":
        if fields.count("sliding_window", max_positions) < max_positions:
            raise fields.unsupported(
                "sliding_window",
                f"{family.architecture} has no window: remove the key, or name "
                f"{MISTRAL.architecture} if the model was trained with one.",
            )
        return None
    if family.windows == "later_layers" and not fields.flag("use_sliding_window", False):
        return None
    # A null turns the window off, while a missing key leaves the usual one.
    if "sliding_window" in fields.raw and "sliding_window" not in fields:
        return None
    return fields.count("sliding_window", 4096)
