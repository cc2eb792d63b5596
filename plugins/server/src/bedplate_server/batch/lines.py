"""Cutting the input into lines."""

from __future__ import annotations

import codecs
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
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


def read_lines(file: TextIO) -> Iterator[Line]:
    """Yield the lines that are not blank, from a file that was opened as Latin-1."""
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
