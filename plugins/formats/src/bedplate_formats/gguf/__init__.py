"""The `gguf` plugin: runs llama.cpp's files."""

from __future__ import annotations

from bedplate.plugin import Manifest, hookimpl
from bedplate.plugin.experimental import Checkpoint, Repository
from bedplate_formats.gguf.choice import choose_files

manifest = Manifest(contract=1)


@hookimpl
def bedplate_checkpoint(repository: Repository) -> Checkpoint | None:
    if not (names := choose_files(repository)):
        return None
    from bedplate_formats.gguf.checkpoint import GgufCheckpoint  # Other models need not import it.

    repository.fetch(names)
    return GgufCheckpoint([repository.folder / name for name in names])
