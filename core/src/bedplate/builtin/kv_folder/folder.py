"""Files of bounded total size, which many processes read and write. Other files are left alone."""

from __future__ import annotations

import fcntl
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_ENTRY = re.compile(r"[0-9a-f]{64}\.kv")
_LEDGER = ".bedplate-kv-size"
"""It holds the entries' total, or more, so that few writes need a listing. Writers lock it."""
_PARTIAL = ".bedplate-kv-partial"
_LOCK_WAIT_S = 2.0
_SPARE_SHARE = 0.1


class Folder:
    def __init__(self, path: Path, max_bytes: int, *, is_written: bool) -> None:
        self.path = path
        self._max_bytes = max_bytes
        path.mkdir(parents=True, exist_ok=True)
        if is_written:
            self._open_ledger().close()

    def path_of(self, key: str) -> Path:
        return self.path / f"{key}.kv"

    def read(self, key: str, most_bytes: int) -> bytes | None:
        try:
            with self.path_of(key).open("rb") as file:
                return file.read(most_bytes)
        except FileNotFoundError:
            return None

    def redate(self, key: str, date_ns: int) -> bool:
        """Return whether it is there."""
        try:
            os.utime(self.path_of(key), ns=(date_ns, date_ns))
        except FileNotFoundError:
            return False
        except PermissionError:  # It is another user's.
            pass
        return True

    def discard(self, key: str) -> None:
        with suppress(OSError):  # A reader may have no right to.
            self.path_of(key).unlink()

    def write(self, key: str, content: bytes, date_ns: int) -> bool:
        """Return False if there is no room but that of entries with later dates."""
        with self._locked() as ledger:
            noted = ledger.read(32)
            total = int(noted) if noted.isdigit() else self._max_bytes
            if total + len(content) > self._max_bytes:
                total = self._make_room(len(content), date_ns)
            fits = total + len(content) <= self._max_bytes
            # First, so that a writer that is killed leaves it too high rather than too low.
            ledger.seek(0)
            ledger.write(b"%020d" % (total + fits * len(content)))
            ledger.truncate()
            if fits:
                partial = self.path / _PARTIAL
                partial.unlink(missing_ok=True)
                partial.write_bytes(content)
                os.utime(partial, ns=(date_ns, date_ns))
                partial.replace(self.path_of(key))
        return fits

    def _make_room(self, size_bytes: int, date_ns: int) -> int:
        """Remove the oldest, with some to spare if any must go. Return the total of the rest."""
        entries = []
        for path in self.path.iterdir():
            with suppress(FileNotFoundError):
                if _ENTRY.fullmatch(path.name):
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
        total = sum(size for _, size, _ in entries)
        if size_bytes <= self._max_bytes < total + size_bytes:
            for written_ns, size, path in sorted(entries):
                if written_ns >= date_ns or total + size_bytes <= self._max_bytes * (
                    1 - _SPARE_SHARE
                ):
                    break
                path.unlink(missing_ok=True)
                total -= size
        return total

    def _open_ledger(self) -> BinaryIO:
        descriptor = os.open(self.path / _LEDGER, os.O_RDWR | os.O_CREAT, 0o666)
        return os.fdopen(descriptor, "r+b", buffering=0)

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        """The wait is short, since the holder may have been stopped."""
        deadline = time.monotonic() + _LOCK_WAIT_S
        with self._open_ledger() as ledger:
            while not _try_lock(ledger):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"another process keeps {self.path / _LEDGER} locked")
                time.sleep(0.001)
            yield ledger


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
