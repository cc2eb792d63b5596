"""Downloads models from the Hugging Face hub, and falls back on the cache if the hub fails."""

from __future__ import annotations

import contextlib
import glob
import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils.tqdm import tqdm
from loguru import logger

from bedplate.plugin import ModelError, Progress, UnsupportedError, write_atomically
from bedplate.plugin.experimental import Checkpoint, Repository

T = TypeVar("T")

_TASK = "Downloading weights"
_COMMIT = re.compile("[0-9a-f]{40}")
_IMAGE_FILES = ("preprocessor_config.json", "processor_config.json")
_LISTS_OF_PARTS = {"model.safetensors.index.json", "bedplate_manifest.json"}
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_PAUSES_S = (0.5, 1, 2, 4, 8)
# With a model to fall back on, a busy hub is not worth a long wait.
_PAUSES_IF_CACHED_S = _PAUSES_S[:2]
# How many more times each URL may be tried. None outside `_call_hub`.
_tries_left: ContextVar[dict[str, float] | None] = ContextVar("tries_left", default=None)


@dataclass(frozen=True)
class Request:
    """A model that is wanted from the hub."""

    name: str
    revision: str
    choice: str | None
    progress: Progress
    open: Callable[[Repository], Checkpoint]

    @property
    def cache(self) -> Path:
        """The repository's folder in the hub's cache."""
        folder = repo_folder_name(repo_id=self.name, repo_type="model")
        return Path(constants.HF_HUB_CACHE).expanduser().absolute() / folder


@dataclass(frozen=True, kw_only=True)
class _Published(Repository):
    """A commit on the hub."""

    progress: Progress

    def fetch(self, files: Collection[str], *, quietly: bool = False) -> None:
        if absent := [file for file in files if file not in self.files]:
            raise ModelError(
                f"{self.name} lacks {absent[0]}, which the model needs. Try another revision."
            )
        progress = (lambda task, done, total: None) if quietly else self.progress
        # File by file: `snapshot_download` needs a listing of the tree, which some mirrors lack.
        _fetch(self.name, self.folder.name, files, progress)


class _Cached(Repository):
    """A commit in the cache, complete or not."""

    def fetch(self, files: Collection[str], *, quietly: bool = False) -> None:
        needed = (file for file in files if file not in _IMAGE_FILES)  # Text runs without those.
        if missing := [file for file in needed if not (self.folder / file).exists()]:
            raise ModelError(f"The cached copy lacks {missing[0]}.")


def find_snapshot(request: Request, vet: Callable[[Checkpoint], object]) -> Checkpoint:
    """Return the model in the hub's cache, downloading what that lacks."""
    name, revision = request.name, request.revision
    snapshot = _cached_snapshot(request)
    listing = _cached_listing(name, snapshot.name) if snapshot else None
    cached, gap, is_whole = None, "", False
    if snapshot:
        try:
            cached = _open_cached(request, snapshot, listing)
        except (ModelError, UnsupportedError) as error:
            gap = f" {error}{_other_commits(snapshot)}"
        if listing:
            is_whole = all((snapshot / file).exists() for file in _IMAGE_FILES if file in listing)
        if cached and is_whole and revision == snapshot.name:
            return cached  # A commit never changes.

    commit = None
    try:
        commit, published = _look_up(name, revision, _PAUSES_IF_CACHED_S if cached else _PAUSES_S)
        is_same = snapshot is not None and snapshot.name == commit
        if cached and is_whole and is_same:
            return cached
        checkpoint = _download(request, commit, published, vet)
        if not is_same and revision != commit:
            _move_ref(request, commit)
        return checkpoint
    except (ModelError, UnsupportedError) as error:
        # If the cached commit is the one that failed, it is known to be unfit or incomplete.
        if not snapshot or snapshot.name == commit:
            raise
        if not cached:
            raise type(error)(f"{error}{gap}") from error
        if not constants.HF_HUB_OFFLINE:
            logger.warning("Using the cached commit {} of {}. {}", snapshot.name, name, error)
    if not listing:
        logger.warning(
            "The cache has no list of the files of {}, so one that was never fetched, such as a "
            "chat template, would go unnoticed. A start that reaches the hub fetches any.",
            name,
        )
    return cached


def _cached_snapshot(request: Request) -> Path | None:
    """Return the revision's folder in the cache, complete or not. Makes no request."""
    try:
        cache, commit = request.cache, request.revision
        if not _COMMIT.fullmatch(commit):
            commit = (cache / "refs" / commit).read_text()
    except (ValueError, OSError):
        return None  # The download explains a bad name, and replaces a damaged ref.
    snapshot = cache / "snapshots" / commit
    return snapshot if _COMMIT.fullmatch(commit) and snapshot.is_dir() else None


def _open_cached(request: Request, snapshot: Path, listing: list[str] | None) -> Checkpoint:
    """Return the cached model, or raise an error that says what it lacks."""
    if not listing:
        paths = (path for path in snapshot.rglob("*") if path.is_file())
        listing = [path.relative_to(snapshot).as_posix() for path in paths]
        # A config is fetched only for safetensors, so they are what an interruption left out.
        if "config.json" in listing and _LISTS_OF_PARTS.isdisjoint(listing):
            listing.append("model.safetensors")
    repository = _Cached(name=request.name, folder=snapshot, files=listing, choice=request.choice)
    checkpoint = request.open(repository)
    repository.fetch(_file_names(checkpoint, snapshot))
    return checkpoint


def _file_names(checkpoint: Checkpoint, snapshot: Path) -> list[str]:
    return [path.relative_to(snapshot).as_posix() for path in checkpoint.files()]


def _look_up(name: str, revision: str, pauses_s: Sequence[float]) -> tuple[str, list[str]]:
    """Ask the hub for the revision's commit and the names of its files."""
    if constants.HF_HUB_OFFLINE:
        raise ModelError(
            f"{name!r} is neither a path here nor complete in the hub's cache, and "
            "HF_HUB_OFFLINE is set. Unset it to download the model."
        )
    info = _call_hub(
        name, revision, partial(hf.HfApi().model_info, name, revision=revision), pauses_s
    )
    if not info.sha or not _COMMIT.fullmatch(info.sha):
        raise ModelError(f"{constants.ENDPOINT} names no commit for {name}. Check HF_ENDPOINT.")
    return info.sha, [file.rfilename for file in info.siblings or ()]


def _move_ref(request: Request, commit: str) -> None:
    """Point the cache's branch or tag at a snapshot that is complete.

    The hub's client would move it first, so an interrupted download would hide the old model.
    """
    ref = request.cache / "refs" / request.revision
    with contextlib.suppress(OSError):  # The cache may be read-only.
        ref.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(ref, commit)


def _cached_listing(name: str, commit: str) -> list[str] | None:
    try:
        return [file.path for file in hf.get_cached_repo_tree(name, revision=commit)]
    except errors.CachedRepoTreeNotFoundError:
        return None


def _other_commits(snapshot: Path) -> str:
    others = ", ".join(sorted(path.name for path in snapshot.parent.iterdir() if path != snapshot))
    return f" The cache has other commits to try as the revision: {others}." if others else ""


def _download(
    request: Request, commit: str, published: list[str], vet: Callable[[Checkpoint], object]
) -> Checkpoint:
    """Download what describes a commit's model and, if `vet` passes, the rest of its weights."""
    repository = _Published(
        name=request.name,
        folder=request.cache / "snapshots" / commit,
        files=published,
        choice=request.choice,
        progress=request.progress,
    )
    checkpoint = request.open(repository)
    _cache_listing(repository, commit)
    vet(checkpoint)
    repository.fetch(_file_names(checkpoint, repository.folder))
    return checkpoint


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


def _cache_listing(repository: _Published, commit: str) -> None:
    """Cache the commit's list of files, so that an offline start can tell what is missing.

    Any `snapshot_download` stores the list. It is optional, so a failure is ignored quickly.
    """
    name, folder = repository.name, repository.folder
    # The client warns if no file is asked for, so ask for one that is here.
    here = [glob.escape(file) for file in repository.files if (folder / file).exists()][:1]
    store = partial(
        hf.snapshot_download, name, revision=commit, allow_patterns=here, tqdm_class=_HiddenBar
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
                f"{name!r} is neither a path here nor a model on the hub. Check the spelling; "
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
