"""The flags that commands share, and `bind`, which adds them to a command's function."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints, overload

import typer
from pydantic import ByteSize
from pydantic.fields import FieldInfo

import bedplate
from bedplate.cli.terminal import show_logs, showing_progress
from bedplate.plugin import SamplingParams, Settings, SettingsError

EngineT = TypeVar("EngineT")

ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A name on the Hugging Face hub, a folder or a file.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


@dataclass(frozen=True, kw_only=True)
class EngineFlags:
    """Annotate a command's parameter with this, and the command gains every engine flag."""

    settings: Mapping[str, Any]
    """The settings that were typed, unchecked, as keywords for `Engine`."""
    options: Mapping[str, str]
    """The plugins' options that `-o` gave, as `Engine` takes them."""
    adapters: Mapping[str, str] = field(default_factory=dict)
    """The paths or hub names that `--adapter` gave, by the adapters' names."""

    @overload
    def start(self, model: str | os.PathLike[str]) -> bedplate.Engine: ...

    @overload
    def start(self, model: str | os.PathLike[str], kind: Callable[..., EngineT]) -> EngineT: ...

    def start(self, model: str | os.PathLike[str], kind: Callable[..., Any] | None = None) -> Any:
        """Return an `Engine`, or a `kind` such as `AsyncEngine`. A terminal shows the progress."""
        # A vendor's SDK prints as it starts, and stdout is for the result alone.
        with showing_progress() as progress, redirect_stdout(sys.stderr):
            make = kind or bedplate.Engine
            given = {**self.settings, "adapters": self.adapters} if self.adapters else self.settings
            return make(model, options=self.options, progress=progress, **given)

    def with_defaults(self, **settings: object) -> EngineFlags:
        """Return the flags with these settings added, except where the user typed their own."""
        return replace(self, settings={**settings, **self.settings})


@dataclass(frozen=True)
class Flag:
    """One shared flag."""

    name: str
    kind: Any
    """The type that typer converts to."""
    help: str
    metavar: str | None = None
    short: str | None = None
    is_counted: bool = False

    @property
    def spellings(self) -> list[str]:
        words = self.name.replace("_", "-")
        long = f"--{words}/--no-{words}" if self.kind is bool else f"--{words}"
        return [self.short, long] if self.short else [long]


@dataclass(frozen=True)
class FlagGroup:
    """Flags that reach a command as one argument."""

    flags: Sequence[Flag]
    combine: Callable[[dict[str, Any]], object]
    """Builds that argument from the values of the flags that were typed, by name."""


SAMPLING_FLAGS = FlagGroup(
    [
        Flag("max_tokens", int, "Most tokens in an answer. Default: until the context ends.", "N"),
        Flag("min_tokens", int, "Fewest tokens in an answer.", "N"),
        Flag("thinking_token_budget", int, "Most tokens of reasoning before an answer.", "N"),
        Flag("temperature", float, "0 takes the likeliest token. Default: the model's, or 1.", "T"),
        Flag("top_k", int, "Choose among this many likeliest tokens.", "N"),
        Flag("top_p", float, "Choose among the likeliest tokens that make up this share.", "P"),
        Flag("min_p", float, "Drop tokens less likely than this share of the likeliest.", "P"),
        Flag("repetition_penalty", float, "Above 1 discourages tokens seen before.", "X"),
        Flag("presence_penalty", float, "Subtracted from tokens that the answer has.", "X"),
        Flag("frequency_penalty", float, "The same, for each time that it has them.", "X"),
        Flag("stop", list[str], "End the answer before this text. Repeat it for several.", "TEXT"),
        Flag("ignore_eos", bool, "Go on past the model's end token."),
    ],
    lambda typed: SamplingParams(**typed),
)

_METAVARS: dict[object, str] = {ByteSize: "SIZE", int: "N", float: "X", Path: "DIR"}
_OPTION = Flag(
    "option",
    list[str],
    "A plugin's own option. Repeat it for several.",
    metavar="PLUGIN.OPTION=VALUE",
    short="-o",
)
_ADAPTER = Flag(
    "adapter", list[str], "A LoRA adapter's folder or hub name. Repeat it for several.", "NAME=PATH"
)


def _flag_for(name: str, field: FieldInfo) -> Flag:
    """Return a setting's flag. Its value stays text, for `Settings` to validate."""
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


def _engine_flags(typed: dict[str, Any]) -> EngineFlags:
    options = dict(map(_split_option, typed.pop(_OPTION.name, ())))
    adapters = _name_adapters(typed.pop(_ADAPTER.name, ()))
    settings = {k: ",".join(v) if isinstance(v, list) else v for k, v in typed.items()}
    return EngineFlags(settings=settings, options=options, adapters=adapters)


def _name_adapters(texts: Sequence[str]) -> dict[str, str]:
    """Split each `name=path`. A path by itself is its own name."""
    adapters: dict[str, str] = {}
    for text in texts:
        # Trainers put such as `lr=0.1` in their folders' names.
        name, path = (text, text) if os.path.exists(text) or "=" not in text else text.split("=", 1)  # noqa: PTH110
        if adapters.setdefault(name, path) != path:
            raise SettingsError(f"Two adapters are named {name!r}. Rename one.")
    return adapters


def _split_option(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise SettingsError(f"The option {text!r} has no value. Write it as plugin.option=value.")
    return name.strip(), value


_SETTINGS_FLAGS = FlagGroup(
    [*(_flag_for(*each) for each in Settings.model_fields.items()), _ADAPTER, _OPTION],
    _engine_flags,
)
_VERBOSE = Flag(
    "verbose", int, "Log more. Twice adds tracebacks.", metavar="", short="-v", is_counted=True
)
_LOG_FLAGS = FlagGroup([_VERBOSE], lambda typed: show_logs(typed.get(_VERBOSE.name, 0)))
_GROUPS: dict[type, FlagGroup] = {SamplingParams: SAMPLING_FLAGS, EngineFlags: _SETTINGS_FLAGS}
_LOGS = "_logs"


def bind(function: Callable[..., object]) -> Callable[..., None]:
    """Wrap a command for typer: its `EngineFlags` and `SamplingParams` become flags."""
    hints = get_type_hints(function, include_extras=True)
    own, groups = [], {}
    for name, parameter in inspect.signature(function).parameters.items():
        hint = hints.get(name, parameter.annotation)
        if isinstance(hint, type) and hint in _GROUPS:
            groups[name] = _GROUPS[hint]
        else:
            own.append(parameter.replace(annotation=hint, kind=Parameter.KEYWORD_ONLY))
    groups[_LOGS] = _LOG_FLAGS

    def command(**values: Any) -> None:
        arguments = {parameter.name: values[parameter.name] for parameter in own}
        for name, group in groups.items():
            found = {flag.name: values.get(f"{name}__{flag.name}") for flag in group.flags}
            arguments[name] = group.combine({k: v for k, v in found.items() if v is not None})
        del arguments[_LOGS]
        function(**arguments)

    _declare(command, own)
    taken = _spellings_in(command)
    shared = [each for name, group in groups.items() for each in _expand(name, group, taken)]
    _declare(command, [*own, *shared])
    command.__doc__ = function.__doc__
    return command


def _declare(function: Any, parameters: Sequence[Parameter]) -> None:
    function.__signature__ = inspect.Signature(parameters)
    function.__annotations__ = {
        each.name: each.annotation for each in parameters if each.annotation is not Parameter.empty
    }


def _spellings_in(function: Callable[..., None]) -> set[str]:
    app = typer.Typer(add_completion=False)
    app.command()(function)
    return {spelling for each in typer.main.get_command(app).params for spelling in each.opts}


def _expand(name: str, group: FlagGroup, taken: Collection[str]) -> Iterator[Parameter]:
    """Yield a group's parameters. A command's own flags win, so a new setting breaks no add-on."""
    for flag in group.flags:
        if free := [each for each in flag.spellings if each.partition("/")[0] not in taken]:
            option = typer.Option(
                *free,
                help=flag.help,
                metavar=flag.metavar,
                count=flag.is_counted,
                show_default=False,
            )
            yield Parameter(
                f"{name}__{flag.name}",
                Parameter.KEYWORD_ONLY,
                default=0 if flag.is_counted else None,
                annotation=Annotated[flag.kind | None, option],
            )
