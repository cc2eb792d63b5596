"""The `modelslim` plugin: reads the W8A8 checkpoints of Huawei's ModelSlim."""

from __future__ import annotations

import re

from bedplate.plugin import Manifest, ModelError, hookimpl
from bedplate.plugin.experimental import Checkpoint, Repository

manifest = Manifest(contract=1)

_DESCRIPTION = re.compile(r"quant_model_description(_\w+)?\.json")
_SMALL_FILE = re.compile(r"[^/]+\.(json|jinja|txt|model)|(additional_chat_templates|1_Pooling)/.+")


@hookimpl
def bedplate_checkpoint(repository: Repository) -> Checkpoint | None:
    # The name without a type sorts first, and is the one that the vendor's engines read.
    names = sorted(filter(_DESCRIPTION.fullmatch, repository.files))
    if not names or repository.choice is not None:
        return None
    if "config.json" not in repository.files:
        raise ModelError(f"{repository.name} has no config.json. Copy it from the original model.")
    # Other models need not import these.
    from bedplate_formats.modelslim.checkpoint import W8A8Checkpoint
    from bedplate_formats.modelslim.compressed import CompressedCheckpoint
    from bedplate_formats.modelslim.description import COMPRESSED, read_types

    repository.fetch(list(filter(_SMALL_FILE.fullmatch, repository.files)), quietly=True)
    path = repository.folder / names[0]
    types = read_types(path)
    kind = CompressedCheckpoint if COMPRESSED in types.values() else W8A8Checkpoint
    return kind(repository, path, types)
