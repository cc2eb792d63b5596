"""`BlockPool`: allocates the KV cache's blocks, and keeps the prefix cache."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Shrinkage(NamedTuple):
    """How to compact a cache: copy each `(source, target)`, then keep `num_kept` blocks."""

    moves: list[tuple[int, int]]
    num_kept: int


class BlockPool:
    """A reference-counted pool of blocks. A published block can be found until it is reused.

    It keeps nothing for a block that was never used, so the pool's size costs nothing.
    An idle block is a published one that nobody holds. Once they outnumber `max_idle` plus the
    blocks of the longest sequence so far, the oldest is reused before a new block is touched.
    """

    def __init__(self, num_blocks: int, max_idle: int | None = None) -> None:
        self.num_blocks = num_blocks
        self.max_idle = max_idle
        self._longest = 0
        self._num_touched = 0
        self._holders: dict[int, int] = {}
        self._blank: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_used(self) -> int:
        return len(self._holders)

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._holders)

    def allocate(self) -> int:
        """Return a block for the caller alone. One must be free."""
        # Used blocks go first, since the system backs a page only once it is touched.
        if self._blank:
            block = self._blank.pop()
        elif self._num_touched < self.num_blocks and len(self._evictable) <= self._idle_bound:
            block = self._num_touched
            self._num_touched += 1
        else:
            block = self._evict()
        self._holders[block] = 1
        return block

    def publish(self, block: int, prefix_hash: bytes) -> None:
        """Offer a full, computed block for reuse, unless an equal one on offer is held."""
        if (equal := self._block_by_hash.get(prefix_hash)) is not None:
            if equal in self._holders:
                return
            # The idle one would be evicted by its own age, although its prefix is in use again.
            del self._evictable[equal], self._hash_by_block[equal]
            self._blank.append(equal)
        self._block_by_hash[prefix_hash] = block
        self._hash_by_block[block] = prefix_hash

    def find(self, prefix_hashes: Iterable[bytes]) -> list[int]:
        """Return the published blocks of these hashes, up to the first that has none."""
        blocks = []
        for prefix_hash in prefix_hashes:
            block = self._block_by_hash.get(prefix_hash)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def count_unheld(self, blocks: Iterable[int]) -> int:
        """Return how far `share` would lower `num_free`."""
        return sum(block not in self._holders for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        """Hold blocks that `find` returned."""
        for block in blocks:
            self._evictable.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def release(self, blocks: Sequence[int]) -> None:
        """Let go of one sequence's blocks."""
        self._longest = max(self._longest, len(blocks))
        # Backwards, so that the tail is evicted first: it is of no use without the head.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._hash_by_block:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def shrink(self) -> Shrinkage | None:
        """After a burst, keep only the newest idle blocks, under the lowest numbers.

        No block may be held. Return what the cache must do to match, or None if little is to gain.
        """
        num_kept = self._idle_bound
        if self._num_touched <= num_kept + self._longest:  # as many as lone requests touch
            return None
        while len(self._evictable) > num_kept:
            self._evict()
        self._blank = [block for block in reversed(range(num_kept)) if block not in self._evictable]
        moves = {block: self._blank.pop() for block in self._evictable if block >= num_kept}
        for source, target in moves.items():
            self._hash_by_block[target] = prefix_hash = self._hash_by_block.pop(source)
            self._block_by_hash[prefix_hash] = target
        self._evictable = OrderedDict.fromkeys(moves.get(block, block) for block in self._evictable)
        self._num_touched = num_kept
        return Shrinkage(list(moves.items()), num_kept)

    @property
    def _idle_bound(self) -> int:
        # The longest sequence always fits, so that a conversation finds its previous turn.
        return self.num_blocks if self.max_idle is None else self.max_idle + self._longest

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._block_by_hash[self._hash_by_block.pop(block)]
        return block
