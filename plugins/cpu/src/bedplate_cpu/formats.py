"""Which format each kind of matrix is packed in."""

from __future__ import annotations

from collections.abc import Mapping

from bedplate.plugin import Config
from bedplate_cpu._native import Format
from bedplate_cpu.options import CpuOptions

# AVX-512 without VNNI needs two instructions for int16, and has only two ports to run them.
_LEVELS_WITH_FAST_INT16 = ("avx2", "avx2_vnni", "avx512_vnni", "amx")
_LEVELS_WITH_BFLOAT16 = ("amx", "neon_bf16")


def choose_formats(config: Config, level: str) -> dict[str, Format]:
    """Return the format of each role that is a matrix."""
    plain = Format[config.dtype]
    if quantization := config.settings.quantization:
        # The head's errors go straight into the logits, so it never has fewer than 8 bits.
        linear, head = Format[quantization], Format.int8
    else:
        arithmetic = config.options(CpuOptions).arithmetic
        is_faster = level in _LEVELS_WITH_FAST_INT16 and not _splits_inputs(plain, level)
        wants_int16 = is_faster if arithmetic == "auto" else arithmetic == "int16"
        linear = head = Format.int16 if wants_int16 and plain is not Format.float32 else plain
    # A table that is only looked up gains no speed from integers.
    return {
        "embedding": plain,
        "head": head,
        "linear": linear,
        "stack": linear,
        "router": Format.float32,
    }


def _splits_inputs(stored: Format, level: str) -> bool:
    return stored is Format.bfloat16 and level in _LEVELS_WITH_BFLOAT16


def describe_formats(formats: Mapping[str, Format], level: str) -> str:
    plain, linear = formats["embedding"].name, formats["linear"]
    if _splits_inputs(linear, level):
        return f"{plain}, multiplied by two bfloat16 for each input"
    return {
        Format.int16: f"{plain}, multiplied as scaled int16",
        Format.int8: f"int8, from {plain}",
        Format.int4: f"int4 with an int8 head, from {plain}",
    }.get(linear, f"{plain}, multiplied as float32")
