"""The driver's half of start-up: from a model's name to a frozen config. It needs no torch."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from bedplate.checkpoint.adapters import (
    Adapter,
    AdapterPaths,
    check_base,
    fit_adapter,
    rank_of,
    read_adapter,
)
from bedplate.checkpoint.describe import describe_model
from bedplate.checkpoint.manifest import ShardManifest, read_manifest
from bedplate.checkpoint.plain import PlainCheckpoint
from bedplate.checkpoint.source import find_checkpoint
from bedplate.hooks.defaults import CORE
from bedplate.hooks.manager import CORE_EXECUTORS, NAMING_SETTINGS, Hooks
from bedplate.hooks.negotiation import check_model, negotiate, why_no_images
from bedplate.hooks.selection import select_plugins
from bedplate.hooks.settings import OptionValues, options_of_load, read_settings
from bedplate.modeling.sharding import check_division
from bedplate.plugin import (
    Adjustment,
    Config,
    Model,
    ModelError,
    ModelSpec,
    Options,
    Progress,
    Settings,
    SettingsError,
    Task,
)
from bedplate.plugin.experimental import Checkpoint, PoolingConfig, Vision
from bedplate.plugin.settings import FIXED_BY_THE_WORKERS
from bedplate.worker.adjustment import settle
from bedplate.worker.ranks import MOST_RANKS


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """All that a worker needs to start."""

    config: Config
    checkpoint: Checkpoint = field(compare=False)
    """Equal configs can share a runner, whose weights are read anew."""
    model_class: type[Model]
    hooks: Hooks
    pooling: PoolingConfig | None = None
    """Set for an embedding model. The driver pools, so it is not sent to other processes."""
    is_described: bool = False
    """Whether `bedplate_describe_model` gave the class. Only the driver, which saves, knows."""
    vision: Vision | None = field(default=None, compare=False)
    """Set in the driver, if the engine takes images."""
    adapters: Mapping[str, Adapter] = field(default_factory=dict, compare=False)
    """Those that the model starts with. The driver keeps them, and sends one to fill a slot."""

    @property
    def tasks(self) -> frozenset[Task]:
        model = self.config.model
        if not model.labels:
            return frozenset({model.task})
        return frozenset({"classify", "score"} if len(model.labels) == 1 else {"classify"})

    @property
    def replicas_in_step(self) -> bool:
        """Whether there are several replicas, and a plugin needs them to step together."""
        needs = (p.manifest.replicas_in_step for p in self.hooks.plugins if not p.error)
        wanted = any(need(self.config) if callable(need) else need for need in needs)
        return wanted and self.config.settings.data_parallel_size > 1


def configure_worker(
    model: str | os.PathLike[str],
    settings: Mapping[str, Any],
    *,
    options: Mapping[str, Any],
    plugins: Sequence[object],
    progress: Progress,
    reads_environment: bool = True,
    adapters: AdapterPaths | None = None,
) -> WorkerConfig:
    """Select the plugins, find the checkpoint and settle the settings, for a new engine."""
    chosen = read_settings(settings, reads_environment=reads_environment)
    option_values = OptionValues(options, reads_environment=reads_environment)
    named = {getattr(chosen, setting) for setting in NAMING_SETTINGS}
    selected = select_plugins(
        chosen, plugins, lambda name: name in named or option_values.addresses(name)
    )
    plugin_options = option_values.validate(selected)
    hooks = Hooks(selected)
    _check_named(chosen, hooks, plugin_options)
    return _configure(model, chosen, hooks, plugin_options, adapters, progress)


def configure_swap(
    first: WorkerConfig,
    model: str | os.PathLike[str],
    settings: Mapping[str, Any],
    progress: Progress,
    *,
    options: Mapping[str, Any] | None = None,
    reads_environment: bool = True,
    adapters: AdapterPaths | None = None,
) -> WorkerConfig:
    """Return the config for another model on the device, plugins and options of `first`."""
    chosen = read_settings(settings, reads_environment=reads_environment)
    for name in FIXED_BY_THE_WORKERS:
        value, fixed = getattr(chosen, name), getattr(first.config.settings, name)
        if name in chosen.model_fields_set and value != fixed:
            raise SettingsError(
                f"This engine has {name}={fixed!r}, which a load cannot change. "
                f"Create a new engine for {name}={value!r}."
            )
    # An environment variable may have set these, and have changed since the first load.
    kept = {
        name: getattr(first.config.settings, name)
        for name in first.config.given.intersection(FIXED_BY_THE_WORKERS)
    }
    plugin_options = options_of_load(
        first.config.plugin_options, first.hooks.plugins, options or {}
    )
    _check_named(chosen, first.hooks, with_options=())  # The options stay, for a later load.
    chosen = chosen.model_copy(update=kept)
    new = _configure(model, chosen, first.hooks, plugin_options, adapters, progress)
    if new.replicas_in_step != first.replicas_in_step:
        raise SettingsError(
            "The replicas of one of these two models step together, and those of the other do "
            "not, which a load cannot change. Create a new engine."
        )
    return new


def runs_in_process(settings: Settings, hooks: Hooks) -> bool:
    """Whether the one worker is in the driver's process."""
    needs_process = (
        settings.simulate
        or settings.world_size > 1
        or any(plugin.manifest.own_process for plugin in hooks.plugins if not plugin.error)
    )
    return settings.executor == "in-process" or (settings.executor is None and not needs_process)


def _configure(
    model: str | os.PathLike[str],
    chosen: Settings,
    hooks: Hooks,
    plugin_options: Mapping[str, Options],
    adapters: AdapterPaths | None,
    progress: Progress,
) -> WorkerConfig:
    _check_ranks(chosen)
    if not isinstance(paths := {} if adapters is None else adapters, Mapping):
        raise SettingsError("`adapters` takes a dict, such as {'name': 'path or hub name'}.")
    stored = {
        name: read_adapter(name, path, hooks.adapter, hooks.remote, progress)
        for name, path in paths.items()
    }
    if not (models := hooks.models()):
        raise SettingsError(hooks.explain_absence("builtin-models", "Loading a model"))

    may_import_torch = (
        runs_in_process(chosen, hooks)
        and "torch-models" in hooks.plugins[0].manifest.features
        and not hooks.implementers("bedplate_environment")
    )
    describer = partial(
        hooks.describe_model, options=plugin_options, may_import_torch=may_import_torch
    )

    def describe(checkpoint: Checkpoint) -> tuple[type[Model], ModelSpec, PoolingConfig | None]:
        model_class, spec = describe_model(checkpoint, models, describer)
        check_model(spec, hooks.plugins)
        pooling = hooks.pooling(spec, checkpoint.folder) if spec.task == "embed" else None
        return model_class, spec, pooling

    checkpoint = find_checkpoint(
        model, chosen.revision, progress, describe, hooks.checkpoint, hooks.remote
    )
    model_class, spec, pooling = describe(checkpoint)
    if manifest := read_manifest(checkpoint.folder):
        chosen = _as_saved(chosen, manifest, checkpoint.folder)
    if (size := checkpoint.tensor_parallel_size) not in (None, chosen.tensor_parallel_size):
        raise ModelError(
            f"{checkpoint.path} is already cut for tensor_parallel_size={size}, but this engine "
            f"has {chosen.tensor_parallel_size}. Use the same, or the original model."
        )
    is_plain = isinstance(checkpoint, PlainCheckpoint) and not manifest
    config = Config(
        model=spec,
        settings=chosen.model_copy(update={"device": hooks.plugins[0].name}),
        given=frozenset(chosen.model_fields_set),
        plugin_options=plugin_options,
        folder=checkpoint.folder if is_plain else None,
        scheme=checkpoint.scheme,
    )
    config = _with_trained_context(config, pooling) if pooling else config
    config = settle(config, hooks, [rank_of(each) for each in stored.values()])
    if config.max_model_len > spec.max_positions:
        raise SettingsError(
            f"max_model_len is {config.max_model_len}, but this model has positions for only "
            f"{spec.max_positions} tokens. Set it to that or less."
        )
    vision = None if why_no_images(config, hooks.plugins) else hooks.vision(config, checkpoint)
    config = replace(config, features=negotiate(config, hooks.plugins, has_vision=bool(vision)))
    check_division(model_class, config)
    is_described = model_class not in models.values()
    if config.settings.max_adapters:
        check_base(model_class, checkpoint, config, is_described=is_described)
    return WorkerConfig(
        config=config,
        checkpoint=checkpoint,
        model_class=model_class,
        hooks=hooks,
        pooling=pooling,
        is_described=is_described,
        vision=vision,
        adapters={
            name: fit_adapter(name, each, model_class, checkpoint, config)
            for name, each in stored.items()
        },
    )


def _with_trained_context(config: Config, pooling: PoolingConfig) -> Config:
    """Lower the default context of an embedding model to the length that it was trained on."""
    length = pooling.max_tokens
    if length is None or length >= config.max_model_len or not config.is_default("max_model_len"):
        return config
    reason = pooling.max_tokens_reason
    change = Adjustment(setting="max_model_len", value=length, reason=reason, by=CORE)
    settings = config.settings.model_copy(update={"max_model_len": length})
    return replace(config, settings=settings, adjustments=(change,))


def _as_saved(chosen: Settings, manifest: ShardManifest, folder: Path) -> Settings:
    """Check the settings against a saved checkpoint, and adopt its quantization."""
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
    """Refuse, before any download, an unknown plugin's name or options for an unused one."""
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
    count = settings.world_size
    if count > MOST_RANKS:
        raise SettingsError(
            f"The three parallel sizes make {count:,} ranks. Lower them to {MOST_RANKS:,} or fewer."
        )
    if count > 1 and settings.executor == "in-process":
        raise SettingsError(
            f"The executor 'in-process' has one rank, but the parallel sizes make {count}. "
            "Leave `executor` out, or use 'mp'."
        )
