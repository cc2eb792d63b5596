"""Detects whether a checkpoint's files have changed since they were loaded."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from bedplate.checkpoint.files import list_text_files, weight_files
from bedplate.plugin import ModelError

_Stamp = tuple[int, ...] | None


def checksum(path: Path) -> str:
    """Return a file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Fingerprint:
    """Remembers the state of some files. At first only their metadata, to keep start-up quick."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps = {path: _stamp(path) for path in paths}
        self._checksums: dict[Path, str] = {}

    def add(self, paths: Iterable[Path]) -> None:
        """Remember more files, as they are now."""
        self._stamps = {path: _stamp(path) for path in paths} | self._stamps

    def learn_contents(self) -> None:
        """Checksum the files, so that one that is only touched or restored counts as unchanged."""
        for path, stamp in self._stamps.items():
            if path not in self._checksums and stamp == _stamp(path):
                digest = _checksum(path)
                if digest and stamp == _stamp(path):
                    self._checksums[path] = digest

    def checksum(self) -> str:
        """Return one checksum of all that `learn_contents` read, independent of the folder."""
        contents = sorted((path.name, digest) for path, digest in self._checksums.items())
        return hashlib.sha256(repr(contents).encode()).hexdigest()

    def first_changed(self) -> Path | None:
        """Return the first file that has changed, or None."""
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
    # No program can set ctime, so it reveals a write that restored the modification time.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _checksum(path: Path) -> str | None:
    try:
        return checksum(path)
    except OSError:
        return None


class ModelChecksum:
    """The checksum of the files that an engine loads.

    Create it before the engine starts and call `compute` afterwards, so that it notices a file
    that was replaced in between.
    """

    def __init__(self, model: str) -> None:
        """`model` is a path or a hub name, as the engine gets it."""
        # Unlike Path's, these two raise for neither an unknown user nor an impossible name.
        path = os.path.expanduser(model)  # noqa: PTH111
        self._local = _fingerprint(Path(path)) if os.path.exists(path) else None  # noqa: PTH110

    def compute(self, folder: Path, files: Iterable[Path] = ()) -> str:
        """Read all the files, and return a SHA-256. Pass the plan's `folder` and `files`."""
        fingerprint = self._local or _fingerprint(folder)  # A hub model's commit never changes.
        fingerprint.add(files)
        fingerprint.learn_contents()
        if changed := fingerprint.first_changed():
            raise ModelError(f"{changed} changed while the model was being loaded. Start again.")
        return fingerprint.checksum()


def _fingerprint(path: Path) -> Fingerprint:
    if not path.is_dir():
        return Fingerprint([path])
    return Fingerprint(path / name for name in [*list_text_files(path), *weight_files(path)])
