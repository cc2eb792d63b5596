"""Flags that several commands share, described as data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Flag:
    name: str
    kind: Any
    """The type that typer converts to."""
    help: str
    metavar: str | None = None
    short: str | None = None
    is_counted: bool = False

    @property
    def spellings(self) -> list[str]:
        words = self.name.replace("_", "-")
        long = f"--{words}/--no-{words}" if self.kind is bool else f"--{words}"
        return [self.short, long] if self.short else [long]


@dataclass(frozen=True)
class FlagGroup:
    """Flags that reach a command as one argument."""

    flags: Sequence[Flag]
    combine: Callable[[dict[str, Any]], object]
    """Makes the argument of the flags that were typed, by name."""
