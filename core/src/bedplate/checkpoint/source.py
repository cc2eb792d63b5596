"""Resolves a model's name, a path or a hub name, to a folder on this machine."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path

from bedplate.checkpoint.files import check_contents, other_format
from bedplate.plugin import ModelError, Progress, SettingsError

_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


def find_checkpoint(
    model: str | os.PathLike[str],
    revision: str | None,
    progress: Progress,
    vet: Callable[[Path], object],
) -> Path:
    """Return the folder of a local checkpoint or a hub model, downloading what is not cached.

    `vet` is called before any weights are downloaded, on a folder that has all the other files.
    """
    if not isinstance(model, str | os.PathLike):
        raise ModelError(f"The model is a {type(model).__name__}. Give a folder or a hub name.")
    name = os.fspath(model)
    if not name:
        raise ModelError("The model's name is empty. Give a folder or a hub name.")
    # Unlike Path's, these two raise for neither an unknown user nor an impossible name.
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        return _check_local(Path(path).absolute(), revision)
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(name):
        raise ModelError(
            f"There is no folder {path!r}. Give a checkpoint's folder, "
            "or a hub name such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    # Importing the hub's client would slow a start from a folder.
    from bedplate.checkpoint.hub import find_snapshot

    return find_snapshot(name, revision or "main", progress, vet)


def _check_local(path: Path, revision: str | None) -> Path:
    if not path.is_dir():
        raise other_format(str(path), path.name) or ModelError(
            f"{path} is a file. Give the folder that holds config.json and the weights."
        )
    if revision is not None:
        raise SettingsError(
            f"revision={revision!r} applies to hub models, but {path} is a local folder. "
            "Leave revision out."
        )
    try:
        names = [entry.name for entry in path.iterdir()]
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    check_contents(str(path), names)
    return path
