"""Idefics3 and SmolVLM: Llama, whose prompt has an image's tiles among its tokens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bedplate.builtin.models.llama import Llama
from bedplate.builtin.models.stored import as_part_of, text_fields, text_name
from bedplate.modeling import Fields
from bedplate.plugin import ImageSpec, ModelSpec


class Idefics3(Llama):
    """The language model. A plugin's `Vision` has the tower."""

    transformers_classes = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        whole = Fields(raw)
        text = text_fields(whole)
        if text is whole:
            raise whole.invalid("text_config", "is required")
        if text.text("model_type", "llama") != "llama":
            raise text.unsupported("model_type")
        spec = as_part_of(super().read_spec(text.raw), whole, is_tied=False)
        return replace(spec, images=ImageSpec(token_id=whole.count("image_token_id", 128257)))

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        return super().source_name(text_name(stored_name), spec)
