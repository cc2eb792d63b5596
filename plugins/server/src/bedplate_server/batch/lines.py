"""The input file, a line at a time."""

from __future__ import annotations

import codecs
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TextIO

from bedplate_server.api.bodies import MOST_BODY_BYTES


@dataclass(frozen=True)
class Line:
    number: int
    place: int
    """How many lines that are not blank come before it."""
    data: bytes
    """Without a byte-order mark or the space around it, and cut if it is too long."""
    is_too_long: bool

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


def open_input(path: Path) -> TextIO:
    # Latin-1 keeps the bytes as they are, so a line that is not UTF-8 spoils no other.
    return path.open(encoding="latin-1")


def read_lines(file: TextIO) -> Iterator[Line]:
    """Yield those that are not blank."""
    number, places = 0, itertools.count()
    while text := file.readline(MOST_BODY_BYTES + 1):
        number += 1
        rest = text
        while rest and not rest.endswith("\n"):
            rest = file.readline(MOST_BODY_BYTES)
        is_too_long = len(text.removesuffix("\n")) > MOST_BODY_BYTES
        data = text.encode("latin-1").removeprefix(codecs.BOM_UTF8).strip()
        if data or is_too_long:
            yield Line(number, next(places), data, is_too_long)


def count_lines(file: TextIO) -> int | None:
    """Return None for a pipe, which can be read only once."""
    if not file.seekable():
        return None
    count = sum(1 for _ in read_lines(file))
    file.seek(0)
    return count
