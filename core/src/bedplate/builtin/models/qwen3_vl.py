"""Qwen3-VL: Qwen3 with positions in three axes, and image rows added after its first layers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bedplate.builtin.models.llama import (
    QWEN2_DEFAULTS,
    Llama,
    read_spec_without_window,
    with_attention_bias,
    with_defaults,
)
from bedplate.builtin.models.stored import as_part_of, text_fields, text_name
from bedplate.modeling import Fields
from bedplate.plugin import ImageSpec, ModelSpec

_DEFAULTS = QWEN2_DEFAULTS | {
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "head_dim": 128,
    "max_position_embeddings": 128000,
    "sliding_window": None,
}
_DEEP = "deepstack_visual_indexes"


class Qwen3VL(Llama):
    """The language model. A plugin's `Vision` has the tower."""

    transformers_classes = ("Qwen3VLForConditionalGeneration",)

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        whole = Fields(raw)
        text = with_defaults(text_fields(whole), _DEFAULTS, theta=5e5)
        spec = with_attention_bias(read_spec_without_window(text), text)
        vision = with_defaults(whole.section("vision_config"), {_DEEP: [8, 16, 24]})
        # transformers passes over an index that is beyond the tower.
        deep = set(vision.indices(_DEEP)).intersection(range(vision.count("depth", 27)))
        images = ImageSpec(
            token_id=whole.count("image_token_id", 151655),
            num_deep_layers=len(deep),
            rope_sections=read_rope_sections(text, [24, 20, 20]),
        )
        return replace(as_part_of(spec, whole, is_tied=False), head_norms=True, images=images)

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        return super().source_name(text_name(stored_name), spec)


def read_rope_sections(text: Fields, default: list[int]) -> tuple[int, ...]:
    rope = text.section("rope_scaling" if text.raw.get("rope_scaling") else "rope_parameters")
    sections = rope.indices("mrope_section") or default
    if len(sections) != 3:
        raise rope.invalid("mrope_section", "must have a count for time, height and width")
    return tuple(sections)
