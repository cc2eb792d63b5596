"""One checksum for a model's weights, config, tokenizer and template, wherever they lie."""

from __future__ import annotations

import os
from pathlib import Path

from bedplate.models.fingerprint import Fingerprint
from bedplate.models.layout import list_text_files, weight_files
from bedplate.plugin import ModelError


class ModelChecksum:
    """The checksum of the files that an engine loads.

    Create it before the engine starts and call `compute` afterwards, so that it notices a file
    that was replaced in between.
    """

    def __init__(self, model: str) -> None:
        """`model` is a folder or a hub name, as the engine gets it."""
        # Unlike Path's, these two raise for neither an unknown user nor an impossible name.
        path = os.path.expanduser(model)  # noqa: PTH111
        self._local = _fingerprint(Path(path)) if os.path.isdir(path) else None  # noqa: PTH112

    def compute(self, folder: Path) -> str:
        """Read all the files, and return a SHA-256. `folder` is that of the engine's plan."""
        fingerprint = self._local or _fingerprint(folder)  # A hub model's commit never changes.
        fingerprint.learn_contents()
        if changed := fingerprint.first_changed():
            raise ModelError(f"{changed} changed while the model was being loaded. Start again.")
        return fingerprint.checksum()


def _fingerprint(folder: Path) -> Fingerprint:
    return Fingerprint(folder / name for name in [*list_text_files(folder), *weight_files(folder)])
