"""Merges flags, a config file and the environment into what a server and each model get."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import typer
from pydantic import ValidationError

from bedplate import SettingsError
from bedplate.cli import EngineFlags
from bedplate.plugin import Settings
from bedplate_server.config.file import invalid, read_config
from bedplate_server.config.options import ConfigFile, EngineTable, ModelTable, ServerOptions
from bedplate_server.config.syntax import Document

# These settings name plugins, whose options only the models that use them can take.
_NAMING = ("device", "speculative", "kv_connector", "executor")


@dataclass(frozen=True, kw_only=True)
class ModelEntry:
    """One model to serve."""

    source: str
    names: Sequence[str]
    has_given_names: bool
    own: EngineFlags
    """What was given for this model."""
    shared: EngineFlags
    """What was given once for several. Where it applies, it replaces what `own` has."""
    is_lazy: bool
    idle_sleep_s: float | None
    explain: Callable[[str], str] = str
    """Adds the config file's line to an engine's message about one of its options."""


def combine(*layers: EngineFlags) -> EngineFlags:
    """Return the arguments of all, where a later layer wins."""
    return EngineFlags(
        settings={key: value for each in layers for key, value in each.settings.items()},
        options={key: value for each in layers for key, value in each.options.items()},
        adapters={key: value for each in layers for key, value in each.adapters.items()},
    )


def configure(
    sources: Sequence[str],
    names: Sequence[str],
    path: Path | None,
    typed: Mapping[str, Any],
    flags: EngineFlags,
) -> tuple[ServerOptions, list[ModelEntry]]:
    """`typed` has the fields of `ServerOptions` that were given as flags, which beat the file."""
    document = Document(path) if path else None
    file = read_config(document) if document else ConfigFile()
    options = _server_options(file, typed)
    tables = [_table_for(source, file) for source in sources] or file.models
    if not tables:
        raise SettingsError("There is no model to serve. Give a MODEL, or a config with `models`.")
    if len(tables) > 1 and len(names) not in (0, len(tables)):
        raise SettingsError(
            f"There are {len(tables)} models and {len(names)} of --served-model-name. Give one for "
            "each, in order, or use --config."
        )
    common = _flags_of(file)
    if len(tables) > 1:
        common = combine(_take_variables(), common)
        _check_settings(combine(common, flags).settings)
    named = {_flags_of(each).settings.get(key) for each in tables for key in _NAMING}
    entries = []
    for index, table in enumerate(tables):
        own = _flags_of(table)
        if len(tables) == 1:
            given, own, shared = names, combine(common, own, flags), combine()
        else:
            given, shared = names[index : index + 1], _shared(common, own, flags, named)
        own_options = table.model_dump(include={"lazy", "idle_sleep"}, exclude_none=True)
        behaviour = options.model_copy(
            update={k: v for k, v in own_options.items() if k not in typed}
        )
        entries.append(
            ModelEntry(
                source=table.model,
                names=given or table.names or [table.model],
                has_given_names=bool(given) or table.names not in ([], [table.model]),
                own=own,
                shared=shared,
                is_lazy=behaviour.lazy,
                idle_sleep_s=behaviour.idle_sleep,
                explain=partial(_explain, document, file, table) if document else str,
            )
        )
    _check_names(entries, flags)
    return options, entries


def _server_options(file: ConfigFile, typed: Mapping[str, Any]) -> ServerOptions:
    try:
        return ServerOptions(**{**file.model_dump(include={*ServerOptions.model_fields}), **typed})
    except ValidationError as error:
        first = error.errors()[0]
        flag = f"--{first['loc'][0]}".replace("_", "-")
        raise typer.BadParameter(first["msg"], param_hint=flag) from None


def _check_settings(settings: Mapping[str, Any]) -> None:
    """Refuse a malformed value now. Later it would pass for one that suits no model."""
    try:
        Settings.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        raise SettingsError(invalid(f"setting {first['loc'][0]}", first)) from None


def _table_for(source: str, file: ConfigFile) -> ModelTable:
    """Return the file's entry for a MODEL, if it has one."""
    if not source:
        raise SettingsError("MODEL is empty. Give a name on the hub, a folder or a file.")
    known = (each for each in file.models if source in (each.model, *each.names))
    return next(known, None) or ModelTable.model_construct(model=source)


def _flags_of(table: EngineTable) -> EngineFlags:
    return EngineFlags(
        settings={name: getattr(table.settings, name) for name in table.settings.model_fields_set},
        options=table.options,
        adapters=table.adapters if isinstance(table, ModelTable) else {},
    )


def _take_variables() -> EngineFlags:
    """Remove the settings from the environment, from which every engine would take them all."""
    found = {x: os.environ.pop(f"BEDPLATE_{x.upper()}", "").strip() for x in Settings.model_fields}
    return EngineFlags(settings={name: text for name, text in found.items() if text}, options={})


def _shared(
    common: EngineFlags, own: EngineFlags, flags: EngineFlags, named: set[Any]
) -> EngineFlags:
    """Return what one model may get of the shared arguments. `named` has any model's plugins."""
    kept = EngineFlags(
        settings={key: value for key, value in common.settings.items() if key not in own.settings},
        options={key: value for key, value in common.options.items() if key not in own.options},
    )
    shared = combine(kept, flags)
    foreign = named - {combine(own, shared).settings.get(key) for key in _NAMING} - {"cpu"}
    options = {k: v for k, v in shared.options.items() if k.rpartition(".")[0] not in foreign}
    return EngineFlags(settings=shared.settings, options=options, adapters=shared.adapters)


def _check_names(entries: Sequence[ModelEntry], flags: EngineFlags) -> None:
    names = [name for each in entries for name in (*dict.fromkeys(each.names), *each.own.adapters)]
    for name, count in Counter([*names, *(flags.adapters if len(entries) > 1 else ())]).items():
        if count > 1:
            raise SettingsError(
                f"{name!r} is a name of the model. Give the adapter another."
                if len(entries) == 1
                else f"Two models or adapters are called {name!r}. Give each a name of its own."
            )


def _explain(document: Document, file: ConfigFile, table: ModelTable, message: str) -> str:
    """Only its plugin knows an option's name, so a misspelt one shows when the model starts."""
    homes: list[tuple[tuple[str | int, ...], EngineTable]] = [((), file)]
    if table in file.models:
        homes.insert(0, (("models", file.models.index(table)), table))
    for at, each in homes:
        for key in each.options:
            plugin, _, option = key.rpartition(".")
            if f"option {key}=" in message or repr(key) in message or f"for {plugin!r}" in message:
                values = document.values[at[0]][at[1]] if at else document.values
                keys = [key] if key in values["options"] else [plugin, option]
                return f"{document.place([*at, 'options', *keys])}: {message}"
    return message
