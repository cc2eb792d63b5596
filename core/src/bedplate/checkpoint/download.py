"""Downloading a commit of a hub model: its small files, then, if we can run it, its weights."""

from __future__ import annotations

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils.tqdm import tqdm

from bedplate.checkpoint.layout import (
    CONFIG,
    INDEX,
    WEIGHTS,
    check_contents,
    small_files,
    weight_files,
)
from bedplate.checkpoint.manifest import MANIFEST
from bedplate.plugin import ModelError, Progress

_TASK = "Downloading weights"


def download(
    name: str,
    commit: str,
    published: Collection[str],
    progress: Progress,
    vet: Callable[[Path], object],
) -> Path:
    """Fetch what the cache lacks of the `published` files that we read. Return their folder."""
    check_contents(name, published)
    # File by file, since `snapshot_download` needs a listing of the tree, which some mirrors lack.
    _fetch(name, commit, small_files(published), lambda task, done, total: None)
    folder = Path(hf_hub_download(name, CONFIG, revision=commit, local_files_only=True)).parent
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
    """Download those of the files that are not cached. Progress counts bytes."""
    sizes = {
        file: call_hub(name, commit, partial(_size, name, commit, file), PAUSES_S)
        for file in files
        if not isinstance(try_to_load_from_cache(name, file, revision=commit), str)
    }
    meter = _Meter(progress, sum(sizes.values()))
    for file, size in sizes.items():
        with meter.counting(size) as bar:
            fetch = partial(hf_hub_download, name, file, revision=commit, tqdm_class=bar)
            call_hub(name, commit, fetch, PAUSES_S)


def _size(name: str, commit: str, file: str) -> int:
    url = hf_hub_url(name, file, revision=commit)
    try:
        return get_hf_file_metadata(url).size or 0
    except errors.HfHubHTTPError:
        raise
    except Exception:  # One dropped connection should not end a download.
        return get_hf_file_metadata(url).size or 0


def _cache_listing(name: str, commit: str) -> None:
    """Have the client store the commit's list of files, which shows offline what is missing.

    It does so as part of any `snapshot_download`. A start can do without, so it waits little.
    """
    store = partial(
        snapshot_download, name, revision=commit, allow_patterns=CONFIG, tqdm_class=_HiddenBar
    )
    with contextlib.suppress(ModelError):
        call_hub(name, commit, store, pauses_s=(), most_tries=2)


class _HiddenBar(tqdm):
    monitor_interval = 0  # Or tqdm leaves a thread behind.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


class _Meter:
    """Turns the hub's progress bars, one for each file, into one count of bytes."""

    def __init__(self, progress: Progress, total_bytes: int) -> None:
        self._progress = progress
        self._total_bytes = total_bytes
        self._finished_bytes = 0
        self._cancellation: BaseException | None = None

    @contextlib.contextmanager
    def counting(self, file_bytes: int) -> Iterator[type[tqdm]]:
        """Give the class of bar for one file."""
        report = self._report

        class Bar(_HiddenBar):
            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                report(min(int(self.n), file_bytes))

            def update_transfer(self, n: float | None = 1) -> None:
                """Without this, Xet counts the network's bytes on a second bar."""

            def set_transfer_postfix_str(self, *args: Any, **kwargs: Any) -> None:
                """Xet calls this on any bar that has `update_transfer`."""

        report(0)
        try:
            yield Bar
        finally:
            # On its way through the hub's client, it may have been swallowed or taken for a fault.
            if self._cancellation is not None:
                raise self._cancellation from None
        self._finished_bytes += file_bytes
        report(0)

    def _report(self, current_bytes: int) -> None:
        try:
            self._progress(_TASK, self._finished_bytes + current_bytes, self._total_bytes)
        except BaseException as cancellation:
            self._cancellation = cancellation
            raise


T = TypeVar("T")

PAUSES_S = (0.5, 1, 2, 4, 8)

_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
# During a call of ours, how many more times each URL may be tried.
_tries_left: ContextVar[dict[str, float] | None] = ContextVar("tries_left", default=None)


def call_hub(
    name: str,
    revision: str,
    call: Callable[[], T],
    pauses_s: Sequence[float],
    most_tries: float = math.inf,
) -> T:
    """Return what `call` does, or raise `ModelError`. Retry after each pause if the hub is busy.

    `most_tries` cuts the client's own retries short.
    """
    token = _tries_left.set(defaultdict(lambda: most_tries))
    try:
        hooks = get_session().event_hooks["request"]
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
    """Count it, and apply HF_HUB_ETAG_TIMEOUT where the client has no timeout or a fixed one."""
    left = _tries_left.get()
    if left is None:
        return  # The session is the whole process's, and this request is not ours.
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
