"""How a command gets its engine. The script imports this first of all, so it imports little."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, overload

import bedplate

if TYPE_CHECKING:
    from bedplate import Engine
    from bedplate.plugin import Progress

EngineT = TypeVar("EngineT")


@dataclass(frozen=True, kw_only=True)
class EngineFlags:
    """Annotate a command's parameter with this, and the command gains every engine flag."""

    settings: Mapping[str, Any]
    """Those that were typed, unchecked, as keywords for `Engine`."""
    options: Mapping[str, str]
    """What `-o` gave, as `Engine` takes it."""

    @overload
    def start(self, model: str | os.PathLike[str]) -> Engine: ...

    @overload
    def start(self, model: str | os.PathLike[str], kind: Callable[..., EngineT]) -> EngineT: ...

    def start(self, model: str | os.PathLike[str], kind: Callable[..., Any] | None = None) -> Any:
        """Return an `Engine`, or a `kind` such as `AsyncEngine`. A terminal shows the progress."""
        # A vendor's SDK prints as it starts, and stdout is for the result alone.
        with terminal_progress() as progress, redirect_stdout(sys.stderr):
            make = kind or bedplate.Engine
            return make(model, options=self.options, progress=progress, **self.settings)


def terminal_progress() -> AbstractContextManager[Progress | None]:
    if not sys.stderr.isatty():
        return nullcontext()
    from bedplate.cli.progress import showing_progress

    return showing_progress()
