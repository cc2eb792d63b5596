"""Finding a complete model in the hub's cache, with neither the network nor the hub's client."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from huggingface_hub import constants

from bedplate.models.files import read_json, write_json
from bedplate.models.layout import CONFIG, MODULES, small_files, weight_files
from bedplate.plugin import ModelError

_OWN_LISTINGS, _CLIENTS_LISTINGS = "bedplate", "trees"


def find_cached(name: str, revision: str) -> Path | None:
    """Return the snapshot's folder if it has every file that we read."""
    repository = _repository(name)
    try:
        is_commit = re.fullmatch("[0-9a-f]{40}", revision)
        commit = revision if is_commit else (repository / "refs" / revision).read_text().strip()
        snapshot = repository / "snapshots" / commit
        needed = [CONFIG, *small_files(_published(repository, commit)), *weight_files(snapshot)]
    except (OSError, ValueError, ModelError):
        # Whatever is absent or damaged here, the download either mends or explains.
        return None
    return snapshot if all((snapshot / file).exists() for file in needed) else None


def remember_published(name: str, commit: str, files: Collection[str]) -> None:
    """Note the commit's files on the hub, by which a later start knows that it has them all."""
    folder = _repository(name) / _OWN_LISTINGS
    folder.mkdir(exist_ok=True)
    write_json(folder / f"{commit}.json", {"version": 1, "files": dict.fromkeys(files)})


def _repository(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"


def _published(repository: Path, commit: str) -> Collection[str]:
    """Return the names of the commit's files on the hub, as far as the cache knows them."""
    for folder in (_OWN_LISTINGS, _CLIENTS_LISTINGS):
        listing = repository / folder / f"{commit}.json"
        if listing.exists() and isinstance(files := read_json(listing).get("files"), dict):
            return files.keys()
    # transformers leaves no listing, only a mark for each file that the hub did not have.
    absent, present = repository / ".no_exist" / commit, repository / "snapshots" / commit
    usual = ["tokenizer.json", "tokenizer_config.json"]
    if not any((folder / "generation_config.json").exists() for folder in (absent, present)):
        # It may be an embedding model, whose pooling transformers does not fetch.
        usual.append(MODULES)
    return [name for name in usual if not (absent / name).exists()]
