"""SmolLM3: Llama with every few layers left without RoPE."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from bedplate.builtin.models.llama import LLAMA_DEFAULTS, Llama, with_attention_bias, with_defaults
from bedplate.modeling import MAX_LAYERS, Fields, read_decoder_spec
from bedplate.plugin import AttentionSpec, ModelSpec

_DEFAULTS = LLAMA_DEFAULTS | {
    "architectures": ["SmolLM3ForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}


class SmolLM3(Llama):
    """If a window is switched on, it is by default in the layers without RoPE."""

    transformers_classes = ("SmolLM3ForCausalLM",)

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        fields = with_defaults(Fields(raw), _DEFAULTS, theta=2e6)
        rotates = _read_rotating_layers(fields)
        has_window = fields.flag("use_sliding_window", False) and "sliding_window" in fields
        kinds = ["sliding_attention" if has_window and not x else "full_attention" for x in rotates]
        spec = read_decoder_spec(with_defaults(fields, {"layer_types": kinds}))
        layers = zip(cast("tuple[AttentionSpec, ...]", spec.layers), rotates, strict=True)
        return replace(
            with_attention_bias(spec, fields),
            layers=tuple(replace(layer, has_rope=has_rope) for layer, has_rope in layers),
            mlp_bias=fields.flag("mlp_bias", False),
        )


def _read_rotating_layers(fields: Fields) -> list[bool]:
    count = fields.count("num_hidden_layers", most=MAX_LAYERS)
    if "no_rope_layers" not in fields:
        interval = fields.count("no_rope_layer_interval", 4)
        return [(index + 1) % interval > 0 for index in range(count)]
    flags = fields.indices("no_rope_layers")  # Despite its name, 1 means that a layer has RoPE.
    if len(flags) < count:
        raise fields.invalid("no_rope_layers", f"must have num_hidden_layers ({count}) entries")
    return [bool(flag) for flag in flags[:count]]
