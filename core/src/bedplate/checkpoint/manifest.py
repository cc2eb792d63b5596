"""The file that makes a folder a sharded checkpoint. `docs/checkpoints.md` describes it."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from bedplate.checkpoint.files import is_plain_name
from bedplate.modeling.fields import read_json
from bedplate.plugin import DType, ModelError, UnsupportedError

MANIFEST = "bedplate_manifest.json"
VERSION = 1
SAVE_AGAIN = "Copy the checkpoint again, or save it anew."


def _check_name(name: str) -> str:
    if not is_plain_name(name):
        raise ValueError("should be a plain file name")
    return name


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Part(_Record):
    rank: int
    size_bytes: int
    sha256: str


class ShardManifest(_Record):
    version: int = Field(ge=1)
    dtype: DType
    quantization: str | None
    tensor_parallel_size: int
    pipeline_parallel_size: int
    schemes: dict[str, str]
    """By the name of the weight."""
    parts: dict[Annotated[str, AfterValidator(_check_name)], Part]


def read_manifest(folder: Path) -> ShardManifest | None:
    """Return None for any other kind of checkpoint."""
    path = folder / MANIFEST
    if not path.exists():
        return None
    raw = read_json(path)
    if isinstance(version := raw.get("version"), int) and version > VERSION:
        raise UnsupportedError(
            f"{path} has format version {version}, but this Bedplate reads versions up to "
            f"{VERSION}. Upgrade bedplate-core."
        )
    try:
        return ShardManifest.model_validate(raw)
    except ValidationError as error:
        complaint = error.errors()[0]
        field = ".".join(map(str, complaint["loc"]))
        raise ModelError(f"{path} is damaged: {field}: {complaint['msg']}. {SAVE_AGAIN}") from None
