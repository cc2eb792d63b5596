"""Text in and out. Results go to stdout, and everything else to stderr."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator

import typer

from bedplate.plugin import RequestError

_CONTROLS = [*range(0x09), *range(0x0B, 0x20), *range(0x7F, 0xA0)]
_HARMLESS = {code: f"\\x{code:02x}" for code in _CONTROLS} | {ord("\r"): ""}


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey, but for tabs and newlines."""
    return text.translate(_HARMLESS)


def write(text: str) -> None:
    """A pipe or a file gets the text exactly."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def write_json(value: object) -> None:
    write(json.dumps(value, allow_nan=False) + "\n")


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def write_dimmed(text: str) -> None:
    """Write to stderr, faintly if that is a terminal."""
    shown = printable(text)
    if sys.stderr.isatty() and not os.environ.get("NO_COLOR"):
        shown = typer.style(shown, dim=True)
    print(shown, end="", file=sys.stderr, flush=True)


def read_lines() -> Iterator[str]:
    """Yield the lines of stdin, without a byte-order mark, and with any line ending as `\\n`."""
    try:
        yield from typer.get_text_stream("stdin", encoding="utf-8-sig", errors="strict")
    except UnicodeDecodeError as error:
        raise RequestError(
            f"The text on stdin is not UTF-8 (byte {error.object[error.start]:#04x}: "
            f"{error.reason}). Save it as UTF-8, or convert it with iconv."
        ) from None
