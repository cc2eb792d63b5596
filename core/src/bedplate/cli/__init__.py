"""The `bedplate` command, and what a command needs. Only the names exported here are public."""

import pkgutil
from typing import TYPE_CHECKING

from bedplate.cli.process import main, raise_on_first_interrupt

__all__ = [
    "AsJson",
    "EngineFlags",
    "ModelName",
    "main",
    "note",
    "printable",
    "raise_on_first_interrupt",
    "read_lines",
    "showing_progress",
    "write",
    "write_json",
]

# These load on first use, so that `main` handles Ctrl-C before any slow import begins.
_HOMES = {
    **dict.fromkeys(__all__, "bedplate.cli.terminal"),
    **dict.fromkeys(["AsJson", "EngineFlags", "ModelName"], "bedplate.cli.flags"),
}

if TYPE_CHECKING:
    from bedplate.cli.flags import AsJson, EngineFlags, ModelName
    from bedplate.cli.terminal import (
        note,
        printable,
        read_lines,
        showing_progress,
        write,
        write_json,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"{_HOMES[name]}:{name}")
