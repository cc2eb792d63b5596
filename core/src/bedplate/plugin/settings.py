"""The engine's settings and plugins' options, and how users' values for them are validated."""

from __future__ import annotations

import reprlib
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
)

from bedplate.plugin.errors import suggest

DType = Literal["float32", "bfloat16", "float16"]
DTYPE_BYTES: dict[DType, int] = {"float32": 4, "bfloat16": 2, "float16": 2}
MOST_ADAPTER_RANK = 1024


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _split_names(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _split_steps(value: Any) -> Any:
    steps = _split_names(value) if isinstance(value, str | list | tuple) else [value]
    return [*steps, *steps] if len(steps) == 1 else steps


def _check_steps(steps: tuple[int, ...]) -> tuple[int, ...]:
    if len(steps) != 2 or not 0 <= steps[0] <= steps[1]:
        raise ValueError("should be the first and the last step, counted from 0, such as 3,5")
    return steps


Integer = Annotated[int, BeforeValidator(_refuse_bool)]
Number = Annotated[float, BeforeValidator(_refuse_bool)]
StepRange = Annotated[
    tuple[Integer, ...], BeforeValidator(_split_steps), AfterValidator(_check_steps)
]
Names = Annotated[tuple[str, ...], BeforeValidator(_split_names)]
Count = Annotated[Integer, Field(ge=1, le=2**24)]
Bytes = Annotated[ByteSize, Field(ge=1), AfterValidator(int)]

FIXED_BY_THE_WORKERS = (
    *("device", "runner", "disabled_plugins", "simulate", "executor"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    "distributed_timeout_seconds",
)
"""Settings that loading another model cannot change, since the workers stay."""


class UserInput(BaseModel):
    """The base of the pydantic models that users fill in. Unknown names and NaN are refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Options(UserInput):
    """The base of a plugin's own options: a pydantic model whose fields all have defaults.

    Name the subclass in the plugin's `Manifest`; read it with `Config.options`.
    """

    per_load: ClassVar[tuple[str, ...]] = ()
    """The fields that a load may set. The others last as the device does."""


class Settings(UserInput):
    """How an engine runs. Plugins see these after adjustment, in `Config.settings`."""

    device: str | None = Field(None, description="Device plugin. Default: the best one present.")
    runner: Names = Field((), description="Runner plugins to put around the device's own.")
    disabled_plugins: Names = Field((), description="Installed plugins to leave out.")
    simulate: bool = Field(False, description="Run the device plugin on its stand-in SDK.")
    revision: str | None = Field(None, description="Branch, tag or commit of a hub model.")
    chat_template: Path | None = Field(
        None, description="Jinja file to use in place of the checkpoint's chat template."
    )
    dtype: Literal["auto", DType] = Field(
        "auto", description="Type of the weights. 'auto' keeps the checkpoint's."
    )
    quantization: str | None = Field(None, description="Quantise the weights while loading.")
    max_model_len: Count | None = Field(
        None, description="Most tokens in a prompt and its output. Default: the model's limit."
    )
    max_num_seqs: Count = Field(256, description="Most sequences in one step.")
    max_num_batched_tokens: Count = Field(2048, description="Most tokens in one step.")
    block_size: Count = Field(16, description="Tokens in one block of the KV cache.")
    memory_utilization: Number = Field(
        0.9, gt=0, le=1, description="Share of the device's memory that the engine may use."
    )
    kv_cache_memory_bytes: Bytes | None = Field(
        None, description="Size of the KV cache, such as 2GiB. Default: the device decides."
    )
    kv_cache_dtype: Literal["auto", DType, "int16", "int8", "fp8"] = Field(
        "auto", description="Type of cached keys and values. 'auto' lets the device decide."
    )
    mamba_cache_dtype: DType = Field(
        "float32", description="Type of the state that recurrent layers keep for each sequence."
    )
    enable_prefix_caching: bool = Field(True, description="Reuse the cache of shared prefixes.")
    max_state_snapshots: Count = Field(
        16, description="Most copies of recurrent state that prefix caching keeps."
    )
    enable_chunked_prefill: bool = Field(True, description="Spread long prompts over steps.")
    speculative: str | None = Field(
        None, description="Drafter plugin, such as ngram, whose draft tokens speed up decoding."
    )
    max_adapters: Annotated[Integer, Field(ge=1, le=256)] | None = Field(
        None, description="Slots for LoRA adapters. Default: none, or 4 if adapters are given."
    )
    max_adapter_rank: Annotated[Integer, Field(ge=1, le=MOST_ADAPTER_RANK)] = Field(
        16, description="Highest rank that a slot holds. Adapters that are given raise the default."
    )
    max_images: Annotated[Integer, Field(ge=0, le=1024)] = Field(
        16, description="Most images in a request. 0 reserves no memory for an image encoder."
    )
    enforce_eager: bool = Field(False, description="Run op by op, with no graph or recording.")
    warm_up: bool = Field(True, description="Compile or capture at start-up, not at first use.")
    tensor_parallel_size: Count = Field(1, description="Ranks that share each layer.")
    pipeline_parallel_size: Count = Field(1, description="Stages that the layers are cut into.")
    data_parallel_size: Count = Field(1, description="Replicas of the model.")
    executor: str | None = Field(
        None, description="Where workers run: in-process, mp or ray. Default: as they need."
    )
    distributed_timeout_seconds: Number = Field(
        300, gt=0, le=1e6, description="Longest wait for one of several ranks to finish a step."
    )
    kv_connector: str | None = Field(
        None, description="Plugin, such as folder, that shares cached prompts between engines."
    )
    seed: Annotated[Integer, Field(ge=0, lt=2**63)] | None = Field(
        None, description="Seed for requests that bring none. Default: a random one."
    )
    profile_dir: Path | None = Field(
        None, description="Where traces are written. Default: the current folder."
    )
    profile_steps: StepRange | None = Field(
        None, description="Trace these steps, such as 3,5 for the fourth to the sixth."
    )

    @property
    def replica_size(self) -> int:
        """The number of ranks that hold one copy of the model."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def world_size(self) -> int:
        """The number of ranks in all replicas."""
        return self.replica_size * self.data_parallel_size


def explain(
    error: ValidationError, model: type[BaseModel], noun: str, prefix: str = ""
) -> tuple[str, str | None]:
    """Return pydantic's first error as a sentence for the user, and the field at fault."""
    complaint = error.errors()[0]
    reason = complaint["msg"].removeprefix("Value error, ").rstrip(".")
    if not complaint["loc"]:
        return f"{reason}.", None
    field = str(complaint["loc"][0])
    name = prefix + field
    if complaint["type"] == "extra_forbidden":
        known = (prefix + known for known in model.model_fields)
        return f"Unknown {noun} {name!r}. {suggest(name, known)}", field
    if complaint["type"] == "missing":
        return f"The {noun} {name!r} is required.", field
    value = reprlib.repr(complaint["input"])
    return f"Invalid {noun} {name}={value}: {reason[0].lower()}{reason[1:]}.", field
