"""The parts of `config.json` that every built-in family spells alike."""

from __future__ import annotations

from collections.abc import Sequence

from bedplate.models.fields import Fields
from bedplate.plugin import Activation, DType

MOST_LAYERS = 4096
SPARSE_ATTENTION = "It has sparse attention. Choose a model without that, such as DeepSeek-V3."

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
