"""Carries a conversation's images through its chat template.

An image becomes a tag of digits in its message's text, so it survives whatever joins or moves
messages. The template gets an image part there, with the tag after it. What the template wrote for
the part is then replaced by the image's own tokens.
"""

from __future__ import annotations

import base64
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bedplate.plugin import RequestError
from bedplate.plugin.experimental import PromptImage

_NONCE = f"{secrets.randbits(96):029d}"
_TAG = re.compile(rf"({_NONCE}\d{{9}})")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


def take_image(part: Mapping[str, Any], name: str, images: list[object]) -> str:
    """Add an image part's content to `images`, and return its tag."""
    match part:
        case {"image_url": {"url": str(url)}} | {"image_url": str(url)}:
            images.append(_read_data_url(url, name))
        case {"type": "image", "image": image} if not isinstance(image, str | None):
            images.append(image)
        case _:
            raise RequestError(
                f"{name} has an image part without an image. Send {{'type': 'image', 'image': "
                "bytes or a PIL image}, or an 'image_url' with a data URL. No path is opened.",
                "messages",
            )
    return f"{_NONCE}{len(images) - 1:09}"


def _read_data_url(url: str, name: str) -> bytes:
    if not (start := _DATA_URL.match(url)):
        raise RequestError(
            f"{name} has an image by its address, which is never fetched or opened. Send the "
            "image itself, as data:image/png;base64,...",
            "messages",
        )
    try:
        return base64.b64decode(url[start.end() :])
    except ValueError as error:
        raise RequestError(
            f"{name} has an image that is not valid base64 ({error}). Encode it again.", "messages"
        ) from None


def has_image(text: str) -> bool:
    return _NONCE in text


def as_parts(text: str) -> Iterator[dict[str, str]]:
    """Yield a text's parts as a template reads them, with an image before each tag."""
    for piece in filter(None, _TAG.split(text)):
        if has_image(piece):
            yield {"type": "image"}
        yield {"type": "text", "text": piece}


def expand_images(text: str, images: Sequence[PromptImage]) -> tuple[str, list[PromptImage]]:
    """Return a rendered prompt with each image's tokens in it, and the images in that order."""
    pieces = _TAG.split(text)
    numbers = [int(tag.removeprefix(_NONCE)) for tag in pieces[1::2]]
    is_whole = set(numbers) == set(range(len(images)))
    shown = [images[number] for number in numbers] if is_whole else []
    if not is_whole or any(
        x.placeholder not in y for x, y in zip(shown, pieces[::2], strict=False)
    ):
        raise RequestError(
            "The model's chat template leaves out an image. Put images in a user's message.",
            "messages",
        )
    for number, image in enumerate(shown):
        before, _, after = pieces[2 * number].rpartition(image.placeholder)
        pieces[2 * number] = before + image.text + after
    return "".join(pieces[::2]), shown
