"""Titled tables on stdout. No text that passes through here is read as markup."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from bedplate.cli.terminal import printable


class Section(NamedTuple):
    title: str
    body: Table


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def table(rows: Iterable[Sequence[RenderableType]], alignment: str) -> Table:
    """`alignment` has `<` or `>` for each column. Long cells wrap, and nothing is cut off."""
    grid = Table.grid(padding=(0, 2))
    for mark in alignment:
        grid.add_column(justify="left" if mark == "<" else "right", overflow="fold")
    for row in rows:
        grid.add_row(*(plain(cell) if isinstance(cell, str) else cell for cell in row))
    return grid


def print_report(sections: Iterable[Section]) -> None:
    """Sections without rows are left out."""
    console = Console()
    with console.capture() as capture:
        for title, body in sections:
            if body.row_count:
                console.print(plain(title, "bold"), Padding.indent(body, 2))
                console.print()
    # rich pads every row to the table's width.
    print(*map(str.rstrip, capture.get().rstrip().splitlines()), sep="\n", flush=True)
