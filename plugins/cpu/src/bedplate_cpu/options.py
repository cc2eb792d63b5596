"""The plugin's own options."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from pydantic import Field, NonNegativeInt, field_validator

from bedplate.plugin import Options

_X86: TypeAlias = Literal["avx2", "avx2_vnni", "avx512", "avx512_vnni", "amx"]
_Arm: TypeAlias = Literal["neon", "neon_dotprod", "neon_i8mm", "neon_bf16"]


class CpuOptions(Options):
    kernels: Literal["auto", "portable", _X86, _Arm] = Field(
        "auto", description="Instruction set. 'auto' takes the best that the processor has."
    )
    arithmetic: Literal["auto", "float32", "int16"] = Field(
        "auto", description="How 16-bit weights are multiplied. 'auto' takes the faster."
    )
    threads: int | None = Field(
        None, ge=1, le=1024, description="Default: physical cores, within the CPU quota."
    )
    numa_nodes: tuple[NonNegativeInt, ...] = Field((), description="Default: all of them.")
    bind_threads: bool | None = Field(
        None, description="Pin threads to cores. Default: on machines with several NUMA nodes."
    )

    @field_validator("numa_nodes", mode="before")
    @classmethod
    def _split_nodes(cls, value: Any) -> Any:
        return str(value).replace(",", " ").split() if isinstance(value, str | int) else value
