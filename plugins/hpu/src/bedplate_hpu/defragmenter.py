"""Keeping the blocks in use at the start of the cache, for contiguous mode to slice."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import count

_SLACK_BLOCKS = 32
SWAP_SIZES = (8, 16, 32, 64, 128, 256, 512)
"""The numbers of pairs that a swap is padded to."""


def plan_swaps(used: Collection[int]) -> list[tuple[int, int]]:
    """Pair the highest used places with the lowest others, once there is too much between."""
    if not used or max(used) - _SLACK_BLOCKS <= len(used):
        return []
    highest = sorted(used, reverse=True)[: SWAP_SIZES[-1]]
    lowest = (place for place in count(1) if place not in used)
    return [(high, low) for high, low in zip(highest, lowest, strict=False) if low < high]


class BlockPlaces:
    """Where each of the scheduler's blocks lies in the cache.

    Blocks trade places, so one that a step does not mention keeps its contents too.
    """

    def __init__(self) -> None:
        self._place_of: dict[int, int] = {}
        self._block_at: dict[int, int] = {}

    def __getitem__(self, block: int) -> int:
        return self._place_of.get(block, block)

    def swap(self, pairs: Sequence[tuple[int, int]]) -> None:
        for pair in pairs:
            blocks = [self._block_at.get(place, place) for place in pair]
            for block, place in zip(blocks, reversed(pair), strict=True):
                self._place_of[block], self._block_at[place] = place, block
