"""Checks a config file's keys and values. An error gives the line, and the nearest known name."""

from __future__ import annotations

import difflib
import os
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from bedplate import SettingsError
from bedplate.plugin import Settings
from bedplate_server.config.options import ConfigFile, ModelTable, ServerOptions
from bedplate_server.config.syntax import Document, expanded

Keys = Sequence[str | int]

_PATHS = {"api_keys_file", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs"}
_PATHS |= {"chat_template", "profile_dir"}
_SECRETS = {"api_key", "ssl_keyfile_password"}
_HOMES: dict[type[BaseModel], str] = {
    Settings: "under `settings`",
    ServerOptions: "at the top of the file, before any table",
    ModelTable: "in one of the `models`",
}


def read_config(document: Document) -> ConfigFile:
    """Return the file's contents. Its relative paths start from its own folder."""
    if not isinstance(document.values, dict):
        raise SettingsError(f"{document.path} has no keys. It should have `models`, at the least.")
    try:
        return ConfigFile.model_validate(_tidy(document, document.values, ()))
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and says more.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    keys = first["loc"]
    name = next(str(key) for key in reversed(keys) if isinstance(key, str))
    if first["type"] == "extra_forbidden":
        problem = f"Unknown key {name[:100]!r}. {_advice(name[:100], keys[:-1])}"
    elif first["type"] == "missing":
        problem = f"Model {int(keys[1]) + 1} lacks the key {name!r}."
    else:
        problem = invalid(name, first)
    raise SettingsError(f"{document.place(keys)}: {problem}")


def invalid(name: str, complaint: Any) -> str:
    """Return one of pydantic's errors as a sentence."""
    is_shapeless = complaint["type"] in ("model_type", "dict_type")
    reason = "it should be a table of keys" if is_shapeless else complaint["msg"]
    reason = reason.removeprefix("Value error, ")
    value = "" if name in _SECRETS else f"={reprlib.repr(complaint['input'])}"
    return f"Invalid {name}{value}: {reason[0].lower()}{reason[1:]}."


def _tidy(document: Document, table: dict[Any, Any], at: Keys) -> dict[str, Any]:
    """Spell the keys as the fields are, drop empty values, and resolve paths."""
    folder = expanded(document.path).absolute().parent
    tidy: dict[str, Any] = {}
    for key, value in table.items():
        name, keys = str(key).replace("-", "_"), (*at, key)
        if name in tidy and value is not None:
            raise SettingsError(f"{document.place(keys)}: {name} is given twice. Remove one.")
        match name, value:
            case _, None if name.startswith(("api_key", "ssl_")):
                # Most often a variable that was never set, which must not open the server.
                raise SettingsError(f"{document.place(keys)}: {name} is empty. Fill or remove it.")
            case _, None:
                continue
            case "models", list() if not at:
                value = [{"model": each} if isinstance(each, str) else each for each in value]
                value = [
                    _tidy(document, each, (*keys, index)) if isinstance(each, dict) else each
                    for index, each in enumerate(value[:257])
                ]
            case "settings", dict() if "settings" not in at:
                value = _tidy(document, value, keys)
            case "options", dict():
                value = {k: _in_folder(folder, v) for k, v in _dotted(value).items()}
            case "adapters", dict():
                value = {adapter: _beside(folder, path) for adapter, path in value.items()}
            case "model", str() if len(at) == 2:
                if table.get("names") is None:  # Requests call it what the file does.
                    tidy["names"] = value
                value = _beside(folder, value)
            case _, str() if name in _PATHS:
                value = folder / expanded(value)
        tidy[name] = value
    return tidy


def _dotted(options: dict[Any, Any]) -> dict[str, Any]:
    """Return `{plugin: {option: value}}`, as TOML reads `plugin.option`, in the engine's form."""
    flat: dict[str, Any] = {}
    for key, value in options.items():
        if isinstance(value, dict) and "." not in str(key):
            flat |= {f"{key}.{option}": each for option, each in value.items()}
        else:
            flat[key] = value
    return {key: value for key, value in flat.items() if value is not None}


def _in_folder(folder: Path, value: Any) -> Any:
    """Only its plugin knows whether an option is a path, unless it starts as one."""
    is_path = isinstance(value, str) and value.startswith(("./", "../", "~/"))
    return _beside(folder, value) if is_path else value


def _beside(folder: Path, name: Any) -> Any:
    """Return a model's or an adapter's path, unless it is a name on the hub."""
    if not isinstance(name, str) or not name:
        return name
    path = folder / expanded(name)
    return str(path) if name.startswith((".", "~")) or os.path.exists(path) else name  # noqa: PTH110


def _advice(name: str, parents: Keys) -> str:
    own: type[BaseModel] = ConfigFile
    if parents:
        own = Settings if parents[-1] == "settings" else ModelTable
    for kind, home in _HOMES.items():
        if name in kind.model_fields:
            return f"It belongs {home}."
    if nearest := difflib.get_close_matches(name, own.model_fields, n=1):
        return f"Did you mean {nearest[0]!r}?"
    for kind, home in _HOMES.items():
        if nearest := difflib.get_close_matches(name, kind.model_fields, n=1):
            return f"Did you mean {nearest[0]!r}, which belongs {home}?"
    return f"Choose from: {', '.join(sorted(own.model_fields))}."
