"""The `bedplate` command. Only the names exported here are public."""

import pkgutil
from typing import TYPE_CHECKING

from bedplate.cli.process import main

__all__ = ["EngineFlags", "ModelChecksum", "main"]

# These load on first use, so that `main` handles Ctrl-C before any slow import begins.
_HOMES = {"EngineFlags": "bedplate.cli.flags", "ModelChecksum": "bedplate"}

if TYPE_CHECKING:
    from bedplate import ModelChecksum
    from bedplate.cli.flags import EngineFlags
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"{_HOMES[name]}:{name}")
