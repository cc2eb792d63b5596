"""Resolves a model's name, a path or a hub name, to a checkpoint on this machine."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from bedplate.checkpoint.manifest import MANIFEST
from bedplate.checkpoint.plain import open_plain
from bedplate.plugin import ModelError, Progress, SettingsError
from bedplate.plugin.experimental import Checkpoint, Remote, Repository


def find_checkpoint(
    model: str | os.PathLike[str],
    revision: str | None,
    progress: Progress,
    vet: Callable[[Checkpoint], object],
    open_any: Callable[[Repository], Checkpoint] = open_plain,
    find_remote: Callable[[str], Remote | None] = lambda name: None,
) -> Checkpoint:
    """Return a local checkpoint, or one that `find_remote` knows and downloads.

    `open_any` tells the files' format. `vet` is called before the rest of them are downloaded.
    """
    if not isinstance(model, str | os.PathLike):
        raise ModelError(f"The model is a {type(model).__name__}. Give a path or a hub name.")
    name = os.fspath(model)
    if not name:
        raise ModelError("The model's name is empty. Give a path or a hub name.")

    def open_repository(repository: Repository) -> Checkpoint:
        is_saved = MANIFEST in repository.files
        return open_plain(repository) if is_saved else open_any(repository)

    # Unlike Path's, these raise for neither an unknown user nor an impossible name.
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        return open_repository(_local(Path(path).absolute(), None, revision))
    place, _, choice = path.rpartition(":") if ":" in path else (path, "", "")
    if os.path.isdir(place):  # noqa: PTH112
        return open_repository(_local(Path(place).absolute(), choice or None, revision))
    if not isinstance(model, str) or not (remote := find_remote(name)):
        raise ModelError(
            f"There is no folder or file {path!r}. Give a checkpoint's path, "
            "or a hub name such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    return remote.download(revision, open_repository, vet, progress)


def _local(path: Path, choice: str | None, revision: str | None) -> Repository:
    if revision is not None:
        raise SettingsError(
            f"revision={revision!r} applies to hub models, but {path} is local. Leave revision out."
        )
    if not path.is_dir():
        return Repository(name=str(path), folder=path.parent, files=[path.name], choice=path.name)
    try:
        names = [entry.name for entry in path.iterdir()]
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    return Repository(name=str(path), folder=path, files=names, choice=choice)
