"""The limits on images."""

from __future__ import annotations

from pydantic import ByteSize, Field

from bedplate.plugin import Options


class ImageOptions(Options):
    max_bytes: ByteSize = Field(
        default=ByteSize(32 << 20), ge=1, le=256 << 20, description="Largest file of an image."
    )
    # Pillow itself warns above 89 million.
    max_pixels: int = Field(
        default=64 << 20, ge=1, le=89_000_000, description="Most pixels in an image."
    )
    max_tokens: int = Field(
        default=2048,
        ge=4,
        le=16384,
        description="Most tokens of an image, where they follow its size. It is scaled to fit.",
    )
    cache_tokens: int = Field(
        default=8192, ge=1, le=2**24, description="Image tokens that the encoder cache holds."
    )
