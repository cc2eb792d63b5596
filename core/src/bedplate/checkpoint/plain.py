"""The format that the core reads itself: safetensors, beside a `config.json`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bedplate.checkpoint.files import (
    CONFIG,
    NEEDS_PLUGIN,
    WEIGHTS,
    check_contents,
    other_format,
    small_files,
    weight_files,
)
from bedplate.checkpoint.manifest import MANIFEST
from bedplate.modeling.fields import read_json
from bedplate.modeling.headers import read_safetensors
from bedplate.plugin import ModelError
from bedplate.plugin.experimental import Checkpoint, Repository, StoredTensor


class PlainCheckpoint(Checkpoint):
    """A folder as transformers or `bedplate save` writes it."""

    def __init__(self, folder: Path, *, is_one_file: bool = False) -> None:
        """`is_one_file` says that the folder is to get a `model.safetensors`, whatever it has."""
        self.path = self.folder = folder
        self._is_one_file = is_one_file

    def config(self) -> Mapping[str, Any]:
        return read_json(self.folder / CONFIG)

    def files(self) -> Sequence[Path]:
        names = [WEIGHTS] if self._is_one_file else weight_files(self.folder)
        return [self.folder / name for name in [CONFIG, *names]]

    def tensors(self) -> Sequence[StoredTensor]:
        return read_safetensors(self.folder / name for name in weight_files(self.folder))


def open_plain(repository: Repository) -> PlainCheckpoint:
    """Fetch all but the weights, or raise an error that says what the files are instead."""
    name, files, choice = repository.name, repository.files, repository.choice
    if choice and choice in files:
        raise other_format(name, choice) or ModelError(
            f"{repository.folder / choice} is a file. Give the folder that holds {CONFIG} and the "
            f"weights. {NEEDS_PLUGIN}"
        )
    if choice is not None:
        raise ModelError(f"{name} offers no choice of {choice!r}. Leave it out. {NEEDS_PLUGIN}")
    check_contents(name, files)
    repository.fetch(small_files(files), quietly=True)
    return PlainCheckpoint(
        repository.folder, is_one_file=WEIGHTS in files and MANIFEST not in files
    )
