"""The temporary folder in which the core finds a file's config, tokenizer and chat template."""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

_PREFIX = "bedplate-gguf-"
# A new folder is not locked yet.
_LEAST_AGE_S = 60


def make_text_folder(texts: Mapping[str, str], owner: object) -> Path:
    """Return a folder of these files, which lasts as long as `owner` does in this process.

    It is locked meanwhile. So systemd's cleaner spares it, and the next start can tell that a
    killed process left it behind.
    """
    _remove_abandoned()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    descriptor = os.open(folder, os.O_RDONLY)
    weakref.finalize(owner, _remove, folder, descriptor)
    with suppress(OSError):  # Where nothing can be locked, nothing is removed as abandoned.
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    for name, text in texts.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def _remove(folder: Path, descriptor: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os.close(descriptor)


def _remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                status = os.fstat(descriptor)
                if status.st_uid == os.getuid() and time.time() - status.st_mtime > _LEAST_AGE_S:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
            finally:
                os.close(descriptor)
