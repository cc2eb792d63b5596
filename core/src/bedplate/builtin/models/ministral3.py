"""Ministral 3, and the text model of Mistral's other multimodal checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from bedplate.builtin.models.llama import MISTRAL_DEFAULTS, Llama, with_defaults
from bedplate.builtin.models.stored import as_part_of, text_fields, text_name
from bedplate.modeling import (
    Attention,
    DecoderLayer,
    Fields,
    GatedMlp,
    LayerContext,
    read_decoder_spec,
)
from bedplate.plugin import Batch, Config, Layer, ModelSpec, Weight, WeightSpec

if TYPE_CHECKING:
    from torch import Tensor

_QUERY_TABLE = "query_rotary_table"
_ORIGINAL_LEN = "original_max_position_embeddings"
_DEFAULTS = MISTRAL_DEFAULTS | {
    "architectures": ["Ministral3ForCausalLM"],
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    },
}


class Ministral3(Llama):
    """Mistral whose queries grow with their position, once that is past the original context."""

    transformers_classes = ("Ministral3ForCausalLM", "Mistral3ForConditionalGeneration")

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        whole = Fields(raw)
        text = text_fields(whole)
        kind = "ministral3" if text is whole else text.text("model_type", "mistral")
        if kind == "mistral":
            spec = read_decoder_spec(with_defaults(text, MISTRAL_DEFAULTS))
            return as_part_of(spec, whole, is_tied=True)
        if kind != "ministral3":
            raise text.unsupported("model_type")
        text = with_defaults(text.changed({**text.raw, "layer_types": None}), _DEFAULTS)
        spec = as_part_of(read_decoder_spec(text), whole, is_tied=True)
        rope = text.section("rope_scaling" if text.raw.get("rope_scaling") else "rope_parameters")
        if not rope.raw.get("llama_4_scaling_beta"):
            return spec
        assert spec.rope
        # YaRN's own figure may come from outside the section, and the queries follow it.
        period = spec.rope.parameters[_ORIGINAL_LEN] if spec.rope.scaling == "yarn" else None
        growth = rope.number("llama_4_scaling_beta"), period or rope.count(_ORIGINAL_LEN)
        return replace(spec, details={"query_growth": growth})

    @classmethod
    def weight_specs(cls, config: Config) -> Sequence[WeightSpec]:
        """The whole head rotates, so a table of the queries' own can scale them too."""
        specs = super().weight_specs(config)
        growth, period = config.model.details.get("query_growth", (0, config.max_model_len))
        if config.max_model_len <= period:
            return specs
        table = next(spec for spec in specs if spec.name == "rotary_table")
        assert table.compute
        compute = partial(_grown, table.compute, growth, period)
        return [*specs, replace(table, name=_QUERY_TABLE, compute=compute)]

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        return super().source_name(text_name(stored_name), spec)

    def make_layer(self, layer: LayerContext) -> Layer:
        table = self.weights.get(_QUERY_TABLE)
        attention = GrowingAttention(layer, table) if table else Attention(layer)
        return DecoderLayer(layer, attention, GatedMlp(layer))


class GrowingAttention(Attention):
    """Attention whose queries have a rotary table of their own."""

    def __init__(self, layer: LayerContext, query_table: Weight) -> None:
        super().__init__(layer)
        self.query_table = query_table

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, batch: Batch, layer_cache: Any
    ) -> Tensor:
        ops, spec = self.ops, self.spec
        assert self.rotary_table is not None
        [query] = ops.rotate_heads([query], batch, self.query_table, spec.head_size)
        [key] = ops.rotate_heads([key], batch, self.rotary_table, spec.head_size)
        return ops.attention(query, key, value, batch, layer_cache, spec)


def _grown(compute: Callable[[], Tensor], growth: float, period: int) -> Tensor:
    import torch

    table = compute()
    periods = torch.arange(len(table), device="cpu") // period
    return table.mul_(1 + growth * periods.float().log1p()[:, None])
