"""The engine's log, on stderr."""

from __future__ import annotations

import traceback
from typing import TYPE_CHECKING

from loguru import logger

from bedplate.cli.flags import Flag, FlagGroup
from bedplate.cli.terminal import note

if TYPE_CHECKING:
    from loguru import Message

_LEVELS = ("WARNING", "INFO", "DEBUG")


def show_logs(verbosity: int) -> None:
    level = _LEVELS[min(verbosity, len(_LEVELS) - 1)]

    def show(message: Message) -> None:
        record = message.record
        note(f"{record['level'].name.capitalize()}: {record['message']}")
        if level == "DEBUG" and (exception := record["exception"]):
            note("".join(traceback.format_exception(*exception)).rstrip())

    logger.remove()
    logger.add(show, level=level, format=lambda record: "", backtrace=False, diagnose=False)
    logger.enable("bedplate")


_VERBOSE = Flag(
    "verbose", int, "Log more. Twice adds tracebacks.", metavar="", short="-v", is_counted=True
)
LOG_FLAGS = FlagGroup([_VERBOSE], lambda typed: show_logs(typed.get(_VERBOSE.name, 0)))
