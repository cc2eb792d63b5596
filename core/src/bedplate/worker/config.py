"""The driver's half of start-up: from a model's name to a frozen config. It needs no torch."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bedplate.checkpoint.describe import describe_model
from bedplate.checkpoint.manifest import ShardManifest, read_manifest
from bedplate.checkpoint.recipe import read_recipe
from bedplate.checkpoint.source import find_checkpoint
from bedplate.hooks.defaults import CORE
from bedplate.hooks.manager import CORE_EXECUTORS, NAMING_SETTINGS, Hooks
from bedplate.hooks.selection import select_plugins
from bedplate.hooks.settings import OptionValues, read_settings
from bedplate.modeling.sharding import check_division
from bedplate.plugin import (
    Adjustment,
    Config,
    LogitsProcessor,
    Model,
    ModelError,
    ModelSpec,
    Options,
    Progress,
    RequestError,
    SamplingParams,
    SequenceStart,
    Settings,
    SettingsError,
)
from bedplate.plugin.errors import suggest
from bedplate.plugin.settings import FIXED_BY_THE_WORKERS
from bedplate.worker.adjustment import settle
from bedplate.worker.ranks import MOST_RANKS, world_size


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """All that a worker needs to start."""

    config: Config
    folder: Path
    model_class: type[Model]
    hooks: Hooks

    @property
    def replicas_in_step(self) -> bool:
        wanted = any(p.manifest.replicas_in_step for p in self.hooks.plugins if not p.error)
        return wanted and self.config.settings.data_parallel_size > 1

    def logits_processors(
        self, params: SamplingParams, sequence: SequenceStart
    ) -> list[LogitsProcessor]:
        takers = self.hooks.implementers("bedplate_logits_processor")
        for name in params.extra.keys() - takers:
            raise RequestError(
                f"`extra` addresses {name!r}, but no active plugin of that name processes logits. "
                f"{suggest(name, takers)}",
                "extra",
            )
        enforcers = (p for p in self.hooks.plugins if p.manifest.enforces_tools and not p.error)
        if sequence.reply and sequence.reply.needs_grammar and not any(enforcers):
            raise RequestError(
                "A forced or strict tool call needs a plugin that holds it to its schema. Install "
                "bedplate-server, and leave its plugin `structured` enabled.",
                "tool_choice" if sequence.reply.is_call_forced else "tools",
            )
        return self.hooks.logits_processors(params, sequence) if takers else []


def configure_worker(
    model: str | os.PathLike[str],
    settings: Mapping[str, Any],
    *,
    options: Mapping[str, Any],
    plugins: Sequence[object],
    progress: Progress,
) -> WorkerConfig:
    chosen = read_settings(settings)
    option_values = OptionValues(options)
    named = {getattr(chosen, setting) for setting in NAMING_SETTINGS}
    selected = select_plugins(
        chosen, plugins, lambda name: name in named or option_values.addresses(name)
    )
    plugin_options = option_values.validate(selected)
    hooks = Hooks(selected)
    _check_named(chosen, hooks, plugin_options)
    return _configure(model, chosen, hooks, plugin_options, progress)


def configure_swap(
    first: WorkerConfig,
    model: str | os.PathLike[str],
    settings: Mapping[str, Any],
    progress: Progress,
) -> WorkerConfig:
    """Return the config for another model on the device and plugins of `first`."""
    chosen = read_settings(settings)
    for name in FIXED_BY_THE_WORKERS:
        value, fixed = getattr(chosen, name), getattr(first.config.settings, name)
        if name in chosen.model_fields_set and value != fixed:
            raise SettingsError(
                f"This engine has {name}={fixed!r}, which a load cannot change. "
                f"Create a new engine for {name}={value!r}."
            )
    # A variable may have set them, and have been changed since.
    kept = {
        name: getattr(first.config.settings, name)
        for name in first.config.given.intersection(FIXED_BY_THE_WORKERS)
    }
    plugin_options = first.config.plugin_options
    _check_named(chosen, first.hooks, with_options=())  # The options stay, for a later load.
    return _configure(model, chosen.model_copy(update=kept), first.hooks, plugin_options, progress)


def _configure(
    model: str | os.PathLike[str],
    chosen: Settings,
    hooks: Hooks,
    plugin_options: Mapping[str, Options],
    progress: Progress,
) -> WorkerConfig:
    _check_ranks(chosen)
    models = hooks.models()

    def describe(folder: Path) -> tuple[type[Model], ModelSpec]:
        model_class, spec = describe_model(folder, models)
        if spec.task == "embed":
            # Here, so that a refusal comes before the weights are downloaded.
            read_recipe(folder).check_sizes(spec.hidden_size)
        return model_class, spec

    folder = find_checkpoint(model, chosen.revision, progress, vet=describe)
    model_class, spec = describe(folder)
    if manifest := read_manifest(folder):
        chosen = _as_saved(chosen, manifest, folder)
    config = Config(
        model=spec,
        settings=chosen.model_copy(update={"device": hooks.plugins[0].name}),
        given=frozenset(chosen.model_fields_set),
        plugin_options=plugin_options,
    )
    config = settle(_with_trained_context(config, folder), hooks)
    if config.max_model_len > spec.max_positions:
        raise SettingsError(
            f"max_model_len is {config.max_model_len}, but this model has positions for only "
            f"{spec.max_positions} tokens. Set it to that or less."
        )
    check_division(model_class, config)
    return WorkerConfig(config=config, folder=folder, model_class=model_class, hooks=hooks)


def _with_trained_context(config: Config, folder: Path) -> Config:
    """An embedding model often has more positions than it was trained to use."""
    length = read_recipe(folder).max_tokens if config.model.task == "embed" else None
    if length is None or length >= config.max_model_len or not config.is_default("max_model_len"):
        return config
    reason = "sentence-transformers gives this model no more"
    change = Adjustment(setting="max_model_len", value=length, reason=reason, by=CORE)
    settings = config.settings.model_copy(update={"max_model_len": length})
    return replace(config, settings=settings, adjustments=(change,))


def _as_saved(chosen: Settings, manifest: ShardManifest, folder: Path) -> Settings:
    for name in ("tensor_parallel_size", "pipeline_parallel_size"):
        if (saved := getattr(manifest, name)) != getattr(chosen, name):
            raise ModelError(
                f"{folder} was saved with {name}={saved}, but this engine has "
                f"{name}={getattr(chosen, name)}. Use the same, or the original model."
            )
    if manifest.quantization is None:
        return chosen
    if chosen.quantization not in (None, manifest.quantization):
        raise SettingsError(
            f"{folder} was saved with quantization={manifest.quantization!r}. Leave the setting "
            f"out, or use the original model for {chosen.quantization!r}."
        )
    return chosen.model_copy(update={"quantization": manifest.quantization})


def _check_named(settings: Settings, hooks: Hooks, with_options: Collection[str]) -> None:
    """A mistake should not have to wait for a download, nor an option go unheeded."""
    for setting, (hook, noun) in NAMING_SETTINGS.items():
        name = getattr(settings, setting)
        if name is not None and not (setting == "executor" and name in CORE_EXECUTORS):
            hooks.find_named(setting, name)
        for plugin in hooks.plugins:
            does_no_more = {name for name, _ in plugin.impls} - {"bedplate_adjust_config"} == {hook}
            if does_no_more and plugin.name in with_options and plugin.name != name:
                raise SettingsError(
                    f"Options were given for the {noun} {plugin.name!r}, which is not in use. "
                    f"Set {setting}={plugin.name!r}, or leave them out."
                )


def _check_ranks(settings: Settings) -> None:
    count = world_size(settings)
    if count > MOST_RANKS:
        raise SettingsError(
            f"The three parallel sizes make {count:,} ranks. Lower them to {MOST_RANKS:,} or fewer."
        )
    if count > 1 and settings.executor == "in-process":
        raise SettingsError(
            f"The executor 'in-process' has one rank, but the parallel sizes make {count}. "
            "Leave `executor` out, or use 'mp'."
        )
