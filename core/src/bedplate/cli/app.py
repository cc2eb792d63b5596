"""Finds the commands, built in or added by other packages, and runs the one that was typed."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, NamedTuple

import typer
from importlib_metadata import EntryPoint, distribution, entry_points
from loguru import logger

import bedplate
from bedplate.cli.flags import bind
from bedplate.cli.process import importing
from bedplate.cli.terminal import note, show_logs, write
from bedplate.plugin import BedplateError, PluginError


class Command(NamedTuple):
    """A command's line in `--help`, and a function that imports the command."""

    summary: str
    load: Callable[[], Callable[..., None]]


_CORE = "bedplate-core"
# An entry point has no room for a summary, and `--help` imports no command to read its docstring.
_BUILT_IN = {
    "run": "Answer one prompt.",
    "chat": "Talk with a model.",
    "embed": "Turn texts into vectors.",
    "plan": "Show how a model is set up, and its memory.",
    "bench": "Measure a model's speed on this machine.",
    "save": "Save a model as the device packs it.",
    "plugins": "List the installed plugins.",
}


def execute(arguments: Sequence[str]) -> int | str | None:
    """Run one command line, and return what `sys.exit` should be given."""
    show_logs(verbosity=0)
    try:
        with importing():
            command = typer.main.get_command(_make_app(arguments))
        command.main(list(arguments), prog_name="bedplate")
    except SystemExit as end:
        return end.code
    except (BedplateError, OSError) as error:
        logger.opt(exception=error).debug("The command failed")
        note(f"Error: {error}")
        return 1
    return 0


def _make_app(arguments: Sequence[str]) -> typer.Typer:
    """Return the typer app. Only the command that was typed is imported."""
    # Plain help keeps long flags whole at 80 columns, reads no text as markup, and needs no rich.
    app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)
    app.callback()(_root)
    # No flag of the root takes a value, so the first word is the command.
    typed = next((word for word in arguments if not word.startswith("-")), None)
    for name, command in find_commands(typed).items():
        function = command.load() if name == typed else _only_listed
        app.command(name, short_help=command.summary)(function)
    return app


def _only_listed() -> None:
    """A placeholder for a command that is only named in `--help` and in suggestions."""


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        write(f"bedplate {bedplate.__version__}\n")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run language models on whatever hardware a plugin supplies."""


def find_commands(typed: str | None = None) -> dict[str, Command]:
    """Return the commands, built-in ones first, without importing them."""
    claims = defaultdict(list)
    # A built-in command has no need to read every distribution's metadata.
    installed = distribution(_CORE).entry_points if typed in _BUILT_IN else entry_points()
    for entry in installed.select(group="bedplate.commands"):
        if entry.name in _BUILT_IN and _providers([entry]) != _CORE:
            logger.warning(
                "The command {!r} of {} is ignored, since a built-in one has that name.",
                entry.name,
                _providers([entry]),
            )
        else:
            claims[entry.name].append(entry)
    added = {
        name: f"Added by {_providers(claims[name])}." for name in sorted({*claims} - {*_BUILT_IN})
    }
    return {
        name: Command(summary, partial(_load, claims[name]))
        for name, summary in (_BUILT_IN | added).items()
        if name in claims
    }


def _load(entries: Sequence[EntryPoint]) -> Callable[..., None]:
    entry, providers = entries[0], _providers(entries)
    if len(entries) > 1:
        raise PluginError(entry.name, f"is a command of {providers}. Uninstall all but one.")
    try:
        function = entry.load()
        if not inspect.isfunction(function):
            raise TypeError(f"it is a {type(function).__name__}, not a function")
        return bind(function)
    except (Exception, SystemExit) as error:
        raise PluginError(
            entry.name,
            f"failed to load its command {entry.value}: {type(error).__name__}: {error}. "
            f"Reinstall or uninstall {providers}.",
        ) from error


def _providers(entries: Sequence[EntryPoint]) -> str:
    return " and ".join(sorted(each.dist.name if each.dist else each.module for each in entries))
