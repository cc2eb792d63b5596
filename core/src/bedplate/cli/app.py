"""From a command line to an exit status."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import typer
from loguru import logger

import bedplate
from bedplate.cli import interrupts
from bedplate.cli.catalog import BUILT_IN, Command, find_add_ons
from bedplate.cli.logs import show_logs
from bedplate.cli.terminal import note, write
from bedplate.plugin import BedplateError


def execute(arguments: Sequence[str]) -> int | str | None:
    """Run one command line, and return what `sys.exit` should be given."""
    show_logs(verbosity=0)
    try:
        with interrupts.importing():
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
    """Import only the command that was typed."""
    # Plain help keeps long flags whole at 80 columns, reads no text as markup, and needs no rich.
    app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)
    app.callback()(_root)
    # No flag of the root takes a value, so the first word is the command.
    typed = next((word for word in arguments if not word.startswith("-")), None)
    commands: dict[str, Command] = {**BUILT_IN}
    if typed not in BUILT_IN:
        commands |= find_add_ons()
    for name, command in commands.items():
        function = command.load() if name == typed else _only_listed
        app.command(name, short_help=command.summary)(function)
    return app


def _only_listed() -> None:
    """Stands for a command in `--help` and in suggestions."""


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
