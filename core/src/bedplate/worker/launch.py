"""The driver's half of start-up: from a model's name to a frozen config. It needs no torch."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from loguru import logger

from bedplate.models.description import describe_model
from bedplate.models.source import find_checkpoint
from bedplate.plugin import (
    Adjustment,
    Config,
    LogitsProcessor,
    Model,
    Progress,
    RequestError,
    SamplingParams,
    SequenceStart,
    Settings,
    SettingsError,
    UnsupportedError,
)
from bedplate.plugin.errors import suggest
from bedplate.worker.hooks import Hooks
from bedplate.worker.selection import select_plugins
from bedplate.worker.user_settings import read_options, read_settings, validate_options

_MOST_ADJUSTMENT_ROUNDS = 8


@dataclass(frozen=True, kw_only=True)
class Launch:
    """All that a worker needs to start."""

    config: Config
    folder: Path
    model_class: type[Model]
    hooks: Hooks

    def logits_processors(
        self, params: SamplingParams, sequence: SequenceStart
    ) -> list[LogitsProcessor]:
        takers = [
            plugin.name
            for plugin in self.hooks.plugins
            if plugin.implements("bedplate_logits_processor") and not plugin.error
        ]
        for name in params.extra.keys() - takers:
            raise RequestError(
                f"`extra` addresses {name!r}, but no active plugin of that name processes logits. "
                f"{suggest(name, takers)}",
                "extra",
            )
        return self.hooks.logits_processors(params, sequence) if takers else []


def prepare_launch(
    model: str | os.PathLike[str],
    settings: Mapping[str, Any],
    *,
    options: Mapping[str, Any],
    plugins: Sequence[object],
    progress: Progress,
) -> Launch:
    chosen = read_settings(settings)
    option_values = read_options(options)
    selected = select_plugins(chosen, plugins, addressed=option_values)
    plugin_options = validate_options(option_values, selected)
    _refuse_unimplemented(chosen, selected[0].name)
    hooks = Hooks(selected)
    models = hooks.models()

    folder = find_checkpoint(
        model, chosen.revision, progress, vet=lambda found: describe_model(found, models)
    )
    model_class, spec = describe_model(folder, models)
    config = Config(
        model=spec,
        settings=chosen.model_copy(update={"device": selected[0].name}),
        given=frozenset(chosen.model_fields_set),
        plugin_options=plugin_options,
    )
    config = _settle(config, hooks)
    if config.max_model_len > spec.max_positions:
        raise SettingsError(
            f"max_model_len is {config.max_model_len}, but this model has positions for only "
            f"{spec.max_positions} tokens. Set it to that or less."
        )
    return Launch(config=config, folder=folder, model_class=model_class, hooks=hooks)


def _refuse_unimplemented(settings: Settings, device: str) -> None:
    for name in ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"):
        if getattr(settings, name) > 1:
            raise UnsupportedError(f"An engine runs on one rank, so {name} must be 1.")
    if settings.executor not in (None, "in-process"):
        raise UnsupportedError(f"There is no executor {settings.executor!r}. Use 'in-process'.")
    if settings.simulate:
        raise UnsupportedError(f"Device {device!r} has no simulator. Leave out `simulate`.")


def _settle(config: Config, hooks: Hooks) -> Config:
    """Apply adjustments until no plugin wants another."""
    for _ in range(_MOST_ADJUSTMENT_ROUNDS):
        before = len(config.adjustments)
        for adjustment in hooks.adjust_config(config):
            config = _apply(config, adjustment)
        latest = config.adjustments[before:]
        if not latest:
            for item in config.adjustments:
                level = "WARNING" if item.setting in config.given else "INFO"
                message = "{0.by} changed {0.setting} from {0.previous} to {0.value}: {0.reason}"
                logger.log(level, message, item)
            return config
    wishes = "; ".join(f"{a.by} wants {a.setting}={a.value} ({a.reason})" for a in latest)
    raise SettingsError(f"The plugins cannot agree: {wishes}. Disable one of them.")


def _apply(config: Config, adjustment: Adjustment) -> Config:
    name = adjustment.setting
    value = getattr(Settings.model_validate({name: adjustment.value}), name)
    previous = getattr(config.settings, name)
    if value == previous:
        return config
    return replace(
        config,
        settings=config.settings.model_copy(update={name: value}),
        adjustments=(*config.adjustments, replace(adjustment, value=value, previous=previous)),
    )
