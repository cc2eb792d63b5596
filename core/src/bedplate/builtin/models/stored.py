"""Ways in which several families' checkpoints differ from Llama's."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from bedplate.modeling import Fields, read_architecture, read_dtype
from bedplate.plugin import ModelSpec, WeightSpec

_OTHER_MODALITY = re.compile(
    r"(model\.)?(visual|(vision|audio)_(tower|embedder)|multi_modal_projector|embed_(vision|audio)"
    r"|vision_model|connector)\."
)
_TEXT_PREFIX = re.compile(r"^(model\.)?(language|text)_model\.(model\.)?")
_LAYER_NUMBER = re.compile(r"model\.layers\.(\d{1,9})\.")
_STACKED_EXPERTS = re.compile(r"model\.(layers\.\d+)\.(?:mlp\.)?experts\.(gate_up|down)_proj")


def text_fields(whole: Fields) -> Fields:
    """Return the text model's config, which a multimodal checkpoint has as a section."""
    if not whole.flag("is_causal", True):  # transformers passes it on to the text model.
        raise whole.unsupported("is_causal", "Choose a model with causal attention.")
    return whole.section("text_config") if "text_config" in whole else whole


def as_part_of(text: ModelSpec, whole: Fields, *, is_tied: bool | None = None) -> ModelSpec:
    """Apply what the whole config says. `is_tied` is a multimodal config's own default."""
    if is_tied is None or "text_config" not in whole:
        is_tied = text.tied_embeddings
    return replace(
        text,
        architecture=read_architecture(whole, text.architecture),
        dtype=read_dtype(whole) or text.dtype,
        tied_embeddings=whole.flag("tie_word_embeddings", is_tied),
    )


def text_name(stored_name: str) -> str:
    """Return a tensor's name in the text model alone. Those of other modalities get none."""
    if _OTHER_MODALITY.match(stored_name):
        return ""
    return _TEXT_PREFIX.sub("model.", stored_name).replace("model.lm_head.", "lm_head.")


def layer_number(name: str) -> int | None:
    found = _LAYER_NUMBER.match(name)
    return int(found[1]) if found else None


def experts_name(name: str | None) -> str | None:
    """Return the weight's own name for experts that are stored as one stack, or else `name`."""
    found = _STACKED_EXPERTS.fullmatch(name or "")
    return f"{found[1]}.experts_{found[2]}" if found else name


def with_one_added(specs: Iterable[WeightSpec], *exceptions: str) -> list[WeightSpec]:
    """Add 1 to the norms, which are stored less 1, except for those whose names end so."""
    return [
        replace(spec, role="parameter", arrange=lambda stored: stored.float() + 1)
        if spec.role == "norm" and not spec.name.endswith(exceptions)
        else spec
        for spec in specs
    ]
