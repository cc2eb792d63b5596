"""The `images` plugin: transformers' image processors and vision towers, for our language models.

Neither transformers nor Pillow is imported before the first image.
"""

from __future__ import annotations

from bedplate.plugin import Config, Manifest, hookimpl
from bedplate.plugin.experimental import Checkpoint, Vision
from bedplate_transformers.images.options import ImageOptions

manifest = Manifest(contract=1, options=ImageOptions)


@hookimpl
def bedplate_vision(config: Config, checkpoint: Checkpoint) -> Vision | None:
    from bedplate_transformers.images.vision import find_vision

    return find_vision(config, checkpoint)
