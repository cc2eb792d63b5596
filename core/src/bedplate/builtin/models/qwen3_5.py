"""Qwen3.5's text model: gated delta nets, and gated attention in every few layers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from bedplate.builtin.models.balancing import Balanced
from bedplate.modeling.config import QWEN3, read_dtype, read_llama_spec, read_recurrent_layers
from bedplate.modeling.decoder import Decoder
from bedplate.modeling.fields import Fields
from bedplate.modeling.weights import LayerWeights
from bedplate.plugin import AttentionSpec, Config, GatedDeltaSpec, ModelSpec, WeightSpec

if TYPE_CHECKING:
    from torch import Tensor

_FAMILY = replace(
    QWEN3,
    architecture="Qwen3_5ForCausalLM",
    vocab_size=248320,
    intermediate_size=12288,
    num_key_value_heads=4,
    head_dim=256,
    windows="never",
    rotary_share=0.25,
)
# The vision tower, and the layers that guess several tokens ahead.
_SKIPPED = ("model.visual.", "mtp.")


class Qwen35(Balanced, Decoder):
    transformers_classes = ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        whole = Fields(raw)
        text = whole.section("text_config") if "text_config" in whole else whole
        plain = text.changed({"num_attention_heads": 16, **text.raw, "layer_types": None})
        spec = read_llama_spec(plain, _FAMILY)
        interval, count = text.count("full_attention_interval", 4), len(spec.layers)
        usual = [(index + 1) % interval > 0 for index in range(count)]
        recurrent = _read_recurrent(text)
        kinds = zip(spec.layers, read_recurrent_layers(text, usual), strict=True)
        return replace(
            spec,
            architecture=next(iter(whole.texts("architectures")), _FAMILY.architecture),
            dtype=read_dtype(whole) or spec.dtype,
            layers=tuple(recurrent if is_recurrent else layer for layer, is_recurrent in kinds),
            tied_embeddings=whole.flag("tie_word_embeddings", spec.tied_embeddings),
        )

    @classmethod
    def weight_specs(cls, config: Config) -> Sequence[WeightSpec]:
        """Its norms are stored less 1, but for that inside a delta net."""
        return [
            replace(spec, role="parameter", arrange=_plus_one)
            if spec.role == "norm" and not spec.name.endswith(".recurrent_norm")
            else spec
            for spec in super().weight_specs(config)
        ]

    @classmethod
    def block_weights(cls, layer: LayerWeights) -> Iterator[WeightSpec]:
        if isinstance(layer.spec, AttentionSpec):
            for weight in layer.attention(is_gated=True):
                is_fused = weight.name.endswith((".qkv", ".qkv_bias"))
                yield (
                    replace(weight, arrange=partial(_gates_last, layer.spec))
                    if is_fused
                    else weight
                )
        else:
            yield from _delta_net_weights(layer)
        yield from layer.mlp("mlp", layer.model.intermediate_size)

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        if stored_name.startswith(_SKIPPED):
            return None
        return super().source_name(stored_name.replace("model.language_model.", "model."), spec)


def _read_recurrent(fields: Fields) -> GatedDeltaSpec:
    heads = fields.count("linear_num_value_heads", 32)
    return GatedDeltaSpec(
        num_heads=heads,
        num_groups=fields.divisor("linear_num_key_heads", 16, "linear_num_value_heads", heads),
        key_size=fields.count("linear_key_head_dim", 128),
        value_size=fields.count("linear_value_head_dim", 128),
        conv_width=fields.count("linear_conv_kernel_dim", 4, least=2),
    )


def _delta_net_weights(layer: LayerWeights) -> Iterator[WeightSpec]:
    spec, hidden = layer.spec_as(GatedDeltaSpec), layer.model.hidden_size
    values_size = spec.num_heads * spec.value_size
    sizes = {"z": values_size, "qkv": spec.conv_size, "a": spec.num_heads, "b": spec.num_heads}
    modules = {f"linear_attn.in_proj_{name}": size for name, size in sizes.items()}
    yield from layer.linear("recurrent_input", modules, hidden)
    yield from layer.recurrence("linear_attn", ("A_log", "dt_bias"), conv_bias=False)
    yield from layer.norm("recurrent_norm", "linear_attn.norm", spec.value_size)
    yield from layer.linear("recurrent_output", {"linear_attn.out_proj": hidden}, values_size)


def _plus_one(stored: Tensor) -> Tensor:
    return stored.float() + 1


def _gates_last(spec: AttentionSpec, stored: Tensor) -> Tensor:
    """In the checkpoint, each query head is followed by its gate."""
    import torch

    size = 2 * spec.num_heads * spec.head_size
    heads = torch.unflatten(stored[:size], 0, (spec.num_heads, 2, spec.head_size))
    return torch.cat([heads[:, 0].flatten(0, 1), stored[size:], heads[:, 1].flatten(0, 1)])
