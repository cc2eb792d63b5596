"""What each family does with an image: how it is cut up, spelt in a prompt, and given to a tower.

Pixels stay bytes until the tower takes them, which makes them a quarter of the size.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from bedplate.modeling import Fields
from bedplate.plugin import RequestError
from bedplate_transformers.images.options import ImageOptions

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor


class Tile(NamedTuple):
    """The input of one span, and its size in tokens."""

    pixels: NDArray[np.uint8]
    """`[tiles or patches, 3, ...]`."""
    height: int
    width: int


class Family(ABC):
    """`raw` is the model's whole config."""

    placeholder: ClassVar[str]
    tower_modules: ClassVar[tuple[str, ...]]
    """Those of transformers' model that make image rows."""
    processor_name: str

    def __init__(self, raw: Mapping[str, Any], options: ImageOptions) -> None:
        self.fields, self.options = Fields(raw), options
        self.vision = self.fields.section("vision_config")

    @property
    @abstractmethod
    def most_patches(self) -> int:
        """Of one pass through the tower."""

    @property
    @abstractmethod
    def most_tokens(self) -> int:
        """Of one span."""

    @abstractmethod
    def cut(self, processor: Any, image: Any) -> tuple[str, list[Tile]]:
        """Return what stands for the image in a prompt, and its tiles."""

    def sizes(self, buckets: Sequence[int]) -> list[int]:
        """Return the numbers of tokens that a tile may be padded to, in order."""
        return [self.most_tokens]

    def blank(self, num_tokens: int) -> Tile:
        side = self.vision.count("image_size", 224)
        return Tile(np.zeros((1, 3, side, side), np.uint8), 1, num_tokens)

    def encode(self, model: Any, pixels: Tensor, tile: Tile, *, is_padded: bool) -> list[Tensor]:
        """Return the rows for the embedding, and any for the first layers, padding and all."""
        return [model.get_image_features(pixels).pooler_output[0]]


def _process(processor: Any, image: Any, **keywords: Any) -> Any:
    return processor([image], do_rescale=False, do_normalize=False, **keywords)


class Idefics3(Family):
    """Square tiles, line by line, and then the whole image at the size of one."""

    placeholder, tower_modules = "<image>", ("vision_model", "connector")
    processor_name = "Idefics3ImageProcessorPil"
    _FENCE = "<fake_token_around_image>"

    @property
    def _side(self) -> int:
        return self.vision.count("image_size", 224) // self.vision.count("patch_size", 32)

    @property
    def most_patches(self) -> int:
        return self._side**2

    @property
    def most_tokens(self) -> int:
        return self.most_patches // self.fields.count("scale_factor", 2) ** 2

    def cut(self, processor: Any, image: Any) -> tuple[str, list[Tile]]:
        done = _process(processor, image, return_row_col_info=True, do_pad=False)
        tokens, lines = self.placeholder * self.most_tokens, []
        for row in range(1, done["rows"][0][0] + 1):
            columns = range(1, done["cols"][0][0] + 1)
            lines.append("".join(f"{self._FENCE}<row_{row}_col_{n}>{tokens}" for n in columns))
        whole = f"{self._FENCE}<global-img>{tokens}{self._FENCE}"
        text = "\n".join([*lines, "", whole]) if lines else whole
        return text, [Tile(x[None].copy(), 1, self.most_tokens) for x in done["pixel_values"][0]]

    def encode(self, model: Any, pixels: Tensor, tile: Tile, *, is_padded: bool) -> list[Tensor]:
        return [model.connector(model.vision_model(pixels).last_hidden_state)[0]]


class SmolVlm(Idefics3):
    processor_name = "SmolVLMImageProcessorPil"


class Gemma3(Family):
    """One square of a fixed size."""

    placeholder, tower_modules = "<start_of_image>", ("vision_tower", "multi_modal_projector")
    processor_name = "Gemma3ImageProcessorPil"

    @property
    def most_patches(self) -> int:
        return (self.vision.count("image_size", 224) // self.vision.count("patch_size", 16)) ** 2

    @property
    def most_tokens(self) -> int:
        return self.fields.count("mm_tokens_per_image", 256)

    def cut(self, processor: Any, image: Any) -> tuple[str, list[Tile]]:
        (pixels,) = _process(processor, image, do_pan_and_scan=False)["pixel_values"]
        text = f"\n\n{self.placeholder}{'<image_soft_token>' * self.most_tokens}<end_of_image>\n\n"
        return text, [Tile(pixels[None], 1, self.most_tokens)]


class Qwen(Family):
    """The image at about its own size, in patches."""

    placeholder, tower_modules = "<|image_pad|>", ("visual",)
    processor_name = "Qwen2VLImageProcessorPil"

    @property
    def _merge(self) -> int:
        return self.vision.count("spatial_merge_size", 2)

    @property
    def most_patches(self) -> int:
        return self.most_tokens * self._merge**2

    @property
    def most_tokens(self) -> int:
        return self.options.max_tokens

    def cut(self, processor: Any, image: Any) -> tuple[str, list[Tile]]:
        most = min(processor.size["longest_edge"], self.most_patches * processor.patch_size**2)
        size = {"shortest_edge": min(processor.size["shortest_edge"], most), "longest_edge": most}
        done = _process(processor, image, size=size)
        _, height, width = (int(side) // self._merge for side in done["image_grid_thw"][0])
        if height * width > self.most_tokens:  # A side is at least one token, and is rounded up.
            raise RequestError(
                f"The image needs {height * width} tokens, and images.max_tokens is "
                f"{self.most_tokens}. Crop it nearer to a square.",
                "messages",
            )
        patches = done["pixel_values"]
        tile = Tile(patches.reshape(len(patches), 3, -1), height, width)
        return self.placeholder * (height * width), [tile]

    def sizes(self, buckets: Sequence[int]) -> list[int]:
        return sorted({min(each, self.most_tokens) for each in (*buckets, self.most_tokens)})

    def blank(self, num_tokens: int) -> Tile:
        values = (
            self.vision.count("temporal_patch_size", 2) * self.vision.count("patch_size", 16) ** 2
        )
        return Tile(np.zeros((num_tokens * self._merge**2, 3, values), np.uint8), 1, num_tokens)

    def encode(self, model: Any, pixels: Tensor, tile: Tile, *, is_padded: bool) -> list[Tensor]:
        from bedplate_transformers.images.qwen import encode_patches

        return encode_patches(
            model.visual, pixels.flatten(1), tile.height, tile.width, is_padded=is_padded
        )


FAMILIES: Mapping[str, type[Family]] = {
    "idefics3": Idefics3,
    "smolvlm": SmolVlm,
    "gemma3": Gemma3,
    **dict.fromkeys(("qwen3_vl", "qwen3_5", "qwen3_5_moe"), Qwen),
}
"""By `model_type`."""
