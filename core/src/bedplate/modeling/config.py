"""Reads the parts of `config.json` that most families spell alike."""

from __future__ import annotations

from collections import Counter

from bedplate.modeling.fields import Fields
from bedplate.modeling.rope import read_rope
from bedplate.plugin import Activation, AttentionSpec, DType, ModelSpec

MAX_LAYERS = 4096
"""A bound on the number of layers, so that a wrong config cannot exhaust memory."""

CLASSIFIER_SUFFIX = "ForSequenceClassification"
_MOST_LABELS = 1 << 20

_FULL, _SLIDING = "full_attention", "sliding_attention"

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
    """Raise `UnsupportedError` for features that no block has, such as soft-capping."""
    for key in _UNIMPLEMENTED:
        if fields.raw.get(key):
            raise fields.unsupported(key)
    if not fields.flag("is_causal", True):
        raise fields.unsupported("is_causal", "Choose a model with causal attention.")


def read_architecture(fields: Fields, default: str) -> str:
    """Return the first of `architectures`, which the core sets to the one that it chose."""
    return next(iter(fields.texts("architectures")), default)


def read_dtype(fields: Fields) -> DType | None:
    """Return the dtype that the config states, if it states one."""
    key = fields.spelling("dtype", "torch_dtype")
    name = fields.text(key, "auto").removeprefix("torch.")
    if name != "auto" and name not in _DTYPES:
        raise fields.unsupported(key, "Choose a checkpoint in bfloat16, float16 or float32.")
    return _DTYPES.get(name)


def read_labels(fields: Fields) -> tuple[str, ...]:
    """Return a classifier's labels, if its architecture is one."""
    if not read_architecture(fields, "").endswith(CLASSIFIER_SUFFIX):
        return ()
    names = fields.section("id2label")
    count = len(names.raw) or fields.count("num_labels", 2, most=_MOST_LABELS)
    labels = [names.text(str(number), f"LABEL_{number}") for number in range(count)]
    repeats = Counter(labels)  # Each must name its own probability.
    return tuple(f"{name} ({n})" if repeats[name] > 1 else name for n, name in enumerate(labels))


def read_activation(fields: Fields, key: str, default: str) -> Activation:
    """Return the activation that `key` names in transformers' spelling, as `default` does."""
    name = fields.text(key, default)
    if name not in _ACTIVATIONS:
        raise fields.unsupported(key, f"It has: {', '.join(sorted(_ACTIVATIONS))}.")
    return _ACTIVATIONS[name]


def read_decoder_spec(
    fields: Fields, *, first_sliding_layer: int = 0, rotary_share: float | None = None
) -> ModelSpec:
    """Describe a decoder whose config has Llama's keys, with attention and RoPE in every layer.

    A `sliding_window` applies to the layers that `layer_types` says, or else to those from
    `first_sliding_layer` on. `read_rope` explains `rotary_share`.
    """
    refuse_unimplemented(fields)
    hidden_size = fields.count("hidden_size")
    num_heads, num_kv_heads, head_size = _read_heads(fields, hidden_size)
    rope, max_positions = read_rope(fields, head_size, rotary_share=rotary_share)
    return ModelSpec(
        architecture=read_architecture(fields, ""),
        dtype=read_dtype(fields) or "float32",
        vocab_size=fields.count("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=fields.count("intermediate_size"),
        max_positions=max_positions,
        layers=tuple(
            AttentionSpec(
                num_heads=num_heads,
                num_kv_heads=num_kv_heads,
                head_size=head_size,
                scale=head_size**-0.5,
                sliding_window=window,
            )
            for window in _read_windows(fields, first_sliding_layer)
        ),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        activation=read_activation(fields, "hidden_act", "silu"),
        tied_embeddings=fields.flag("tie_word_embeddings", False),
        rope=rope,
    )


def _read_heads(fields: Fields, hidden_size: int) -> tuple[int, int, int]:
    num_heads = fields.count("num_attention_heads")
    num_kv_heads = fields.count("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise fields.invalid(
            "num_attention_heads", f"must be a multiple of num_key_value_heads ({num_kv_heads})"
        )
    if "head_dim" not in fields and hidden_size % num_heads:
        raise fields.invalid(
            "hidden_size", f"must be a multiple of num_attention_heads ({num_heads})"
        )
    head_size = fields.count("head_dim", hidden_size // num_heads)
    if head_size % 2:
        raise fields.invalid("head_dim", f"must be even for RoPE, and is {head_size}")
    return num_heads, num_kv_heads, head_size


def _read_windows(fields: Fields, first_sliding: int) -> list[int | None]:
    """Return each layer's sliding window."""
    num_layers = fields.count("num_hidden_layers", most=MAX_LAYERS)
    window = fields.count("sliding_window") if "sliding_window" in fields else None
    if "layer_types" not in fields:
        return [window if index >= first_sliding else None for index in range(num_layers)]

    kinds = fields.texts("layer_types")
    if unknown := sorted(set(kinds) - {_FULL, _SLIDING}):
        raise fields.unsupported("layer_types", f"Choose a model without {unknown[0]} layers.")
    if len(kinds) != num_layers:
        raise fields.invalid("layer_types", f"must have num_hidden_layers ({num_layers}) entries")
    if _SLIDING in kinds and window is None:
        raise fields.invalid("layer_types", "needs a sliding_window, and none is in use")
    return [window if kind == _SLIDING else None for kind in kinds]
