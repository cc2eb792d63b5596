"""Making a folder appear whole or not at all."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bedplate.checkpoint.layout import list_text_files
from bedplate.checkpoint.manifest import MANIFEST
from bedplate.plugin import RequestError


@contextmanager
def staged(target: Path, *, overwrite: bool) -> Iterator[Path]:
    """Give a new folder beside `target`, and rename it once all that it holds is on the disk."""
    check_target(target, overwrite)
    target.parent.mkdir(parents=True, exist_ok=True)
    work = target.with_name(f".{target.name[:100]}.partial-{secrets.token_hex(4)}")
    new, old = work / "new", work / "old"
    try:
        new.mkdir(parents=True)
        yield new
        for path in [*new.rglob("*"), new]:
            _flush(path)
        try:
            if check_target(target, overwrite):
                _check_nothing_is_lost(target, new)
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
        _flush(target.parent)
    finally:
        # If the old checkpoint could not be put back, this is all that is left of it.
        if target.exists() or not old.exists():
            shutil.rmtree(work, ignore_errors=True)


def check_target(target: Path, overwrite: bool) -> bool:
    """Return whether there is a checkpoint to replace."""
    if target.exists() and target.samefile(Path()):
        raise RequestError(
            f"{target} is the current folder, which saving would replace. Name a new one in it.",
            "path",
        )
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return False
    if not (target / MANIFEST).is_file():
        raise RequestError(
            f"{target} exists, and is neither empty nor a sharded checkpoint. Choose another path.",
            "path",
        )
    if not overwrite:
        raise RequestError(
            f"{target} holds a checkpoint already. Choose another path, or ask to overwrite it.",
            "path",
        )
    return True


def _check_nothing_is_lost(target: Path, new: Path) -> None:
    ours = {path.name for path in new.iterdir()}
    ours.update(name.partition("/")[0] for name in list_text_files(target))
    for path in sorted(target.iterdir()):
        if path.name not in ours and not (path.suffix == ".safetensors" and path.is_file()):
            raise RequestError(
                f"Overwriting {target} would delete {path.name}, which is no part of a checkpoint. "
                "Move it, or choose another path.",
                "path",
            )


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
