"""Kernel blocks: ATB's attention takes small blocks, so each of the scheduler's may be several."""

from __future__ import annotations

from collections.abc import Sequence

from bedplate.plugin import AttentionSpec, Config

LANES = 16
"""The NZ format stores features in strips of this many."""
LARGEST_HEAD = 256
KERNEL_BLOCK_SIZES = (128, 64)
_MOST_VALUES = 16384


def attention_specs(config: Config) -> Sequence[AttentionSpec]:
    return [layer for layer in config.model.layers if isinstance(layer, AttentionSpec)]


def kernel_block_size(config: Config) -> int:
    head_size = max((spec.head_size for spec in attention_specs(config)), default=LANES)
    return next(
        size
        for size in KERNEL_BLOCK_SIZES
        if size * head_size <= _MOST_VALUES and config.settings.block_size % size == 0
    )


def split_table(table: Sequence[int], ratio: int) -> list[int]:
    """Return the kernel blocks of a block table. Slot numbers are the same in both."""
    return [block * ratio + part for block in table for part in range(ratio)]
