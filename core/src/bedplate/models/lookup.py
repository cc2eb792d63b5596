"""Finding a layer's parts among the whole model's."""

from __future__ import annotations

from collections.abc import Mapping

from bedplate.plugin import AttentionSpec, ModelSpec, Weight


def attention_spec(spec: ModelSpec, index: int) -> AttentionSpec:
    layer = spec.layers[index]
    assert isinstance(layer, AttentionSpec)
    return layer


def layer_weights(weights: Mapping[str, Weight], index: int) -> dict[str, Weight]:
    """Return one layer's weights, by their names within it."""
    prefix = f"layers.{index}."
    return {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}
