"""From a file, or a caller's PIL image, to upright 8-bit RGB."""

from __future__ import annotations

import io
from typing import Any

from PIL import Image, ImageOps, UnidentifiedImageError

from bedplate.plugin import RequestError, format_bytes
from bedplate_transformers.images.options import ImageOptions

# Not all of Pillow's: some are rarely tested, and EPS would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# As in JPEG. Scaling a thin image takes memory by its length, and not by its area.
_LONGEST_SIDE = 65_535


def decode(given: object, options: ImageOptions) -> Image.Image:
    """Return a new image. The limits are checked on the header, before any pixel is decoded."""
    try:
        image = _open(given, options)
        if not 0 < image.width * image.height <= options.max_pixels:
            raise _refusal(
                f"has {image.width:,} by {image.height:,} pixels, and images.max_pixels is "
                f"{options.max_pixels:,}. Scale it to fit"
            )
        if max(image.size) > _LONGEST_SIDE:
            raise _refusal(f"has a side of over {_LONGEST_SIDE:,} pixels. Crop it")
        return _as_rgb(ImageOps.exif_transpose(image))
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise _refusal(f"is not in one of {', '.join(_FORMATS)}. Convert it") from None
    except Exception as error:  # A damaged file may raise anything from within a decoder.
        raise _refusal(f"cannot be decoded ({error}). Save it again") from error


def _open(given: Any, options: ImageOptions) -> Image.Image:
    if isinstance(given, Image.Image):
        return given
    if not isinstance(given, bytes | bytearray | memoryview):
        raise _refusal(f"is a {type(given).__name__}. Give a file's bytes, or a PIL image")
    if len(given) > options.max_bytes:
        limit = format_bytes(options.max_bytes)
        raise _refusal(f"is larger than images.max_bytes, which is {limit}. Compress it")
    return Image.open(io.BytesIO(given), formats=_FORMATS)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16 bits, and not scale.
        image = image.convert("I").point(lambda value: value / 257 + 0.5)
    if not image.has_transparency_data:
        return image.convert("RGB")
    # What is transparent is shown as white, and not as whatever colour it happens to hold.
    page = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(page, image.convert("RGBA")).convert("RGB")


def _refusal(fault: str) -> RequestError:
    return RequestError(f"The image {fault}.", "messages")
