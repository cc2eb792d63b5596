"""The settings that this device changes or refuses, before torch is imported."""

from __future__ import annotations

from collections.abc import Iterator

from bedplate.plugin import Adjustment, Config, LatentAttentionSpec, UnsupportedError
from bedplate_npu310p.blocks import KERNEL_BLOCK_SIZES, LANES, LARGEST_HEAD, attention_specs

_MOST_SEQUENCES = 2000
_MOST_QUERY_FEATURES = 16384


def refuse_unsupported(config: Config) -> None:
    for layer in config.model.layers:
        if isinstance(layer, LatentAttentionSpec):
            raise UnsupportedError(
                f"{config.model.architecture} has latent attention (MLA), for which the 310P has "
                "no kernel. Choose another model or device."
            )
    for layer in attention_specs(config):
        if layer.head_size > LARGEST_HEAD or layer.head_size % LANES:
            raise UnsupportedError(
                f"This model's head size is {layer.head_size}, but attention on the 310P takes "
                f"multiples of {LANES} up to {LARGEST_HEAD}. Choose another model or device."
            )
        heads = layer.num_heads // config.settings.tensor_parallel_size
        if heads * layer.head_size > _MOST_QUERY_FEATURES:
            raise UnsupportedError(
                f"A chip would have {heads} heads of {layer.head_size} features, but attention on "
                f"the 310P takes {_MOST_QUERY_FEATURES} in all. Raise tensor_parallel_size."
            )


def adjustments(config: Config) -> Iterator[Adjustment]:
    if config.settings.max_num_seqs > _MOST_SEQUENCES and attention_specs(config):
        reason = "the 310P's attention takes no more in a step"
        yield Adjustment(setting="max_num_seqs", value=_MOST_SEQUENCES, reason=reason)
    if config.dtype != "float16":
        reason = "the 310P's attention takes only float16"
        if config.dtype == "bfloat16":
            reason = "the 310P has no bfloat16"
        yield Adjustment(setting="dtype", value="float16", reason=reason)
    if config.settings.kv_cache_dtype in ("bfloat16", "float32"):
        reason = "the 310P's attention takes only float16"
        yield Adjustment(setting="kv_cache_dtype", value="float16", reason=reason)
    if config.model.state_size and config.settings.mamba_cache_dtype != "float16":
        reason = "the 310P keeps its caches in float16"
        yield Adjustment(setting="mamba_cache_dtype", value="float16", reason=reason)

    largest, smallest = KERNEL_BLOCK_SIZES
    block_size = config.settings.block_size
    if config.is_default("block_size"):
        yield Adjustment(setting="block_size", value=largest, reason="the largest kernel block")
    elif block_size % smallest:
        reason = f"a block is made of kernel blocks of {smallest} or {largest} tokens"
        yield Adjustment(
            setting="block_size", value=block_size + -block_size % smallest, reason=reason
        )
