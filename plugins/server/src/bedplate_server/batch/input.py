"""The input file, which must not change while it is being answered."""

from __future__ import annotations

import hashlib
import io
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from bedplate import SettingsError
from bedplate_server.batch.lines import Line, read_lines

_BLOCK_BYTES = 1 << 20
# It keeps the bytes as they are, so a line that is not UTF-8 spoils no other.
_ENCODING = "latin-1"


class InputFile:
    """Gives the lines that a file held when it was opened, or those of a pipe as they come."""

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
        """Return None for a pipe, which can be read only once."""
        return sum(1 for _ in self.lines()) if self._is_regular else None

    def lines(self) -> Iterator[Line]:
        descriptor = self._file.fileno()
        if self._is_regular:
            blocks = self._blocks(descriptor)
        else:
            blocks = iter(lambda: os.read(descriptor, io.DEFAULT_BUFFER_SIZE), b"")
        with io.TextIOWrapper(io.BufferedReader(_BlockReader(blocks)), _ENCODING) as text:
            yield from read_lines(text)

    def check(self) -> None:
        """Raise if the file was cut, rewritten or replaced. It is quick while nothing happens."""
        if not self._is_regular:
            return
        before, now = self._status, self._stat()
        # Reading it all at each append would take too long. Reading its lines checks them anyway.
        has_grown = now.st_ino == before.st_ino and now.st_size > before.st_size
        if not has_grown and _stamp(now) != _stamp(before):
            self._compare()
        self._status = now

    def check_at_end(self) -> None:
        """Raise unless the file is exactly what was answered."""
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
        """Open the path anew, since an editor puts another file in the place of the open one."""
        self._stat()
        with self.path.open("rb") as file:
            for _ in self._blocks(file.fileno()):
                pass

    def _blocks(self, descriptor: int) -> Iterator[bytes]:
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
