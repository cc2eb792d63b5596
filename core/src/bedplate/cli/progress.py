"""One line on the terminal that says what start-up is doing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console

from bedplate.cli.terminal import printable
from bedplate.plugin import Progress

# Shown between tasks, as while torch is imported.
_WAITING = "Starting"


@contextmanager
def showing_progress() -> Iterator[Progress]:
    """The line is erased at the end. Meanwhile, whatever goes to stderr appears above it."""
    display = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeRemainingColumn(compact=True),
        console=Console(stderr=True, soft_wrap=True),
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
