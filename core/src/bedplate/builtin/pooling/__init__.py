"""The `builtin-pooling` plugin: makes a text's vector as sentence-transformers does."""

from __future__ import annotations

from pathlib import Path

from bedplate.plugin import Manifest, ModelSpec, hookimpl
from bedplate.plugin.experimental import PoolingConfig

manifest = Manifest(contract=1)


@hookimpl(trylast=True)
def bedplate_pooling(model: ModelSpec, folder: Path) -> PoolingConfig:
    from bedplate.builtin.pooling.config import read_pooling  # Only embedding models need it.

    return read_pooling(folder, model.hidden_size)
