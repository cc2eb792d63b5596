"""Downloading a hub model: its small files, then, if it is one that we can run, its weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_url
from huggingface_hub.utils.tqdm import tqdm

from bedplate.models.hub_cache import remember_published
from bedplate.models.layout import CONFIG, INDEX, WEIGHTS, check_contents, small_files, weight_files
from bedplate.models.sharded.manifest import MANIFEST
from bedplate.plugin import ModelError, Progress

_TASK = "Downloading weights"


def download(name: str, revision: str, progress: Progress, vet: Callable[[Path], object]) -> Path:
    """Fetch what the cache lacks and return the snapshot's folder. Progress counts bytes."""
    api = HfApi()
    with _explained(name, revision):
        # Not the tree's listing, nor `snapshot_download`, which needs it: some mirrors have none.
        info = api.model_info(name, revision=revision)
    names = [file.rfilename for file in info.siblings or ()]
    check_contents(name, names)
    with _explained(name, revision):
        # The folder is named for its commit, which stays put even if the branch moves on.
        config = api.hf_hub_download(name, CONFIG, revision=revision, tqdm_class=_HiddenBar)
        folder = Path(config).parent
        remember_published(name, folder.name, names)
        for file in small_files(names):
            api.hf_hub_download(name, file, revision=folder.name, tqdm_class=_HiddenBar)
    vet(folder)

    files = [WEIGHTS] if WEIGHTS in names else weight_files(folder)
    if absent := [file for file in files if file not in names]:
        listing = MANIFEST if MANIFEST in names else INDEX
        raise ModelError(
            f"{name} lacks {absent[0]}, which its {listing} names. Try another revision."
        )
    with _explained(name, revision):
        urls = {file: hf_hub_url(name, file, revision=folder.name) for file in files}
        sizes = {file: api.get_hf_file_metadata(url=url).size or 0 for file, url in urls.items()}
    meter = _Meter(progress, sum(sizes.values()))
    for file in files:
        with meter.counting(sizes[file]) as bar, _explained(name, revision):
            api.hf_hub_download(name, file, revision=folder.name, tqdm_class=bar)
    return folder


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


@contextlib.contextmanager
def _explained(name: str, revision: str) -> Iterator[None]:
    # The client lets through the errors of its HTTP library, which changes between its versions.
    try:
        yield
    except Exception as error:
        raise ModelError(_explain(name, revision, error)) from error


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
        case errors.OfflineModeIsEnabled():
            return (
                f"{name!r} is neither a folder here nor complete in the hub's cache, and "
                "HF_HUB_OFFLINE is set. Unset it to download the model."
            )
    reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return (
        f"{name!r} is not a folder here, and downloading it failed: {reason}. Check the name, "
        f"the connection to {constants.ENDPOINT} and the space in {constants.HF_HUB_CACHE}."
    )
