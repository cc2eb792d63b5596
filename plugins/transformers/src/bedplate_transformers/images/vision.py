"""`TransformersVision`: one checkpoint's images, from a caller's file to spans."""

from __future__ import annotations

import hashlib
import math
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from bedplate.modeling import read_json
from bedplate.plugin import DTYPE_BYTES, BedplateError, Config, Logger, Ops, RequestError
from bedplate.plugin.experimental import (
    Checkpoint,
    ImageEncoder,
    ImageSpan,
    PromptImage,
    StoredTensor,
    Vision,
)
from bedplate_transformers.images.families import FAMILIES, Family, Tile
from bedplate_transformers.images.options import ImageOptions

_RECENT_BYTES = 128 << 20
# transformers' lazy modules are not safe to import from two threads at once.
_IMPORTING = threading.Lock()


def find_vision(config: Config, checkpoint: Checkpoint) -> Vision | None:
    """Return None for a checkpoint that lacks a tower, or whose files for one are unfit."""
    raw = checkpoint.config()
    if (kind := FAMILIES.get(str(raw.get("model_type")))) is None:
        return None
    try:
        family = kind(raw, config.options(ImageOptions))
        tensors, settings = _tower_tensors(checkpoint, family), _processor_settings(checkpoint)
        return (
            TransformersVision(config, family, tensors, settings) if tensors and settings else None
        )
    except BedplateError as error:
        Logger("images").warning(f"This model will read only text. {error}")
        return None


def _tower_tensors(checkpoint: Checkpoint, family: Family) -> dict[str, StoredTensor]:
    """Return them by their names in transformers' model."""
    renamed = {
        each.name.removeprefix("model.").replace(
            "vision_tower.vision_model.", "vision_tower."
        ): each
        for each in checkpoint.tensors()
    }
    return {name: x for name, x in renamed.items() if name.split(".")[0] in family.tower_modules}


def _processor_settings(checkpoint: Checkpoint) -> Any:
    newer, older = (checkpoint.folder / f"{x}processor_config.json" for x in ("", "pre"))
    settings = read_json(newer).get("image_processor") if newer.exists() else None
    return settings or (read_json(older) if older.exists() else None)


class TransformersVision(Vision):
    def __init__(
        self, config: Config, family: Family, tensors: Mapping[str, StoredTensor], settings: Any
    ) -> None:
        self._family, self._tensors, self._settings = family, tensors, settings
        uncut = 0 if config.settings.enable_chunked_prefill else config.max_model_len
        self.cache_tokens = max(family.options.cache_tokens, family.most_tokens, uncut)
        num_values = sum(math.prod(each.shape) for each in tensors.values())
        # A layer holds its MLP's inner features twice, and a few states, in float32.
        inner, hidden = (family.vision.count(f"{x}_size", 4096) for x in ("intermediate", "hidden"))
        pass_bytes = 4 * family.most_patches * (2 * inner + 10 * hidden)
        self.encoder_bytes = num_values * DTYPE_BYTES[config.dtype] + pass_bytes
        self._recent: OrderedDict[bytes, tuple[str, list[Tile]]] = OrderedDict()
        """The tiles of the latest images, which every later turn of their chats sends again."""
        self._lock = threading.Lock()

    def read(self, image: object) -> PromptImage:
        from bedplate_transformers.images.decoding import decode

        rgb = decode(image, self._family.options)
        digest = hashlib.sha256(f"{rgb.size} {self._settings} {self._family.most_tokens}".encode())
        digest.update(rgb.tobytes())
        key = digest.digest()
        text, tiles = self._recall(key) or self._cut(key, rgb)
        # A file is smaller than its pixels. Anything else the caller might yet change.
        source = image if isinstance(image, bytes) else rgb
        spans = [
            ImageSpan(
                key=hashlib.sha256(key + b"%d" % index).digest(),
                height=tile.height,
                width=tile.width,
                load=partial(self._load, key, source, index),
            )
            for index, tile in enumerate(tiles)
        ]
        return PromptImage(placeholder=self._family.placeholder, text=text, spans=spans)

    def load_encoder(self, ops: Ops, buckets: Sequence[int]) -> ImageEncoder:
        with _IMPORTING:
            from bedplate_transformers.images.tower import Tower

        return Tower(self._family, self._tensors, self._processor, ops, buckets)

    @cached_property
    def _processor(self) -> Any:
        with _IMPORTING:
            import transformers

            return getattr(transformers, self._family.processor_name).from_dict(self._settings)

    def _load(self, key: bytes, source: object, index: int) -> Tile:
        from bedplate_transformers.images.decoding import decode

        _, tiles = self._recall(key) or self._cut(key, decode(source, self._family.options))
        return tiles[index]

    def _recall(self, key: bytes) -> tuple[str, list[Tile]] | None:
        with self._lock:
            if key in self._recent:
                self._recent.move_to_end(key)
            return self._recent.get(key)

    def _cut(self, key: bytes, rgb: Any) -> tuple[str, list[Tile]]:
        try:
            cut = self._family.cut(self._processor, rgb)
        except BedplateError:
            raise
        except Exception as error:
            raise RequestError(
                f"The model's image processor refuses an image of {rgb.width} by {rgb.height} "
                f"pixels ({error}). Crop it, or check preprocessor_config.json.",
                "messages",
            ) from error
        with self._lock:
            recent = self._recent
            recent[key] = cut
            while (
                len(recent) > 1
                and sum(tile.pixels.nbytes for _, tiles in recent.values() for tile in tiles)
                > _RECENT_BYTES
            ):
                recent.popitem(last=False)
        return cut
