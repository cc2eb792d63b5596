"""`CacheManager`: the blocks and the recurrent state that each of a replica's sequences holds."""

from __future__ import annotations

from itertools import chain, zip_longest
from typing import NamedTuple

from bedplate.engine.block_pool import BlockPool
from bedplate.engine.request import Sequence
from bedplate.engine.snapshots import StateSlots
from bedplate.plugin import Config

# A template's opening of the reply is at most this long. The next turn may render it otherwise.
_REPLY_OPENING_TOKENS = 16


class Hit(NamedTuple):
    """What the prefix cache has of a sequence."""

    num_blocks: int
    """How many blocks' worth of its tokens need not be computed."""
    blocks: list[list[int]]
    """For each group, those of them that its window still needs."""
    fork: int
    """How many it shares with an earlier sequence. Any beyond `num_blocks` lack a snapshot."""


class CacheManager:
    """Gives a sequence a block table for each cache group, and a state slot.

    A group without a window gets blocks for the whole prompt at once, so that it cannot get stuck
    halfway. One with a window gets as many as it will ever hold, and trades old ones for new.
    """

    def __init__(self, config: Config, num_blocks: int, max_idle_blocks: int | None) -> None:
        settings = config.settings
        self.pool = BlockPool(num_blocks, max_idle_blocks)
        self.slots = StateSlots(settings.max_num_seqs, config.num_state_slots)
        self._has_state = bool(config.num_state_slots)
        self._size, self._is_caching = settings.block_size, settings.enable_prefix_caching
        self._may_cut = settings.enable_chunked_prefill
        self._windows = [group.window for group in config.cache_groups]
        self._most_blocks = [config.max_window_blocks(window) for window in self._windows]
        self._suffixes = [b"%d" % number for number in range(len(self._windows))]
        self.num_groups = len(self._windows)

    def find(self, sequence: Sequence) -> Hit:
        """Return the longest prefix that every group has, and that has any snapshot it needs."""
        hashes = self.reusable_hashes(sequence)
        count = len(hashes)
        for group, window in enumerate(self._windows):
            if window is None:
                count = len(self._published(group, hashes[:count]))
        fork = count
        while count and (shorter := self._next_candidate(hashes, count)) < count:
            count = shorter
        firsts = (self._first_needed(window, count * self._size) for window in self._windows)
        return Hit(count, [self._published(n, hashes[x:count]) for n, x in enumerate(firsts)], fork)

    def reusable_hashes(self, sequence: Sequence) -> list[bytes]:
        if not self._is_caching:
            return []
        # The cache holds no logits, so a position whose row is owed must be computed.
        return sequence.prefix_hashes(self._size)[: sequence.next_row // self._size]

    def upcoming_hashes(self, sequence: Sequence) -> list[bytes]:
        """Return the hashes of the blocks that it has yet to publish."""
        if not self._is_caching:
            return []
        return sequence.prefix_hashes(self._size)[sequence.num_computed // self._size :]

    def cost(self, sequence: Sequence, hit: Hit) -> int:
        """Return how far `admit` would lower the number of free blocks."""
        lengths = self._lengths(len(sequence.token_ids), hit.num_blocks * self._size)
        num_fresh = sum(lengths) - self.num_groups * hit.num_blocks
        return num_fresh + self.pool.count_unheld(chain(*hit.blocks))

    def admit(self, sequence: Sequence, hit: Hit) -> None:
        self.pool.share(chain(*hit.blocks))
        scratch = [self.pool.num_blocks]
        sequence.tables = [scratch * (hit.num_blocks - len(x)) + x for x in hit.blocks]
        sequence.num_computed = hit.num_blocks * self._size
        self.grow(sequence, len(sequence.token_ids))
        if self._has_state:
            hashes = self.reusable_hashes(sequence)[: hit.num_blocks]
            sequence.state_slot = self.slots.allocate(hashes[-1] if hashes else None)
        if self.slots.has_snapshots and self._is_caching:
            last = len(sequence.token_ids) - 1
            counts = hit.fork, (last - _REPLY_OPENING_TOKENS) // self._size, last // self._size
            sequence.stops = sorted({n * self._size for n in counts if n > hit.num_blocks})

    def shortfall(self, sequence: Sequence, num_tokens: int) -> int:
        """Return how many blocks `grow` would take."""
        lengths = self._lengths(num_tokens, sequence.num_computed)
        return sum(max(0, n - len(x)) for n, x in zip(lengths, sequence.tables, strict=True))

    def grow(self, sequence: Sequence, num_tokens: int) -> None:
        """Extend its tables to this many tokens, or as far as their windows let them."""
        lengths = self._lengths(num_tokens, sequence.num_computed)
        for length, table in zip(lengths, sequence.tables, strict=True):
            table += [self.pool.allocate() for _ in range(length - len(table))]
        sequence.capacity = min(map(len, sequence.tables)) * self._size

    def reach(self, sequence: Sequence) -> int:
        """Return the position at which its next chunk must end, at the latest."""
        if sequence.stops and self._may_cut:
            return min(sequence.capacity, sequence.stops[0])
        return sequence.capacity

    def room(self, sequence: Sequence) -> int:
        """Return the length that the free blocks would let it grow to now."""
        lengths = self._lengths(sequence.max_len, sequence.num_computed)
        affordable = sequence.capacity // self._size + self.pool.num_free // self.num_groups
        return min(sequence.max_len, min(affordable, *lengths) * self._size)

    def commit(self, sequence: Sequence, start: int, end: int) -> None:
        """Record that these positions ran. Only now may others reuse the blocks that they fill."""
        size = self._size
        sequence.num_computed = end
        if self._is_caching and start // size < end // size:
            hashes = sequence.prefix_hashes(size)
            for index in range(start // size, end // size):
                for table, suffix in zip(sequence.tables, self._suffixes, strict=True):
                    self.pool.publish(table[index], hashes[index] + suffix)
            if self.slots.has_snapshots:
                self._take_snapshot(sequence, hashes[end // size - 1])
        for window, table in zip(self._windows, sequence.tables, strict=True):
            if window is not None:
                left = slice(self._first_needed(window, start), self._first_needed(window, end))
                self.pool.release(table[left])
                table[left] = [self.pool.num_blocks] * (left.stop - left.start)

    def trim(self, sequence: Sequence) -> None:
        """Free the blocks beyond what is computed, such as those of rejected draft tokens."""
        num_kept = -(-sequence.num_computed // self._size)
        self.pool.release([block for table in sequence.tables for block in table[num_kept:]])
        sequence.tables = [table[:num_kept] for table in sequence.tables]
        sequence.capacity = num_kept * self._size

    def release(self, sequence: Sequence) -> None:
        # By position, since the pool evicts a sequence's last blocks first.
        blocks = chain.from_iterable(zip_longest(*sequence.tables, fillvalue=self.pool.num_blocks))
        self.pool.release([block for block in blocks if block != self.pool.num_blocks])
        if self._has_state:
            self.slots.release(sequence.state_slot)
        sequence.tables, sequence.stops, sequence.latest_snapshot = [], [], None
        sequence.num_computed = sequence.capacity = 0

    def _take_snapshot(self, sequence: Sequence, prefix_hash: bytes) -> None:
        """Keep the state at each of its stops, and at the latest full block of its reply."""
        end, stops = sequence.num_computed, sequence.stops
        sequence.stops = [stop for stop in stops if stop > end]
        if end % self._size:
            return
        if end in stops:
            self.slots.save(sequence.state_slot, prefix_hash)
        elif not sequence.stops:
            is_new = prefix_hash not in self.slots  # If not, it is another's to supersede.
            self.slots.save(sequence.state_slot, prefix_hash, sequence.latest_snapshot)
            sequence.latest_snapshot = prefix_hash if is_new else sequence.latest_snapshot

    def _next_candidate(self, hashes: list[bytes], count: int) -> int:
        """Return `count` if a sequence can start after that many blocks, or the next to try."""
        if self._has_state and hashes[count - 1] not in self.slots:
            return count - 1
        for group, window in enumerate(self._windows):
            if window is not None:
                first = self._first_needed(window, count * self._size)
                if (end := first + len(self._published(group, hashes[first:count]))) < count:
                    return end
        return count

    def _published(self, group: int, hashes: list[bytes]) -> list[int]:
        suffix = self._suffixes[group]
        return self.pool.find(each + suffix for each in hashes)

    def _first_needed(self, window: int | None, position: int) -> int:
        """Return the first block that the token at this position attends to."""
        return 0 if window is None else max(0, position - window + 1) // self._size

    def _lengths(self, num_tokens: int, num_computed: int) -> list[int]:
        """Return how long each table should be."""
        count = -(-num_tokens // self._size)
        return [
            count if window is None else min(count, self._first_needed(window, num_computed) + most)
            for window, most in zip(self._windows, self._most_blocks, strict=True)
        ]
