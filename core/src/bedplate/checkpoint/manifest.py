"""The manifest that marks a folder as a saved checkpoint. `docs/checkpoints.md` has the format."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from bedplate.modeling.fields import read_json
from bedplate.plugin import DType, ModelError, UnsupportedError

MANIFEST = "bedplate_manifest.json"
VERSION = 1
SAVE_AGAIN = "Copy the checkpoint again, or save it anew."


def is_plain_name(name: object) -> bool:
    """Whether `name` is a visible file's name with no folder in it, on any operating system."""
    return isinstance(name, str) and re.fullmatch(r"\w[\w.+-]{0,199}", name, re.ASCII) is not None


def _check_name(name: str) -> str:
    if not is_plain_name(name):
        raise ValueError("should be a plain file name")
    return name


class Part(BaseModel, frozen=True, defer_build=True):
    """One safetensors file of a saved checkpoint."""

    rank: int
    size_bytes: int
    sha256: str


class ShardManifest(BaseModel, frozen=True, defer_build=True):
    """The settings that a checkpoint was saved with, and its parts."""

    version: int = Field(ge=1)
    dtype: DType
    quantization: str | None
    tensor_parallel_size: int
    pipeline_parallel_size: int
    described: bool = False
    """Whether `bedplate_describe_model` gave the class, whose own names the weights then have."""
    added_biases: list[str] = []
    schemes: dict[str, str]
    """Each weight's storage scheme, by the weight's name."""
    parts: dict[Annotated[str, AfterValidator(_check_name)], Part]


def read_manifest(folder: Path) -> ShardManifest | None:
    """Return the folder's manifest, or None if the folder is not a saved checkpoint."""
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
