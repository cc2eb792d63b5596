"""How a check fails, and how its end becomes a result."""

from __future__ import annotations

import gc
import pkgutil
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from bedplate.plugin import BedplateError
from bedplate_testing.kit.catalog import Check
from bedplate_testing.kit.installed import package_of
from bedplate_testing.kit.report import Failure, Result

if TYPE_CHECKING:
    from bedplate_testing.kit.lab import Lab


class CheckError(Exception):
    """A broken promise. Give `where` if it is narrower than the check's own."""

    def __init__(self, expected: str, happened: str, where: str | None = None) -> None:
        super().__init__(expected, happened)
        self.expected, self.happened, self.where = expected, happened, where


@contextmanager
def expecting(expected: str, where: str | None = None) -> Iterator[None]:
    """Say what was being tried, should the plugin raise."""
    try:
        yield
    except CheckError:
        raise
    except Exception as error:
        summary = f"{error}" if isinstance(error, BedplateError) else f"It raised {error!r}."
        raise CheckError(expected, summary, where) from error


def run_check(check: Check, lab: Lab) -> Result:
    function = pkgutil.resolve_name(f"{__package__}.checks.{check.function}")
    lab.notes.clear()
    failure = None
    try:
        with expecting(f"{check.promise}."):
            function(lab)
    except CheckError as error:
        where = error.where or check.where
        if line := _last_line_in(lab.packages(), error):
            where = f"{line}; {where}"
        trace = "".join(traceback.format_exception(error.__cause__)) if error.__cause__ else ""
        failure = Failure(
            expected=error.expected, happened=error.happened, where=where, trace=trace
        )
    if failure:
        # The next check is not to blame for the engine's state, or for what a traceback held.
        lab.stop()
        gc.collect()
    notes = list(dict.fromkeys(lab.notes))
    return Result(name=check.name, promise=check.promise, failure=failure, notes=notes)


def _last_line_in(packages: set[str], error: BaseException) -> str | None:
    """Return the plugin's line that is nearest to the root cause."""
    found = None
    cause = error.__cause__
    while cause is not None:
        for frame, number in traceback.walk_tb(cause.__traceback__):
            if package_of(frame) in packages:
                found = f"{frame.f_code.co_filename}:{number}"
        cause = cause.__cause__
    return found
