"""Reads settings and plugins' options: from arguments first, then `BEDPLATE_*` variables."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from bedplate.hooks.loader import Plugin
from bedplate.plugin import Options, Settings, SettingsError
from bedplate.plugin.errors import suggest
from bedplate.plugin.settings import explain

ModelT = TypeVar("ModelT", bound=BaseModel)

_PREFIX = "BEDPLATE_"


def read_settings(arguments: Mapping[str, Any], *, reads_environment: bool = True) -> Settings:
    """Return the validated settings. An argument of None counts as not given."""
    values: dict[str, Any] = {}
    for name, value in _variables(reads_environment).items():
        if name in Settings.model_fields:
            values[name] = value
        elif "__" in name:  # A plugin's option.
            continue
        # Refuse only near misses: Kubernetes sets BEDPLATE_PORT for a service named bedplate.
        elif near := difflib.get_close_matches(name, Settings.model_fields, n=1, cutoff=0.8):
            raise SettingsError(
                f"Unknown variable {_PREFIX}{name.upper()}. "
                f"Did you mean {_PREFIX}{near[0].upper()}?"
            )
    given = {k: v for k, v in arguments.items() if v is not None or k not in Settings.model_fields}
    sources = {name: f"{_PREFIX}{name.upper()}" for name in values.keys() - given.keys()}
    return _validate(Settings, values | given, "setting", sources)


class OptionValues:
    """`plugin.option` arguments and `BEDPLATE_PLUGIN__OPTION` variables, grouped by plugin."""

    def __init__(self, arguments: Mapping[str, Any], *, reads_environment: bool = True) -> None:
        if not isinstance(arguments, Mapping):
            raise SettingsError("`options` takes a dict, such as {'plugin.option': 1}.")
        self._values: dict[str, dict[str, Any]] = {}
        self._sources: dict[str, dict[str, str]] = {}
        for name, value in _variables(reads_environment).items():
            plugin, _, option = name.partition("__")
            if plugin and option:
                self._values.setdefault(plugin, {})[option] = value
                self._sources.setdefault(plugin, {})[option] = f"{_PREFIX}{name.upper()}"
        for key, value in arguments.items():
            plugin, _, option = str(key).rpartition(".")
            if not plugin or not option:
                raise SettingsError(f"Write the option {key!r} with its plugin: `plugin.option`.")
            plugin, option = _as_in_variables(plugin), option.replace("-", "_")
            self._values.setdefault(plugin, {})[option] = value
            self._sources.setdefault(plugin, {}).pop(option, None)

    def addresses(self, plugin_name: str) -> bool:
        """Whether any option was given for this plugin."""
        return _as_in_variables(plugin_name) in self._values

    def check_per_load(self, present: Mapping[str, Options]) -> None:
        allowed = {_as_in_variables(name): each.per_load for name, each in present.items()}
        for plugin, values in self._values.items():
            for option in sorted(values.keys() - set(allowed.get(plugin, ()))):
                raise SettingsError(
                    f"A load cannot set the option {plugin}.{option}. Give it to a new engine."
                )

    def validate(self, plugins: Sequence[Plugin]) -> dict[str, Options]:
        """Return the typed options of each plugin that has some `per_load`, or was given any."""
        kinds = {p.name: p.manifest.options for p in plugins if p.manifest.options and not p.error}
        names = {_as_in_variables(name): name for name in kinds}
        unasked: dict[str, Any] = {key: {} for key, name in names.items() if kinds[name].per_load}
        typed = {}
        for key, values in (unasked | self._values).items():
            sources = self._sources.get(key, {})
            if key not in names:
                origin = f" in {', '.join(sources.values())}" if sources else ""
                raise SettingsError(
                    f"Options were given for {key!r}{origin}, but no active plugin of that name "
                    f"takes any. {suggest(key, kinds)}"
                )
            name = names[key]
            typed[name] = _validate(kinds[name], values, "option", sources, prefix=f"{name}.")
        return typed


def options_of_load(
    present: Mapping[str, Options], plugins: Sequence[Plugin], given: Mapping[str, Any]
) -> dict[str, Options]:
    """Return `present`, with the values that a load gives in place of its own."""
    values = OptionValues(given, reads_environment=False)
    values.check_per_load(present)
    changed = dict(present)
    for name, fresh in values.validate([p for p in plugins if values.addresses(p.name)]).items():
        changes = {option: getattr(fresh, option) for option in fresh.model_fields_set}
        changed[name] = present[name].model_copy(update=changes)
    return changed


def _as_in_variables(plugin_name: str) -> str:
    """Spell a plugin's name as a variable does: without hyphens, dots or case."""
    return plugin_name.lower().replace("-", "_").replace(".", "_")


def _variables(are_read: bool) -> dict[str, str]:
    return {
        name.removeprefix(_PREFIX).lower(): value.strip()
        for name, value in os.environ.items()
        if are_read and name.startswith(_PREFIX) and value.strip()
    }


def _validate(
    kind: type[ModelT],
    values: Mapping[str, Any],
    noun: str,
    sources: Mapping[str, str],
    prefix: str = "",
) -> ModelT:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        message, field = explain(error, kind, noun, prefix)
        if field is not None and field in sources:
            message += f" It comes from {sources[field]}."
        raise SettingsError(message) from None
