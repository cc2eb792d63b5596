"""Reading what the user asked for: arguments first, then `BEDPLATE_*` variables."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from bedplate.plugin import Options, Settings, SettingsError
from bedplate.plugin.errors import suggest
from bedplate.plugin.validation import explain
from bedplate.worker.plugins import Plugin

ModelT = TypeVar("ModelT", bound=BaseModel)

_PREFIX = "BEDPLATE_"


def read_settings(arguments: Mapping[str, Any]) -> Settings:
    """None stands for a setting that was not given."""
    values: dict[str, Any] = {}
    for name, value in _variables().items():
        if name in Settings.model_fields:
            values[name] = value
        # Only a near miss is ours: Kubernetes, for one, sets BEDPLATE_PORT for a service so named.
        elif near := difflib.get_close_matches(name, Settings.model_fields, n=1, cutoff=0.8):
            raise SettingsError(
                f"Unknown variable {_PREFIX}{name.upper()}. "
                f"Did you mean {_PREFIX}{near[0].upper()}?"
            )
    given = {k: v for k, v in arguments.items() if v is not None or k not in Settings.model_fields}
    sources = {name: f"{_PREFIX}{name.upper()}" for name in values.keys() - given.keys()}
    return _validate(Settings, values | given, "setting", sources=sources)


def read_options(arguments: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Group `plugin.option` values, and `BEDPLATE_PLUGIN__OPTION` variables, by plugin."""
    if not isinstance(arguments, Mapping):
        raise SettingsError("`options` takes a dict, such as {'plugin.option': 1}.")
    variables = {k.replace("__", ".", 1): v for k, v in _variables().items() if "__" in k}
    grouped: dict[str, dict[str, Any]] = {}
    for key, value in {**variables, **arguments}.items():
        plugin, _, option = str(key).rpartition(".")
        if not plugin or not option:
            raise SettingsError(f"Write the option {key!r} with its plugin, as `plugin.option`.")
        grouped.setdefault(plugin, {})[option.replace("-", "_")] = value
    return grouped


def validate_options(
    grouped: Mapping[str, Mapping[str, Any]], plugins: Sequence[Plugin]
) -> dict[str, Options]:
    kinds = {plugin.name: plugin.manifest.options for plugin in plugins if plugin.manifest.options}
    for name in grouped.keys() - kinds.keys():
        raise SettingsError(
            f"Options were given for {name!r}, but no active plugin of that name takes any. "
            f"{suggest(name, kinds)}"
        )
    return {
        name: _validate(kinds[name], values, "option", prefix=f"{name}.")
        for name, values in grouped.items()
    }


def _variables() -> dict[str, str]:
    return {
        name.removeprefix(_PREFIX).lower(): value.strip()
        for name, value in os.environ.items()
        if name.startswith(_PREFIX) and value.strip()
    }


def _validate(
    kind: type[ModelT],
    values: Mapping[str, Any],
    noun: str,
    prefix: str = "",
    sources: Mapping[str, str] | None = None,
) -> ModelT:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        message, field = explain(error, kind, noun, prefix)
        if sources and field in sources:
            message += f" It comes from {sources[field]}."
        raise SettingsError(message) from None
