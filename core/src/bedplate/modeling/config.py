"""The parts of `config.json` that every built-in family spells alike."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from bedplate.modeling.fields import Fields
from bedplate.modeling.rope import context_limit, read_rope
from bedplate.plugin import Activation, AttentionSpec, DType, ModelSpec

MOST_LAYERS = 4096

_IS_RECURRENT = {
    "linear_attention": True,
    "mamba": True,
    "full_attention": False,
    "attention": False,
}

_DTYPES: dict[str, DType] = {
    "float32": "float32",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "float": "float32",
    "half": "float16",
}

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
}

# Each changes what a model computes, unless it is null, false or empty.
_UNIMPLEMENTED = (
    "add_cross_attention",
    "attention_chunk_size",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "is_encoder_decoder",
    "per_layer_config",
)


def refuse_unimplemented(fields: Fields) -> None:
    for key in _UNIMPLEMENTED:
        if fields.raw.get(key):
            raise fields.unsupported(key)
    if not fields.flag("is_causal", True):
        raise fields.unsupported("is_causal", "Choose a model with causal attention.")


def read_architecture(fields: Fields, default: str) -> str:
    return next(iter(fields.texts("architectures")), default)


def read_dtype(fields: Fields) -> DType | None:
    """Return the dtype that the config states, if it states one."""
    key = fields.spelling("dtype", "torch_dtype")
    name = fields.text(key, "auto").removeprefix("torch.")
    if name != "auto" and name not in _DTYPES:
        raise fields.unsupported(key, "Choose a checkpoint in bfloat16, float16 or float32.")
    return _DTYPES.get(name)


def read_activation(fields: Fields, key: str, default: str) -> Activation:
    name = fields.text(key, default)
    if name not in _ACTIVATIONS:
        raise fields.unsupported(key, f"It has: {', '.join(sorted(_ACTIVATIONS))}.")
    return _ACTIVATIONS[name]


def read_top_k(fields: Fields, default: int | None, num_experts: int) -> int:
    return fields.count("num_experts_per_tok", default, most=num_experts)


def read_recurrent_layers(fields: Fields, usual: Sequence[bool]) -> Sequence[bool]:
    """Return, for each layer of a hybrid, whether it is recurrent."""
    key = fields.spelling("layers_block_type", "layer_types")
    if key not in fields:
        return usual
    kinds = fields.texts(key)
    if unknown := sorted(set(kinds) - _IS_RECURRENT.keys()):
        raise fields.unsupported(key, f"Choose a model without {unknown[0]} layers.")
    if len(kinds) != len(usual):
        raise fields.invalid(key, f"must have num_hidden_layers ({len(usual)}) entries")
    return [_IS_RECURRENT[kind] for kind in kinds]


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
