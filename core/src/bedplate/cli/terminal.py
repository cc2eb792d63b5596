"""Text in and out. Results go to stdout; notes, logs and progress go to stderr."""

from __future__ import annotations

import json
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import typer
from loguru import logger

from bedplate.plugin import Progress, RequestError

if TYPE_CHECKING:
    from loguru import Message

_CONTROLS = [*range(0x09), *range(0x0B, 0x20), *range(0x7F, 0xA0)]
_HARMLESS = {code: f"\\x{code:02x}" for code in _CONTROLS} | {ord("\r"): ""}
_LEVELS = ("WARNING", "INFO", "DEBUG")
_WAITING = "Starting"  # shown between tasks, as while torch is imported


def printable(text: str) -> str:
    """Escape the control characters that a terminal would obey, except tabs and newlines."""
    return text.translate(_HARMLESS)


def write(text: str) -> None:
    """Write to stdout: exactly to a pipe or a file, and escaped to a terminal."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def write_json(value: object) -> None:
    """Write a line of JSON to stdout."""
    write(json.dumps(value, allow_nan=False) + "\n")


def note(message: str) -> None:
    """Write a line to stderr."""
    print(printable(message), file=sys.stderr, flush=True)


def read_lines() -> Iterator[str]:
    """Yield the lines of stdin, without a byte-order mark, and with any line ending as `\\n`."""
    try:
        yield from typer.get_text_stream("stdin", encoding="utf-8-sig", errors="strict")
    except UnicodeDecodeError as error:
        raise RequestError(
            f"The text on stdin is not UTF-8 (byte {error.object[error.start]:#04x}: "
            f"{error.reason}). Save it as UTF-8, or convert it with iconv."
        ) from None


def show_logs(verbosity: int) -> None:
    """Send the engine's log to stderr: warnings, and more for each `-v`."""
    level = _LEVELS[min(verbosity, len(_LEVELS) - 1)]

    def show(message: Message) -> None:
        record = message.record
        note(f"{record['level'].name.capitalize()}: {record['message']}")
        if level == "DEBUG" and (exception := record["exception"]):
            note("".join(traceback.format_exception(*exception)).rstrip())

    logger.remove()
    logger.add(show, level=level, format=lambda record: "", backtrace=False, diagnose=False)
    logger.enable("bedplate")


@contextmanager
def showing_progress() -> Iterator[Progress | None]:
    """Yield a callback that draws a progress bar, or None if stderr is not a terminal.

    The bar is erased at the end. Meanwhile, whatever goes to stderr appears above it.
    """
    if not sys.stderr.isatty():
        yield None
        return
    import rich.console
    import rich.progress

    display = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeRemainingColumn(compact=True),
        console=rich.console.Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=False,
    )
    line, shown = display.add_task(_WAITING, total=None), _WAITING

    def report(task: str, done: int, total: int) -> None:
        nonlocal line, shown
        wanted, size = (task, total) if done < total else (_WAITING, None)
        if wanted != shown:
            display.remove_task(line)
            line, shown = display.add_task(printable(wanted), total=size, completed=done), wanted
        elif size:
            display.update(line, completed=done, total=size)

    with display:
        yield report
