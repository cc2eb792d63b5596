"""The options that every Ascend device has."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field, field_validator

from bedplate.plugin import Options


class AscendOptions(Options):
    capture_sizes: tuple[Annotated[int, Field(ge=1, le=4096)], ...] = Field(
        default=(1, 2, 4, 8, 16, 32),
        min_length=1,
        max_length=64,
        description="Numbers of decoding sequences that get a graph.",
    )

    @field_validator("capture_sizes", mode="before")
    @classmethod
    def _split_sizes(cls, value: object) -> object:
        return str(value).replace(",", " ").split() if isinstance(value, str | int) else value
