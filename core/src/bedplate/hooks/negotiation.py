"""Works out which features a model and its settings need, and which the plugins agree on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

from bedplate.hooks.loader import Plugin
from bedplate.plugin import FEATURES, AttentionSpec, Config, ModelSpec, UnsupportedError


def negotiate(
    config: Config, plugins: Sequence[Plugin], *, has_vision: bool = False
) -> frozenset[str]:
    """Return the features to use. Raise `UnsupportedError` if one is needed and not declared."""
    needs = dict(_needs_of_settings(config)) | check_model(config.model, plugins)
    _require(needs, plugins)
    optional = [] if why_sampling_on_host(config, plugins) else ["sampling"]
    optional += [x for x in _of_use(config) if not _first_without(x, plugins)]
    if has_vision and not why_no_images(config, plugins):
        optional += _of_images(config)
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


def why_no_snapshots(plugins: Sequence[Plugin]) -> str | None:
    """Return why recurrent state cannot be kept for prefix caching, or None if it can."""
    plugin = _first_without("state-snapshots", plugins)
    return f"{plugin.name} does not declare the feature `state-snapshots`" if plugin else None


def why_no_images(config: Config, plugins: Sequence[Plugin]) -> str | None:
    """Return why the model, the settings or a device rule images out, or None if none does."""
    model, settings = config.model, config.settings
    if model.images is None or model.task != "generate":
        return f"Bedplate runs this {model.architecture} on text alone"
    if not settings.max_images:
        return "max_images is 0"
    if model.images.num_deep_layers * settings.pipeline_parallel_size > len(model.layers):
        return "the pipeline's first stage has fewer layers than images are added to"
    for feature in _of_images(config):
        if plugin := _first_without(feature, plugins):
            return f"{plugin.name} does not declare the feature `{feature}`"
    return None


def _of_images(config: Config) -> list[str]:
    is_bidirectional = config.model.images and config.model.images.is_bidirectional
    return ["images", "image-attention"] if is_bidirectional else ["images"]


def _of_use(config: Config) -> Iterator[str]:
    """Yield the optional features that this run would gain from."""
    yield "sequence-ids"
    if config.model.state_size and config.settings.enable_prefix_caching:
        yield "state-snapshots"
    # A connector exchanges a prompt's blocks for all layers together.
    if _shortest_window(config) and not config.settings.kv_connector:
        yield "cache-groups"


def _shortest_window(config: Config) -> int | None:
    """Return the shortest of the windows that cut the context."""
    windows = (x.sliding_window for x in config.model.layers if isinstance(x, AttentionSpec))
    return min((each for each in windows if each and each < config.max_model_len), default=None)


def _needs_of_model(model: ModelSpec) -> Iterator[str]:
    if not model.is_standard:
        yield "ops"
    elif model.experts:
        yield "experts"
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
    if shortest := _shortest_window(config):
        yield "sliding-window", f"Set max_model_len to {shortest} or less"
    if config.settings.tensor_parallel_size > 1:
        yield "tensor-parallel", "Leave out tensor_parallel_size"
    if config.settings.pipeline_parallel_size > 1:
        yield "pipeline-parallel", "Leave out pipeline_parallel_size"
    if config.settings.max_adapters:
        yield "adapters", "Merge the adapter into its base model"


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
    # Through `Ops`, experts are ops like any other.
    enough = {feature, "ops"} if feature == "experts" else {feature}
    return next((plugin for plugin in asked if enough.isdisjoint(plugin.manifest.features)), None)
