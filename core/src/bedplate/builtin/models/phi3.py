"""Phi-3 and Phi-4: Llama with fused matrices, and RoPE that may cover a part of each head."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from bedplate.builtin.models.llama import LLAMA_DEFAULTS, Llama, with_defaults
from bedplate.modeling import Fields, read_decoder_spec
from bedplate.plugin import Config, ModelSpec, WeightSource, WeightSpec

_DEFAULTS = LLAMA_DEFAULTS | {
    "architectures": ["Phi3ForCausalLM"],
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
_FUSED = {"qkv": "self_attn.qkv_proj", "gate_up": "mlp.gate_up_proj"}


class Phi3(Llama):
    """Any sliding window is in every layer."""

    transformers_classes = ("Phi3ForCausalLM",)
    ported_model_types = ("phi3",)

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        fields, changes = Fields(raw), dict[str, Any](layer_types=None)
        for key in ("rope_scaling", "rope_parameters"):
            rope = fields.section(key)
            # The first checkpoints have other names for longrope.
            if rope.text(rope.spelling("rope_type", "type"), "") in ("su", "yarn"):
                changes[key] = {**rope.raw, "rope_type": "longrope"}
        fields = with_defaults(Fields({**raw, **changes}), _DEFAULTS)
        return read_decoder_spec(fields, rotary_share=1)

    @classmethod
    def weight_specs(cls, config: Config) -> Sequence[WeightSpec]:
        return [_as_stored(spec) for spec in super().weight_specs(config)]


def _as_stored(spec: WeightSpec) -> WeightSpec:
    layer, _, name = spec.name.rpartition(".")
    if name not in _FUSED:
        return spec
    source = WeightSource(name=f"model.{layer}.{_FUSED[name]}.weight", shape=spec.shape)
    return replace(spec, sources=(source,))
