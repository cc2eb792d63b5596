"""Finding a complete model in the hub's cache, with neither the network nor the hub's client."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from huggingface_hub import constants

from bedplate.models.files import read_json
from bedplate.models.layout import CONFIG, small_files, weight_files
from bedplate.plugin import ModelError


def find_cached(name: str, revision: str) -> Path | None:
    """Return the snapshot's folder if it has every file that we read."""
    repository = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"
    try:
        is_commit = re.fullmatch("[0-9a-f]{40}", revision)
        commit = revision if is_commit else (repository / "refs" / revision).read_text().strip()
        snapshot = repository / "snapshots" / commit
        needed = [CONFIG, *small_files(_published(repository, commit)), *weight_files(snapshot)]
    except (OSError, ValueError, ModelError):
        # Whatever is absent or damaged here, the download either mends or explains.
        return None
    return snapshot if all((snapshot / file).exists() for file in needed) else None


def _published(repository: Path, commit: str) -> Collection[str]:
    """Return the names of the commit's files on the hub, as far as the cache knows them."""
    listing = repository / "trees" / f"{commit}.json"
    if listing.exists() and isinstance(files := read_json(listing).get("files"), dict):
        return files.keys()
    # Files fetched singly leave no listing, only a mark for each one that the hub did not have.
    absent = repository / ".no_exist" / commit
    usual = ("tokenizer.json", "tokenizer_config.json")
    return [name for name in usual if not (absent / name).exists()]
