"""Reads the metadata that most architectures spell alike, into `config.json`'s keys."""

from __future__ import annotations

from collections import Counter
from typing import Any, TypeAlias

import gguf
from gguf import GGMLQuantizationType as Kind

from bedplate.modeling import MAX_LAYERS
from bedplate_formats.gguf.blocks import FLOATS, map_bytes
from bedplate_formats.gguf.model_file import ModelFile

Config: TypeAlias = dict[str, Any]

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
FULL, SLIDING = "full_attention", "sliding_attention"
RMS_NORM, LAYER_NORM = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
_FACTORS = "rope_freqs.weight"
_SHORT_FACTORS, _LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_TENSORS = (_FACTORS, _SHORT_FACTORS, _LONG_FACTORS)

_MOST_ROPE_FACTORS = 4096
# A pair with this factor, or more, stands still.
_LARGEST_FACTOR = 1e30


def read_base(file: ModelFile, architecture: str, model_type: str) -> Config:
    fields = file.fields
    # The layers that predict several tokens ahead come last, and are not used.
    extra = fields.count("nextn_predict_layers", 0, least=0, most=MAX_LAYERS)
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "dtype": _dtype(file),
        "vocab_size": file.need(EMBEDDING, 2).shape[0],
        "hidden_size": fields.count("embedding_length"),
        "intermediate_size": count_of_first_layer(file, "feed_forward_length", 1),
        "num_hidden_layers": fields.count("block_count", least=extra + 1, most=MAX_LAYERS) - extra,
        "num_attention_heads": fields.count("attention.head_count"),
        "max_position_embeddings": fields.count("context_length"),
        "tie_word_embeddings": HEAD not in file.tensors,
        "pad_token_id": None,  # transformers' default for a family may lie outside the vocabulary.
    }


def count_of_first_layer(file: ModelFile, key: str, default: int) -> int:
    """Return a count that may be a list, for each layer. Zeros in it stand for layers without."""
    fields = file.fields
    if isinstance(fields.raw.get(key), list):
        fields = fields.changed({key: next(filter(None, fields.indices(key)), None)})
    return fields.count(key, default)


def _dtype(file: ModelFile) -> str:
    """Return the type of most of the bytes. Quantised values get one with float32's range."""
    sizes: Counter[Kind] = Counter()
    for info in file.tensors.values():
        sizes[info.kind] += info.size_bytes
    return FLOATS.get(max(sizes, key=sizes.__getitem__, default=Kind.F32), "bfloat16")


def has_tensor(file: ModelFile, *endings: str) -> bool:
    return any(name.endswith(endings) for name in file.tensors)


def read_decoder(
    file: ModelFile, architecture: str, model_type: str, rotated: str = "all", norm: str = RMS_NORM
) -> Config:
    """Read what families with Llama's keys share.

    `rotated` is "all" of a head, or a "part". `norm` is the key of the norms' epsilon.
    """
    fields, config = file.fields, read_base(file, architecture, model_type)
    if not fields.flag("attention.causal", True):
        raise fields.unsupported("attention.causal", "Choose a model with causal attention.")
    heads = config["num_attention_heads"]
    head_size = fields.count("attention.key_length", config["hidden_size"] // heads)
    rope = _rope(file)
    size = fields.count("rope.dimension_count", head_size, most=head_size)
    if rotated == "part":
        rope["partial_rotary_factor"] = min(1, (size + 0.5) / head_size)  # It is rounded down.
    elif size != head_size:
        raise fields.unsupported("rope.dimension_count")
    return config | {
        "num_key_value_heads": count_of_first_layer(file, "attention.head_count_kv", heads),
        "head_dim": head_size,
        "rms_norm_eps" if norm == RMS_NORM else "layer_norm_eps": fields.number(norm),
        "hidden_act": fields.text("hidden_activation", "silu"),
        "attention_bias": has_tensor(file, "attn_output.bias"),
        "mlp_bias": has_tensor(file, "ffn_down.bias"),
        "rope_parameters": rope,
    }


def read_window(file: ModelFile) -> Config:
    return {"sliding_window": file.fields.count("attention.sliding_window", 0, least=0) or None}


def read_experts(file: ModelFile, count_key: str) -> Config:
    count = file.fields.count
    return {count_key: count("expert_count"), "num_experts_per_tok": count("expert_used_count")}


def read_layer_types(file: ModelFile, count: int, period: int) -> Config:
    """Return which layers slide. Unless the file says, every `period`th one does not."""
    fields, key, window = file.fields, "attention.sliding_window_pattern", read_window(file)
    if not isinstance(slides := fields.raw.get(key), list):
        slides = [(index + 1) % fields.count(key, period) for index in range(count)]
    elif len(slides) != count:
        raise fields.invalid(key, f"must have an entry for each of the {count} layers")
    has_window = window["sliding_window"] is not None
    return window | {"layer_types": [SLIDING if has_window and x else FULL for x in slides]}


def _rope(file: ModelFile) -> Config:
    fields = file.fields
    rope: Config = {"rope_theta": fields.number("rope.freq_base", 10000)}
    if _LONG_FACTORS in file.tensors:
        fields.text("rope.scaling.type", "longrope")
        return rope | _longrope(file, _SHORT_FACTORS, _LONG_FACTORS)
    if fields.number("rope.scaling.attn_factor", 1) != 1:
        raise fields.unsupported("rope.scaling.attn_factor")
    factor_key = fields.spelling("rope.scale_linear", "rope.scaling.factor")
    factor = fields.number(factor_key, 1) if fields.raw.get(factor_key) else 1
    kind = fields.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise fields.unsupported("rope.scaling.type")
    is_scaled = kind != "none" and factor != 1
    if _FACTORS in file.tensors:
        if is_scaled:
            raise fields.unsupported(factor_key, f"It has {_FACTORS} too. Choose another model.")
        return rope | _longrope(file, _FACTORS, _FACTORS)  # Llama 3's, stored as its result
    if kind == "linear" and is_scaled:
        return rope | {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        return rope | {"rope_type": "default"}
    if fields.number("rope.scaling.yarn_ext_factor", 1) != 1:
        raise fields.unsupported("rope.scaling.yarn_ext_factor")
    context = fields.count("context_length")
    return rope | {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": fields.count(
            "rope.scaling.original_context_length", context
        ),
        "beta_fast": fields.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": fields.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": fields.flag("rope.scaling.yarn_truncate", True),
    }


def _longrope(file: ModelFile, short: str, long: str) -> Config:
    return {
        "rope_type": "longrope",
        "short_factor": _read_factors(file, short),
        "long_factor": _read_factors(file, long),
        "factor": 1.0,
        "attention_factor": file.fields.number("rope.scaling.attn_factor", 1),
    }


def _read_factors(file: ModelFile, name: str) -> list[float]:
    """Return what each pair's frequency is divided by."""
    info = file.need(name, 1)
    if info.shape[0] > _MOST_ROPE_FACTORS:
        raise file.misfit(f"the tensor {name!r} has the shape {list(info.shape)}")
    factors = gguf.dequantize(map_bytes(info), info.kind).tolist()
    return [min(factor, _LARGEST_FACTOR) for factor in factors]
