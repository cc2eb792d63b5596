"""Downloads models from the Hugging Face hub, and falls back on the cache if the hub fails."""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm
from loguru import logger

from bedplate.checkpoint.files import (
    CONFIG,
    INDEX,
    WEIGHTS,
    check_contents,
    small_files,
    weight_files,
    write_text,
)
from bedplate.checkpoint.manifest import MANIFEST
from bedplate.plugin import ModelError, Progress, UnsupportedError

T = TypeVar("T")

_TASK = "Downloading weights"
_COMMIT = re.compile("[0-9a-f]{40}")
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_PAUSES_S = (0.5, 1, 2, 4, 8)
# With a model to fall back on, a busy hub is not worth a long wait.
_PAUSES_IF_CACHED_S = _PAUSES_S[:2]
# How many more times each URL may be tried. None outside `_call_hub`.
_tries_left: ContextVar[dict[str, float] | None] = ContextVar("tries_left", default=None)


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
        commit, published = _look_up(name, revision, _PAUSES_IF_CACHED_S if usable else _PAUSES_S)
        folder = _download(name, commit, published, progress, vet)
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
    """Return the revision's folder in the cache, complete or not. Makes no request."""
    try:
        config = hf.try_to_load_from_cache(name, CONFIG, revision=revision)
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
    info = _call_hub(
        name, revision, partial(hf.HfApi().model_info, name, revision=revision), pauses_s
    )
    if not info.sha or not _COMMIT.fullmatch(info.sha):
        raise ModelError(f"{constants.ENDPOINT} names no commit for {name}. Check HF_ENDPOINT.")
    return info.sha, [file.rfilename for file in info.siblings or ()]


def _move_ref(snapshot: Path, revision: str) -> None:
    """Point the cache's branch or tag at a snapshot that is complete.

    The hub's client would move it first, so an interrupted download would hide the old model.
    """
    ref = snapshot.parents[1] / "refs" / revision
    with contextlib.suppress(OSError):  # The cache may be read-only.
        ref.parent.mkdir(parents=True, exist_ok=True)
        write_text(ref, snapshot.name)


def _cached_listing(name: str, commit: str) -> list[str] | None:
    try:
        return [file.path for file in hf.get_cached_repo_tree(name, revision=commit)]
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


def _download(
    name: str,
    commit: str,
    published: Collection[str],
    progress: Progress,
    vet: Callable[[Path], object],
) -> Path:
    """Download a commit's small files and, if `vet` passes, its weights. Return the folder."""
    check_contents(name, published)
    # File by file, since `snapshot_download` needs a listing of the tree, which some mirrors lack.
    _fetch(name, commit, small_files(published), lambda task, done, total: None)
    folder = Path(hf.hf_hub_download(name, CONFIG, revision=commit, local_files_only=True)).parent
    _cache_listing(name, commit)
    vet(folder)

    files = [WEIGHTS] if WEIGHTS in published else weight_files(folder)
    if absent := [file for file in files if file not in published]:
        listing = MANIFEST if MANIFEST in published else INDEX
        raise ModelError(
            f"{name} lacks {absent[0]}, which its {listing} names. Try another revision."
        )
    _fetch(name, commit, files, progress)
    return folder


def _fetch(name: str, commit: str, files: Collection[str], progress: Progress) -> None:
    """Download the files that are not cached. Progress counts bytes."""
    sizes = {
        file: _call_hub(name, commit, partial(_size, name, commit, file))
        for file in files
        if not isinstance(hf.try_to_load_from_cache(name, file, revision=commit), str)
    }
    done_bytes, total_bytes = 0, sum(sizes.values())
    for file, size in sizes.items():
        with _progress_bar(progress, done_bytes, size, total_bytes) as bar:
            fetch = partial(hf.hf_hub_download, name, file, revision=commit, tqdm_class=bar)
            _call_hub(name, commit, fetch)
        done_bytes += size


def _size(name: str, commit: str, file: str) -> int:
    url = hf.hf_hub_url(name, file, revision=commit)
    try:
        return hf.get_hf_file_metadata(url).size or 0
    except errors.HfHubHTTPError:
        raise
    except Exception:  # One dropped connection should not end a download.
        return hf.get_hf_file_metadata(url).size or 0


def _cache_listing(name: str, commit: str) -> None:
    """Cache the commit's list of files, so that an offline start can tell what is missing.

    Any `snapshot_download` stores the list. It is optional, so a failure is ignored quickly.
    """
    store = partial(
        hf.snapshot_download, name, revision=commit, allow_patterns=CONFIG, tqdm_class=_HiddenBar
    )
    with contextlib.suppress(ModelError):
        _call_hub(name, commit, store, pauses_s=(), most_tries=2)


class _HiddenBar(tqdm):
    """A progress bar that prints nothing."""

    monitor_interval = 0  # Or tqdm leaves a thread behind.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def _progress_bar(
    progress: Progress, done_bytes: int, file_bytes: int, total_bytes: int
) -> Iterator[type[tqdm]]:
    """Yield a tqdm class that reports one file's download to `progress`, as part of the total."""
    cancellations: list[BaseException] = []

    class Bar(_HiddenBar):
        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            try:
                progress(_TASK, done_bytes + min(int(self.n), file_bytes), total_bytes)
            except BaseException as cancellation:
                cancellations.append(cancellation)
                raise

        def update_transfer(self, n: float | None = 1) -> None:
            """Without this, Xet counts the network's bytes on a second bar."""

        def set_transfer_postfix_str(self, *args: Any, **kwargs: Any) -> None:
            """Xet calls this on any bar that has `update_transfer`."""

    progress(_TASK, done_bytes, total_bytes)
    try:
        yield Bar
    finally:
        # The hub's client may have swallowed the exception, or taken it for a network fault.
        if cancellations:
            raise cancellations[-1] from None
    progress(_TASK, done_bytes + file_bytes, total_bytes)


def _call_hub(
    name: str,
    revision: str,
    call: Callable[[], T],
    pauses_s: Sequence[float] = _PAUSES_S,
    most_tries: float = math.inf,
) -> T:
    """Return `call()`, retrying after each pause while the hub is busy, or raise `ModelError`.

    `most_tries` cuts the client's own retries short.
    """
    token = _tries_left.set(defaultdict(lambda: most_tries))
    try:
        hooks = hf.get_session().event_hooks["request"]
        if _limit_request not in hooks:
            hooks.append(_limit_request)
        for pause_s in pauses_s:
            try:
                return call()
            except errors.HfHubHTTPError as error:
                if error.response.status_code not in _BUSY_STATUSES:
                    raise
                # A Retry-After stretches the pause, but only so far that the wait stays bounded.
                asked = error.response.headers.get("Retry-After", "")
                time.sleep(min(int(asked), 4 * pause_s) if asked.isdecimal() else pause_s)
        return call()
    # The client lets through the errors of its HTTP library, which changes between its versions.
    except Exception as error:
        raise ModelError(_explain(name, revision, error)) from error
    finally:
        _tries_left.reset(token)


def _limit_request(request: Any) -> None:
    """Enforce `most_tries`, and HF_HUB_ETAG_TIMEOUT where the client has no or a fixed timeout."""
    left = _tries_left.get()
    if left is None:
        return  # The whole process shares the session, and this request is not ours.
    left[str(request.url)] -= 1
    if left[str(request.url)] < 0:
        raise ConnectionError("too many tries")
    timeouts = request.extensions["timeout"]
    if request.method == "HEAD" or timeouts["read"] is None:
        request.extensions["timeout"] = dict.fromkeys(timeouts, constants.HF_HUB_ETAG_TIMEOUT)


def _explain(name: str, revision: str, error: Exception) -> str:
    match error:
        case errors.GatedRepoError():
            return (
                f"{name} is gated. Ask for access at {constants.ENDPOINT}/{name}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                f"{name!r} is neither a folder here nor a model on the hub. Check the spelling; "
                "for a private model, run `hf auth login` or set HF_TOKEN."
            )
        case errors.RevisionNotFoundError():
            return (
                f"{name} has no revision {revision!r}. Give one of its branches, tags or commits."
            )
    reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return (
        f"Fetching {name!r} from the hub failed: {reason}. Check the name, "
        f"the connection to {constants.ENDPOINT} and the space in {constants.HF_HUB_CACHE}."
    )
