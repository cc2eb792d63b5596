"""Reads the input file's lines, and detects changes to the file during the run."""

from __future__ import annotations

import codecs
import hashlib
import io
import itertools
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TextIO

from bedplate import SettingsError
from bedplate_server.api.bodies import MAX_BODY_BYTES

_BLOCK_BYTES = 1 << 20
# Latin-1 keeps the bytes as they are, so a line that is not UTF-8 spoils no other.
_ENCODING = "latin-1"


@dataclass(frozen=True)
class Line:
    """A non-blank line of the input. `number` counts all lines from 1, as an editor does."""

    number: int
    index: int
    """How many non-blank lines come before this one."""
    data: bytes
    """The line without a byte-order mark or surrounding space, truncated if it is too long."""
    is_too_long: bool

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


def _read_lines(file: TextIO) -> Iterator[Line]:
    """Yield the lines that are not blank, from a file that was opened as Latin-1."""
    number, indices = 0, itertools.count()
    while text := file.readline(MAX_BODY_BYTES + 1):
        number += 1
        rest = text
        while rest and not rest.endswith("\n"):
            rest = file.readline(MAX_BODY_BYTES)
        is_too_long = len(text.removesuffix("\n")) > MAX_BODY_BYTES
        data = text.encode("latin-1").removeprefix(codecs.BOM_UTF8).strip()
        if data or is_too_long:
            yield Line(number, next(indices), data, is_too_long)


class InputFile:
    """A batch's input: the lines that a file had when opened, or a pipe's lines as they come."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb", buffering=0)
        self._status = os.fstat(self._file.fileno())
        self._size = self._status.st_size
        self._is_regular = stat.S_ISREG(self._status.st_mode)
        self._digests: dict[int, bytes] = {}  # by the block's offset, as it was first read

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def count_lines(self) -> int | None:
        """Count the non-blank lines. Returns None for a pipe, which can be read only once."""
        return sum(1 for _ in self.lines()) if self._is_regular else None

    def lines(self) -> Iterator[Line]:
        descriptor = self._file.fileno()
        if self._is_regular:
            blocks = self._blocks(descriptor)
        else:
            blocks = iter(lambda: os.read(descriptor, io.DEFAULT_BUFFER_SIZE), b"")
        with io.TextIOWrapper(io.BufferedReader(_BlockReader(blocks)), _ENCODING) as text:
            yield from _read_lines(text)

    def check(self) -> None:
        """Raise if the file was truncated, rewritten or replaced. Cheap while it is unchanged."""
        if not self._is_regular:
            return
        before, now = self._status, self._stat()
        # Rereading a growing file after each append would be too slow, and its blocks are checked
        # anyway as lines are read.
        has_grown = now.st_ino == before.st_ino and now.st_size > before.st_size
        if not has_grown and _stamp(now) != _stamp(before):
            self._compare()
        self._status = now

    def check_at_end(self) -> None:
        """Raise unless the file still holds exactly the lines that were run."""
        if not self._is_regular:
            return
        self._compare()
        if self._stat().st_size > self._size:
            raise SettingsError(
                f"The input {self.path} changed during the run: more was added at its end. "
                "Answer that with --resume."
            )

    def _stat(self) -> os.stat_result:
        try:
            return self.path.stat()
        except FileNotFoundError:
            raise self._changed() from None

    def _compare(self) -> None:
        """Check every block. Reopens the path, since an editor saves by replacing the file."""
        self._stat()
        with self.path.open("rb") as file:
            for _ in self._blocks(file.fileno()):
                pass

    def _blocks(self, descriptor: int) -> Iterator[bytes]:
        """Yield the file's blocks, and raise if one differs from when it was first read."""
        for offset in range(0, self._size, _BLOCK_BYTES):
            size = min(_BLOCK_BYTES, self._size - offset)
            block = os.pread(descriptor, size, offset)
            digest = hashlib.sha256(block).digest()
            if len(block) != size or digest != self._digests.setdefault(offset, digest):
                raise self._changed()
            yield block

    def _changed(self) -> SettingsError:
        return SettingsError(
            f"The input {self.path} changed during the run. The records so far answer it as it "
            "was. If those lines are still there, or once you put them back, go on with --resume."
        )


class _BlockReader(io.RawIOBase):
    """A file that is read from an iterator of blocks."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._block = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._block.readinto(buffer):
            return size
        self._block = io.BytesIO(next(self._blocks, b""))
        return self._block.readinto(buffer)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
