"""Giving a command's function the shared flags that its annotations ask for."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from inspect import Parameter
from typing import Annotated, Any, get_type_hints

import typer

from bedplate.cli.engine_flags import EngineFlags
from bedplate.cli.flags import FlagGroup
from bedplate.cli.logs import LOG_FLAGS
from bedplate.cli.sampling_flags import SAMPLING_FLAGS
from bedplate.cli.settings_flags import SETTINGS_FLAGS
from bedplate.plugin import SamplingParams

_GROUPS: dict[type, FlagGroup] = {SamplingParams: SAMPLING_FLAGS, EngineFlags: SETTINGS_FLAGS}
_LOGS = "_logs"


def bind(function: Callable[..., object]) -> Callable[..., None]:
    """Return the function for typer, in which each group's parameter has become its flags."""
    hints = get_type_hints(function, include_extras=True)
    own, groups = [], {}
    for name, parameter in inspect.signature(function).parameters.items():
        hint = hints.get(name, parameter.annotation)
        if isinstance(hint, type) and hint in _GROUPS:
            groups[name] = _GROUPS[hint]
        else:
            own.append(parameter.replace(annotation=hint, kind=Parameter.KEYWORD_ONLY))
    groups[_LOGS] = LOG_FLAGS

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
    """A command's own spellings win, so a new setting breaks no add-on."""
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
