"""A flag for each field of `Settings`, and `-o` for plugins' options."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import ByteSize
from pydantic.fields import FieldInfo

from bedplate.cli.engine_flags import EngineFlags
from bedplate.cli.flags import Flag, FlagGroup
from bedplate.plugin import Settings, SettingsError

_METAVARS: dict[object, str] = {ByteSize: "SIZE", int: "N", float: "X", Path: "DIR"}

_OPTION = Flag(
    "option",
    list[str],
    "A plugin's own option. Repeat it for several.",
    metavar="PLUGIN.OPTION=VALUE",
    short="-o",
)


def _flag_for(name: str, field: FieldInfo) -> Flag:
    """Values stay text, so that `Settings` alone judges them, as it does the variables."""
    text = field.description or ""
    if field.annotation is bool:
        return Flag(name, bool, f"{text} Default: {'on' if field.default else 'off'}.")
    if name == "profile_steps":
        return Flag(name, str, text, "FIRST,LAST")
    if name == "chat_template":
        return Flag(name, str, text, "FILE")
    if get_origin(field.annotation) is tuple:
        return Flag(name, list[str], f"{text} Repeat it, or use commas.", "NAMES")
    parts = list(_parts_of(field.annotation))
    choices = [str(x) for part in parts if get_origin(part) is Literal for x in get_args(part)]
    if choices:
        text += f" One of {', '.join(choices)}."
    if field.default is not None:
        text += f" Default: {field.default}."
    return Flag(name, str, text, next((_METAVARS[k] for k in _METAVARS if k in parts), "NAME"))


def _parts_of(annotation: object) -> Iterator[object]:
    yield annotation
    for argument in get_args(annotation):
        yield from _parts_of(argument)


def _combine(typed: dict[str, Any]) -> EngineFlags:
    options = dict(map(_split_option, typed.pop(_OPTION.name, ())))
    settings = {k: ",".join(v) if isinstance(v, list) else v for k, v in typed.items()}
    return EngineFlags(settings=settings, options=options)


def _split_option(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise SettingsError(f"The option {text!r} has no value. Write it as plugin.option=value.")
    return name.strip(), value


SETTINGS_FLAGS = FlagGroup(
    [*(_flag_for(name, field) for name, field in Settings.model_fields.items()), _OPTION], _combine
)
