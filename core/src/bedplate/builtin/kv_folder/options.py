"""The options of the `folder` connector."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import ByteSize, Field, field_validator

from bedplate.plugin import Options


class FolderOptions(Options):
    path: Path | None = Field(None, description="The shared folder. It is made if need be.")
    max_size: ByteSize = Field(
        ByteSize(10 << 30), ge=1, description="Most bytes of entries in it, such as 10GiB."
    )
    role: Literal["both", "producer", "consumer"] = Field(
        "both", description="A producer only writes, and a consumer only reads."
    )

    @field_validator("path", mode="before")
    @classmethod
    def _refuse_blank(cls, path: object) -> object:
        if isinstance(path, str) and not path.strip():
            raise ValueError("should name a folder")
        return path
