"""The `builtin-pooling` plugin: makes a text's vector as sentence-transformers does."""

from __future__ import annotations

from pathlib import Path

from bedplate.plugin import Manifest, ModelSpec, hookimpl
from bedplate.plugin.experimental import PoolingConfig

manifest = Manifest(contract=1)


@hookimpl(trylast=True)
def bedplate_pooling(model: ModelSpec, folder: Path) -> PoolingConfig:
    from bedplate.builtin.pooling import config  # Only embedding models and classifiers need it.

    if model.labels:
        return config.read_classifier(folder, model)
    return config.read_pooling(folder, model.hidden_size)
