"""Prints titled tables to stdout. No text is read as markup, and rich is imported only to print."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from bedplate.cli import printable

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions
    from rich.measure import Measurement
    from rich.text import Text

    from bedplate import Plan

CORE_DISTRIBUTION = "bedplate-core"
"""Reports list its built-in plugins apart from those that the user installed."""
_BAR_WIDTH = 24


class Styled(NamedTuple):
    """A cell's text, with one of rich's styles."""

    text: str
    style: str


@dataclass(frozen=True)
class Bar:
    """A cell that draws a share. Unlike rich's bars, it works without colour and in ASCII."""

    share: float
    style: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        from rich.text import Text

        width = options.max_width
        full, empty = "#." if options.ascii_only else "█·"
        # Whatever does not read as 0.0% gets a cell.
        filled = max(round(self.share * width), self.share >= 0.0005)
        yield Text.assemble((full * filled, self.style), (empty * (width - filled), "dim"))

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        from rich.measure import Measurement

        return Measurement(1, _BAR_WIDTH)


class Section(NamedTuple):
    """A titled table. Long cells wrap, and nothing is cut off."""

    title: str
    rows: Sequence[Sequence[str | Styled | Bar]]
    alignment: str = "<<"
    """`<` or `>` for each column."""


def print_report(sections: Iterable[Section]) -> None:
    """Print the sections that have rows."""
    from rich.console import Console
    from rich.padding import Padding
    from rich.table import Table
    from rich.text import Text

    def render(cell: str | Styled | Bar) -> Text | Bar:
        if isinstance(cell, Styled):
            return Text(printable(cell.text), cell.style)
        return Text(printable(cell)) if isinstance(cell, str) else cell

    console = Console()
    with console.capture() as capture:
        for title, rows, alignment in sections:
            grid = Table.grid(padding=(0, 2))
            # An empty last column makes rich fold the one before it.
            used = max((at + 1 for row in rows for at, cell in enumerate(row) if cell), default=0)
            for mark in alignment[:used]:
                grid.add_column(justify="left" if mark == "<" else "right", overflow="fold")
            for row in rows:
                grid.add_row(*map(render, row[:used]))
            if rows:
                console.print(render(Styled(title, "bold")), Padding.indent(grid, 2))
                console.print()
    # rich pads every row to the table's width.
    print(*map(str.rstrip, capture.get().rstrip().splitlines()), sep="\n", flush=True)


def device_label(plan: Plan) -> str:
    """Return the device's name, marked if the device is simulated."""
    return f"{plan.device} (simulated)" if plan.config.settings.simulate else plan.device
