"""Which tokens run in the next step."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeVar

from bedplate.engine.block_pool import BlockPool
from bedplate.engine.sequence import SequenceState
from bedplate.plugin import Config, Step
from bedplate.plugin.experimental import Prefix

SequenceT = TypeVar("SequenceT", bound=SequenceState)
LoadBlocks = Callable[[Prefix, int], int]
"""As `KvConnector.load`, for every rank of a replica."""


class Chunk(NamedTuple, Generic[SequenceT]):
    """One sequence's share of a step: positions `start` to `end`, with logits for the last few."""

    sequence: SequenceT
    start: int
    end: int
    num_rows: int


class Scheduler(Generic[SequenceT]):
    """Continuous batching, first come first served.

    A prompt is cut short only by a spent budget, and nothing is admitted behind it in that step.
    So only the youngest running sequences can be in mid-prompt, and age puts decodes first.

    A pipeline has a step in flight for each stage, and the sequences are shared among those.
    Every rank runs steps in order, so a block can be handed on while a step still writes to it.
    """

    def __init__(self, config: Config, num_blocks: int, load: LoadBlocks | None = None) -> None:
        self._load = load
        self._settings = config.settings
        self._block_size = config.settings.block_size
        self._max_rows = config.max_rows
        self.pool = BlockPool(num_blocks)
        self._num_slots = config.num_state_slots
        self._free_slots = list(reversed(range(self._num_slots)))
        self.running: list[SequenceT] = []  # oldest first
        self.waiting: OrderedDict[SequenceT, None] = OrderedDict()
        self.num_preemptions = 0
        # Once room has run out, nobody is admitted until somebody leaves. Trying sooner would
        # only bring back what was just preempted.
        self._is_full = False
        self._chunks: list[Chunk[SequenceT]] = []
        self._tokens_left = self._rows_left = self._seats_left = 0

    @property
    def is_idle(self) -> bool:
        return not (self.running or self.waiting)

    @property
    def num_sequences(self) -> int:
        return len(self.running) + len(self.waiting)

    def add(self, sequence: SequenceT) -> None:
        """Queue a sequence. Its `max_len` must fit the cache."""
        self.waiting[sequence] = None

    def remove(self, sequence: SequenceT) -> None:
        """Drop a finished or aborted sequence, if it is still here."""
        if sequence in self.waiting:
            del self.waiting[sequence]
        elif sequence.blocks:
            self.running.remove(sequence)
            self._release(sequence)
        self._is_full = False

    def clear(self) -> None:
        """Forget every sequence, and all that the cache holds."""
        self.running.clear()
        self.waiting.clear()
        self.pool = BlockPool(self.pool.num_blocks)
        self._free_slots = list(reversed(range(self._num_slots)))
        self._is_full = False

    def schedule(self) -> list[Chunk[SequenceT]]:
        """Return the next step's chunks: at least one, unless it is idle or has to wait."""
        self._tokens_left = self._settings.max_num_batched_tokens
        self._rows_left = self._max_rows
        most = min(self.num_sequences, self._settings.max_num_seqs)
        if self._is_full:
            most = len(self.running)
        self._seats_left = -(-most // self._settings.pipeline_parallel_size)
        for sequence in self.running:  # preemption shortens the list from its far end
            if self._is_spent:
                break
            if sequence.awaited or sequence.in_flight:
                continue
            has_room = len(sequence.token_ids) <= len(sequence.blocks) * self._block_size
            if has_room or self._grow(sequence):
                self._take_chunk(sequence)
        if self.waiting and not self._is_full:
            self._admit_waiting()
        chunks, self._chunks = self._chunks, []
        return chunks

    def add_drafts(
        self, chunks: Iterable[Chunk[SequenceT]], propose: Callable[[SequenceT, int], list[int]]
    ) -> None:
        """Give decodes the tokens, rows and blocks that `schedule` left over, for guesses.

        `propose` is told how many fit. Each draft must be ended by `drop_draft`.
        """
        for sequence, start, end, _ in chunks:
            if not start + 1 == end == len(sequence.token_ids):
                continue
            blocks = sequence.blocks
            room = min(sequence.max_len, (len(blocks) + self.pool.num_free) * self._block_size)
            limit = min(room - end, self._tokens_left, self._rows_left)
            if limit and (draft := propose(sequence, limit)):
                sequence.draft = draft
                self._tokens_left -= len(draft)
                self._rows_left -= len(draft)
                while len(blocks) * self._block_size < end + len(draft):
                    blocks.append(self.pool.allocate())

    def accept_guess(self, sequence: SequenceT) -> None:
        """Record that its newest token was the next of its draft, and so is computed already."""
        start = sequence.num_computed
        self.commit([Chunk(sequence, start, start + 1, 1)])

    def drop_draft(self, sequence: SequenceT) -> None:
        """Free the blocks that hold only rejected guesses, before anybody is preempted for them."""
        sequence.draft = ()
        num_kept = self._blocks_for(sequence.num_computed)
        self.pool.release(sequence.blocks[num_kept:])
        sequence.blocks = sequence.blocks[:num_kept]

    def build_step(self, chunks: Iterable[Chunk[SequenceT]]) -> Step:
        token_ids: list[int] = []
        rows: list[int] = []
        query_lens, cached_lens, block_tables, state_slots = [], [], [], []
        for sequence, start, end, num_rows in chunks:
            token_ids += sequence.token_ids[start:end]
            if draft := sequence.draft:
                token_ids += draft
                end += len(draft)
                num_rows += len(draft)
            rows += range(len(token_ids) - num_rows, len(token_ids))
            query_lens.append(end - start)
            cached_lens.append(start)
            state_slots.append(sequence.state_slot)
            blocks = sequence.blocks
            needed = self._blocks_for(end)
            block_tables.append(blocks if needed == len(blocks) else blocks[:needed])
        return Step(
            token_ids=token_ids,
            query_lens=query_lens,
            cached_lens=cached_lens,
            block_tables=block_tables,
            rows=rows,
            state_slots=state_slots,
        )

    def commit(self, chunks: Iterable[Chunk[SequenceT]]) -> None:
        """Record that the step ran. Only now may others reuse the blocks that it filled."""
        size = self._block_size
        is_caching = self._settings.enable_prefix_caching
        for sequence, start, end, num_rows in chunks:
            sequence.num_computed, sequence.in_flight = end, None
            sequence.next_row += num_rows
            if is_caching and start // size < end // size:
                hashes = sequence.prefix_hashes(size)
                for index in range(start // size, end // size):
                    self.pool.publish(sequence.blocks[index], hashes[index])

    def prefix_of(self, sequence: SequenceT, num_tokens: int) -> Prefix:
        """Return the whole blocks among its first tokens."""
        count = num_tokens // self._block_size
        token_ids = sequence.token_ids[: count * self._block_size]
        return Prefix(token_ids=token_ids, blocks=sequence.blocks[:count])

    @property
    def _is_spent(self) -> bool:
        return not (self._tokens_left and self._rows_left and self._seats_left)

    def _take_chunk(self, sequence: SequenceT) -> None:
        start = sequence.num_computed
        end = min(
            len(sequence.token_ids), start + self._tokens_left, sequence.next_row + self._rows_left
        )
        num_rows = max(0, end - sequence.next_row)
        self._tokens_left -= end - start
        self._rows_left -= num_rows
        self._seats_left -= 1
        sequence.in_flight = chunk = Chunk(sequence, start, end, num_rows)
        self._chunks.append(chunk)

    def _grow(self, sequence: SequenceT) -> bool:
        """Give it one more block, preempting the youngest. Return False if that was itself."""
        while not self.pool.num_free:
            youngest = self.running.pop()
            self._release(youngest)
            self.waiting[youngest] = None
            self.waiting.move_to_end(youngest, last=False)
            self.num_preemptions += 1
            self._is_full = True
            if youngest is sequence:
                return False
        sequence.blocks.append(self.pool.allocate())
        return True

    def _admit_waiting(self) -> None:
        num_before = len(self.running)
        seats = self._settings.max_num_seqs - num_before
        upcoming: set[bytes] = set()  # blocks that prompts in flight are about to publish
        for youngest in self.running[-self._settings.pipeline_parallel_size :]:
            upcoming.update(self._upcoming_hashes(youngest) if youngest.in_flight else ())
        for _, sequence in zip(range(seats), self.waiting, strict=False):
            if self._is_spent:
                break
            if sequence.awaited:
                continue
            hashes = self._reusable_hashes(sequence)
            found = self.pool.find(hashes)
            if len(found) < len(hashes) and hashes[len(found)] in upcoming:
                continue  # It keeps its seat and its place, and shares that work a step later.
            if not self._admit(sequence, found):
                break
            upcoming.update(self._upcoming_hashes(sequence))
        for sequence in self.running[num_before:]:
            del self.waiting[sequence]

    def _admit(self, sequence: SequenceT, found: list[int]) -> bool:
        """Start it with blocks for its whole prompt, so that it cannot get stuck halfway."""
        num_reused = len(found) * self._block_size
        num_new = len(sequence.token_ids) - num_reused
        if not self._settings.enable_chunked_prefill and num_new > self._tokens_left:
            self._is_full = num_new > self._settings.max_num_batched_tokens - len(self.running)
            return False
        num_fresh = self._blocks_for(len(sequence.token_ids)) - len(found)
        if not self._leaves_room(self.pool.num_free - num_fresh - self.pool.count_unheld(found)):
            self._is_full = True
            return False
        self.pool.share(found)
        sequence.blocks = found + [self.pool.allocate() for _ in range(num_fresh)]
        sequence.num_computed = num_reused
        if self._load:
            self._load_blocks(sequence, len(found), self._load)
        if self._num_slots:
            sequence.state_slot = self._free_slots.pop()
        if sequence.num_reused is None:
            sequence.num_reused = sequence.num_computed
        self.running.append(sequence)
        self._take_chunk(sequence)
        return True

    def _load_blocks(self, sequence: SequenceT, num_present: int, load: LoadBlocks) -> None:
        prefix = self.prefix_of(sequence, sequence.next_row)
        if len(prefix.blocks) > num_present:
            end = (num_present + load(prefix, num_present)) * self._block_size
            self.commit([Chunk(sequence, sequence.num_computed, end, 0)])

    def _leaves_room(self, num_spare: int) -> bool:
        """Whether all who run could still grow by a block. If not, a newcomer would not last."""
        return num_spare >= len(self.running) or num_spare >= sum(
            len(sequence.blocks) * self._block_size < sequence.max_len for sequence in self.running
        )

    def _reusable_hashes(self, sequence: SequenceT) -> list[bytes]:
        if not self._settings.enable_prefix_caching:
            return []
        # The cache holds no logits, so a position whose row is owed must be computed.
        return sequence.prefix_hashes(self._block_size)[: sequence.next_row // self._block_size]

    def _upcoming_hashes(self, sequence: SequenceT) -> list[bytes]:
        if not self._settings.enable_prefix_caching:
            return []
        return sequence.prefix_hashes(self._block_size)[sequence.num_computed // self._block_size :]

    def _release(self, sequence: SequenceT) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        if self._num_slots:
            self._free_slots.append(sequence.state_slot)
        sequence.num_computed, sequence.in_flight, sequence.draft = 0, None, ()

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)
