"""The settings that this device changes or refuses, before torch is imported."""

from __future__ import annotations

from collections.abc import Iterator

from bedplate.plugin import Adjustment, Config, LatentAttentionSpec, UnsupportedError
from bedplate_hpu.variables import is_switched_on, read_options

_BEST_BLOCK_SIZE = 128


def refuse_unsupported(config: Config) -> None:
    if quant_config := read_options(config).quant_config:
        quant_config.nodes_of(config)
        if quant_config.recipe.mode == "measure" and config.settings.data_parallel_size > 1:
            raise UnsupportedError(
                f"{quant_config.path} asks to measure, and replicas would write the same files. "
                "Leave out data_parallel_size."
            )
    if is_switched_on("VLLM_USE_FAKE_HPU") and not config.settings.simulate:
        raise UnsupportedError("VLLM_USE_FAKE_HPU is not read. Unset it, and use --simulate.")
    is_latent = any(isinstance(layer, LatentAttentionSpec) for layer in config.model.layers)
    if is_latent and config.kv_cache_dtype == "fp8":
        raise UnsupportedError(
            "Device 'hpu' has no kv_cache_dtype='fp8' for latent attention. Leave it out."
        )


def adjustments(config: Config) -> Iterator[Adjustment]:
    options = read_options(config)
    if config.dtype != "bfloat16":
        reason = f"Gaudi's matrix engine and fused kernels run in bfloat16, not {config.dtype}"
        yield Adjustment(setting="dtype", value="bfloat16", reason=reason)
    if config.settings.kv_cache_dtype in ("float16", "float32"):
        reason = "attention multiplies the cache as it is stored"
        yield Adjustment(setting="kv_cache_dtype", value="bfloat16", reason=reason)
    if config.is_default("block_size"):
        reason = "smaller blocks leave the matrix engine partly idle"
        yield Adjustment(setting="block_size", value=_BEST_BLOCK_SIZE, reason=reason)
    if options.mode == "eager":
        yield Adjustment(setting="enforce_eager", value=True, reason="hpu.mode is eager")
    if options.quant_config and options.quant_config.recipe.mode == "quantize":
        reason = f"{options.quant_config.path} asks for it"
        yield Adjustment(setting="quantization", value="fp8", reason=reason)
    elif options.quant_config:
        reason = f"{options.quant_config.path} asks to measure, which is done unquantised, op by op"
        yield Adjustment(setting="quantization", value=None, reason=reason)
        yield Adjustment(setting="enforce_eager", value=True, reason=reason)
        if config.kv_cache_dtype == "fp8":
            yield Adjustment(setting="kv_cache_dtype", value="bfloat16", reason=reason)
    if options.contiguous:
        reason = "in contiguous mode a block has one owner"
        yield Adjustment(setting="enable_prefix_caching", value=False, reason=reason)
    if is_switched_on("VLLM_SKIP_WARMUP") and config.is_default("warm_up"):
        yield Adjustment(setting="warm_up", value=False, reason="VLLM_SKIP_WARMUP is set")
