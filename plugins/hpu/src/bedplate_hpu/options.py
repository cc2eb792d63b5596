"""The plugin's own options."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PlainValidator, field_validator

from bedplate.plugin import Options
from bedplate_hpu.fp8.config import QuantConfig, read_quant_config

Size = Annotated[int, Field(ge=1, le=2**24)]


def _read_quant_config(given: object) -> QuantConfig | None:
    if given is None or isinstance(given, QuantConfig):
        return given
    if not isinstance(given, str | os.PathLike):
        raise ValueError("it should be the path of a JSON file")
    try:
        return read_quant_config(Path(given).expanduser().absolute()) if given else None
    except (OSError, ValueError, RuntimeError) as error:
        is_inherited = given == os.environ.get("QUANT_CONFIG", "").strip()
        raise ValueError(f"{error}{'. It comes from QUANT_CONFIG' * is_inherited}") from None


class HpuOptions(Options):
    per_load = ("quant_config",)

    mode: Literal["compile", "lazy", "eager"] = Field(
        "compile", description="torch.compile, HPU graphs in lazy mode, or op by op."
    )
    graph_reserve: float = Field(
        0.1, ge=0, lt=1, description="Share of the usable memory that is kept for graphs."
    )
    contiguous: bool | None = Field(
        None, description="Decode from a slice of the cache. Default: if prefix caching is off."
    )
    full_graph: bool = Field(False, description="Fail if a layer does not compile to one graph.")
    layers_per_launch: Size = Field(1, description="In lazy mode, layers for each `mark_step`.")
    recipe_cache: Path | None = Field(None, description="A folder that keeps compiled graphs.")
    recipe_cache_mb: Size = Field(8192, description="The most that the folder may hold.")

    quant_config: Annotated[QuantConfig | None, PlainValidator(_read_quant_config)] = Field(
        default_factory=lambda: os.environ.get("QUANT_CONFIG", "").strip(),
        validate_default=True,
        description="Neural Compressor's JSON file, which says to measure or to quantise to FP8.",
    )
    dynamic_kv_scales: bool = Field(
        False, description="Give an fp8 cache a scale for each token, even if it was measured."
    )
    halve_fp8: bool = Field(
        True, description="On a Gaudi 2, halve a checkpoint's FP8 values, made for a range of 448."
    )

    bucketing: Literal["exponential", "linear"] = Field(
        "exponential", description="How the sizes on each axis are spaced."
    )
    prompt_query_min: Size | None = None
    prompt_query_step: Size | None = None
    prompt_query_max: Size | None = None
    prompt_context_min: int | None = Field(None, ge=0, le=2**24)
    prompt_context_step: Size | None = None
    prompt_context_max: int | None = Field(None, ge=0, le=2**24)
    decode_batch_min: Size | None = None
    decode_batch_step: Size | None = None
    decode_batch_max: Size | None = None
    decode_blocks_min: Size | None = None
    decode_blocks_step: Size | None = None
    decode_blocks_max: Size | None = None
    image_bucket_step: Size = Field(
        256, description="An image of no fixed size is padded to a multiple of this many tokens."
    )

    @field_validator("bucketing", mode="before")
    @classmethod
    def _spell_out(cls, value: object) -> object:
        return {"exp": "exponential", "lin": "linear"}.get(str(value), value)

    @field_validator("recipe_cache")
    @classmethod
    def _check_folder(cls, folder: Path | None) -> Path | None:
        if folder is None:
            return None
        folder = Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111
        if "," in str(folder):
            raise ValueError("the Gaudi software cannot take a path that has a comma")
        if folder.is_file():
            raise ValueError("it is a file; name a folder")
        return folder
