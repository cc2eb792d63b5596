"""Choosing a hub model's snapshot: the hub's latest, or the cached one if the hub fails."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_cached_repo_tree, try_to_load_from_cache
from loguru import logger

from bedplate.checkpoint.download import PAUSES_S, call_hub, download
from bedplate.checkpoint.files import write_text
from bedplate.checkpoint.layout import CONFIG, small_files, weight_files
from bedplate.plugin import ModelError, Progress, UnsupportedError

_COMMIT = re.compile("[0-9a-f]{40}")
# With a model to fall back on, a busy hub is not worth a long wait.
_PAUSES_IF_CACHED_S = PAUSES_S[:2]


def find_snapshot(
    name: str, revision: str, progress: Progress, vet: Callable[[Path], object]
) -> Path:
    """Return the folder in the hub's cache that holds the model, downloading what it lacks."""
    cached = _cached_snapshot(name, revision)
    listing = _cached_listing(name, cached.name) if cached else None
    missing = _missing_files(cached, listing or []) if cached else []
    usable = None if missing else cached
    if usable and listing and revision == usable.name:
        return usable  # A commit never changes.

    commit = None
    try:
        commit, published = _look_up(name, revision, _PAUSES_IF_CACHED_S if usable else PAUSES_S)
        folder = download(name, commit, published, progress, vet)
        if folder != cached and revision != commit:
            _move_ref(folder, revision)
        return folder
    except (ModelError, UnsupportedError) as error:
        # If the cached commit is the one that failed, it is known to be unfit or incomplete.
        if not cached or cached.name == commit:
            raise
        if missing:
            raise type(error)(f"{error} {_describe_gap(cached, missing)}") from error
        if not constants.HF_HUB_OFFLINE:
            logger.warning("Using the cached commit {} of {}. {}", cached.name, name, error)
    if not listing:
        logger.warning(
            "The cache has no list of the files of {}, so one that was never fetched, such as a "
            "chat template, would go unnoticed. A start that reaches the hub fetches any.",
            name,
        )
    return cached


def _cached_snapshot(name: str, revision: str) -> Path | None:
    """Return the folder of the revision as the cache has it, complete or not, with no request."""
    try:
        config = try_to_load_from_cache(name, CONFIG, revision=revision)
    except (ValueError, OSError):
        return None  # The download explains a bad name, and replaces a damaged ref.
    return Path(config).parent if isinstance(config, str) else None


def _look_up(name: str, revision: str, pauses_s: Sequence[float]) -> tuple[str, list[str]]:
    """Ask the hub for the revision's commit and the names of its files."""
    if constants.HF_HUB_OFFLINE:
        raise ModelError(
            f"{name!r} is neither a folder here nor complete in the hub's cache, and "
            "HF_HUB_OFFLINE is set. Unset it to download the model."
        )
    info = call_hub(name, revision, partial(HfApi().model_info, name, revision=revision), pauses_s)
    if not info.sha or not _COMMIT.fullmatch(info.sha):
        raise ModelError(f"{constants.ENDPOINT} names no commit for {name}. Check HF_ENDPOINT.")
    return info.sha, [file.rfilename for file in info.siblings or ()]


def _move_ref(snapshot: Path, revision: str) -> None:
    """Point the cache's branch or tag at a snapshot that is complete.

    The client would do so before the first file, and a broken download would hide the old model.
    """
    ref = snapshot.parents[1] / "refs" / revision
    with contextlib.suppress(OSError):  # The cache may be read-only.
        ref.parent.mkdir(parents=True, exist_ok=True)
        write_text(ref, snapshot.name)


def _cached_listing(name: str, commit: str) -> list[str] | None:
    try:
        return [file.path for file in get_cached_repo_tree(name, revision=commit)]
    except errors.CachedRepoTreeNotFoundError:
        return None


def _missing_files(snapshot: Path, published: list[str]) -> list[str]:
    needed = small_files(published)
    with contextlib.suppress(ModelError, UnsupportedError):  # Loading explains a bad index.
        needed += weight_files(snapshot)
    return [file for file in needed if not (snapshot / file).exists()]


def _describe_gap(snapshot: Path, missing: list[str]) -> str:
    others = sorted(path.name for path in snapshot.parent.iterdir() if path != snapshot)
    advice = f" The cache has other commits to try as the revision: {', '.join(others)}."
    return f"The cached copy lacks {missing[0]}.{advice if others else ''}"
