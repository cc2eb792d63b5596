"""Telling whether a checkpoint's files are still those that were loaded."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from pathlib import Path

from bedplate.models.files import checksum

_Stamp = tuple[int, ...] | None


class Fingerprint:
    """Reading a model again would slow its start, so at first it knows only the files' metadata."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps = {path: _stamp(path) for path in paths}
        self._checksums: dict[Path, str] = {}

    def learn_contents(self) -> None:
        """From now on, a file that is only touched, or is put back, does not count as changed."""
        for path, stamp in self._stamps.items():
            if path not in self._checksums and stamp == _stamp(path):
                digest = _checksum(path)
                if digest and stamp == _stamp(path):
                    self._checksums[path] = digest

    def checksum(self) -> str:
        """Return one for the contents that `learn_contents` found, wherever the files lie."""
        contents = sorted((path.name, digest) for path, digest in self._checksums.items())
        return hashlib.sha256(repr(contents).encode()).hexdigest()

    def first_changed(self) -> Path | None:
        for path, stamp in self._stamps.items():
            if (now := _stamp(path)) != stamp:
                if path not in self._checksums or self._checksums[path] != _checksum(path):
                    return path
                self._stamps[path] = now
        return None


def _stamp(path: Path) -> _Stamp:
    try:
        status = path.stat()
    except OSError:
        return None
    # No program can set the last, so it also shows a write that restored the modification time.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _checksum(path: Path) -> str | None:
    try:
        return checksum(path)
    except OSError:
        return None
