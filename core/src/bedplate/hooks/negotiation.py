"""Works out which features a model and its settings need, and which the plugins agree on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

from bedplate.hooks.loader import Plugin
from bedplate.plugin import FEATURES, AttentionSpec, Config, ModelSpec, UnsupportedError


def negotiate(config: Config, plugins: Sequence[Plugin]) -> frozenset[str]:
    """Return the features to use. Raise `UnsupportedError` if one is needed and not declared."""
    needs = dict(_needs_of_settings(config)) | check_model(config.model, plugins)
    _require(needs, plugins)
    optional = [] if why_sampling_on_host(config, plugins) else ["sampling"]
    optional += [] if _first_without("sequence-ids", plugins) else ["sequence-ids"]
    return frozenset([*needs, *optional])


def check_model(model: ModelSpec, plugins: Sequence[Plugin]) -> dict[str, str]:
    """Return the features that a model needs whatever the settings, or raise if one is lacking."""
    needs = dict.fromkeys(_needs_of_model(model), "Choose another model")
    _require(needs, plugins, model.architecture)
    return needs


def why_sampling_on_host(config: Config, plugins: Sequence[Plugin]) -> str | None:
    """Return why tokens cannot be sampled on the device, or None if they can."""
    if config.model.task != "generate":
        return "the model generates nothing"
    if plugin := _first_without("sampling", plugins):
        return f"{plugin.name} does not declare the feature `sampling`"
    if config.settings.tensor_parallel_size > 1:
        return "each tensor rank has only a part of the vocabulary"
    return None


def _needs_of_model(model: ModelSpec) -> Iterator[str]:
    if not model.is_standard:
        yield "ops"
    if model.activation != "silu":
        yield "activations"
    if model.rope and model.rope.scaling != "default":
        yield "scaled-rope"
    specs: list[Any] = [model, *model.layers, model.rope, model.experts]
    for spec in filter(None, specs):
        for each in fields(spec):
            if "feature" in each.metadata and getattr(spec, each.name) != each.default:
                yield each.metadata["feature"]


def _needs_of_settings(config: Config) -> Iterator[tuple[str, str]]:
    """Yield each feature that the settings need, and how to do without it."""
    windows = [x.sliding_window for x in config.model.layers if isinstance(x, AttentionSpec)]
    if (shortest := min(filter(None, windows), default=None)) and shortest < config.max_model_len:
        yield "sliding-window", f"Set max_model_len to {shortest} or less"
    if config.settings.tensor_parallel_size > 1:
        yield "tensor-parallel", "Leave out tensor_parallel_size"
    if config.settings.pipeline_parallel_size > 1:
        yield "pipeline-parallel", "Leave out pipeline_parallel_size"


def _require(needs: Mapping[str, str], plugins: Sequence[Plugin], asker: str = "this run") -> None:
    for feature, remedy in needs.items():
        if plugin := _first_without(feature, plugins):
            meaning = f" ({FEATURES[feature]})" if feature in FEATURES else ""
            otherwise = "use another device" if plugin.kind == "device" else "leave the plugin out"
            raise UnsupportedError(
                f"The {plugin.kind} {plugin.name!r} does not declare the feature {feature!r}"
                f"{meaning}, which {asker} needs. {remedy}, or {otherwise}."
            )


def _first_without(feature: str, plugins: Sequence[Plugin]) -> Plugin | None:
    asked = (plugin for plugin in plugins if plugin.negotiates and not plugin.error)
    return next((plugin for plugin in asked if feature not in plugin.manifest.features), None)
