"""The options `draft.*`."""

from __future__ import annotations

from pydantic import Field

from bedplate.plugin import Options


class DraftOptions(Options):
    model: str | None = Field(
        None, min_length=1, description="Smaller model of the same vocabulary. Default: the target."
    )
    quantization: str = Field(
        "auto", description="The draft's, or 'none'. 'auto' is int8, or int4 for the target's copy."
    )
    device: str = Field("cpu", description="Where the draft model runs.")
    max_draft: int = Field(8, ge=1, le=64, description="Most tokens in one draft.")
