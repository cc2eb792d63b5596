"""The settings that this device changes or refuses, before torch is imported."""

from __future__ import annotations

import os
from collections.abc import Iterator

from bedplate.plugin import Adjustment, Config, LatentAttentionSpec, SettingsError, UnsupportedError
from bedplate_cpu.host import find_architecture

_KEYS_PER_STRIP = 16
_BEST_BLOCK_SIZE = 64
_CACHE_VARIABLE = "VLLM_CPU_KVCACHE_SPACE"


def refuse_unsupported(config: Config) -> None:
    refusals = find_architecture().refusals
    if config.dtype in refusals:
        raise UnsupportedError(
            f"Device 'cpu' cannot use dtype={config.dtype!r}: {refusals[config.dtype]}. "
            "Set dtype to float16 or float32."
        )
    is_latent = any(isinstance(layer, LatentAttentionSpec) for layer in config.model.layers)
    if is_latent and config.kv_cache_dtype in ("fp8", "int16", "int8"):
        raise UnsupportedError(
            f"Device 'cpu' has no kv_cache_dtype={config.kv_cache_dtype!r} for latent attention. "
            "Leave it out."
        )


def adjustments(config: Config) -> Iterator[Adjustment]:
    settings = config.settings
    if config.is_default("block_size"):
        reason = "attention reads longer runs of adjacent keys"
        yield Adjustment(setting="block_size", value=_BEST_BLOCK_SIZE, reason=reason)
    elif shortfall := -settings.block_size % _KEYS_PER_STRIP:
        reason = f"the cache stores keys {_KEYS_PER_STRIP} side by side"
        yield Adjustment(setting="block_size", value=settings.block_size + shortfall, reason=reason)

    if settings.kv_cache_dtype == "auto" and config.dtype == "bfloat16" and config.model.has_blocks:
        reason = "it is eight times as precise as bfloat16, and has scales for range"
        yield Adjustment(setting="kv_cache_dtype", value="float16", reason=reason)

    if settings.kv_cache_memory_bytes is None and (gibibytes := _read_cache_variable()):
        reason = f"{_CACHE_VARIABLE} is {gibibytes}"
        yield Adjustment(setting="kv_cache_memory_bytes", value=gibibytes << 30, reason=reason)


def _read_cache_variable() -> int:
    """Zero, as in vLLM, leaves the size to the engine."""
    text = os.environ.get(_CACHE_VARIABLE, "").strip() or "0"
    if not text.isdecimal() or len(text) > 9:
        raise SettingsError(
            f"{_CACHE_VARIABLE} is {text[:40]!r}, but it takes a whole number of GiB, such as 4. "
            "For other sizes, unset it and set kv_cache_memory_bytes."
        )
    return int(text)
