"""Llama, and the families that differ from it only in their config: Mistral, Qwen2 and Qwen3."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from bedplate.builtin.models.balancing import Balanced
from bedplate.modeling.config import LLAMA, MISTRAL, QWEN2, QWEN3, Family, read_llama_spec
from bedplate.modeling.decoder import Decoder
from bedplate.modeling.fields import Fields
from bedplate.modeling.weights import LayerWeights
from bedplate.plugin import ModelSpec, WeightSpec


class Llama(Balanced, Decoder):
    transformers_classes = ("LlamaForCausalLM",)
    family: ClassVar[Family] = LLAMA

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        return read_llama_spec(Fields(raw), cls.family)

    @classmethod
    def block_weights(cls, layer: LayerWeights) -> Iterator[WeightSpec]:
        yield from layer.attention()
        yield from layer.mlp("mlp", layer.model.intermediate_size)


class Mistral(Llama):
    transformers_classes = ("MistralForCausalLM",)
    family = MISTRAL


class Qwen2(Llama):
    transformers_classes = ("Qwen2ForCausalLM",)
    family = QWEN2


class Qwen3(Llama):
    transformers_classes = ("Qwen3ForCausalLM",)
    family = QWEN3
