"""Which tokens run in the next step."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple

from bedplate.engine.block_pool import BlockPool
from bedplate.engine.callers import Callers, Line, SequenceT
from bedplate.engine.pacing import Allowance
from bedplate.plugin import Config, Step
from bedplate.plugin.experimental import Prefix

LoadBlocks = Callable[[Prefix, int], int]
"""As `KvConnector.load`, for every rank of a replica."""


class Chunk(NamedTuple, Generic[SequenceT]):
    """One sequence's share of a step: positions `start` to `end`, with logits for the last few."""

    sequence: SequenceT
    start: int
    end: int
    num_rows: int


class Scheduler(Generic[SequenceT]):
    """Continuous batching, shared fairly among callers.

    Decodes go first. Callers then take turns, a prompt at a time: the one with the fewest sequences
    running, and of those the one that has waited longest. Nobody is admitted past a prompt that
    lacks room. While a prompt takes several steps, every other step puts shorter prompts first.

    A pipeline has a step in flight for each stage, and the sequences are shared among those.
    Every rank runs steps in order, so a block can be handed on while a step still writes to it.
    """

    def __init__(
        self,
        config: Config,
        num_blocks: int,
        load: LoadBlocks | None = None,
        max_idle_blocks: int | None = None,
    ) -> None:
        self._load = load
        self._settings = settings = config.settings
        self._block_size = settings.block_size
        self._max_rows = config.max_rows
        # Each running sequence must be able to decode in every round of the pipeline.
        self._max_running = min(
            settings.max_num_seqs, settings.max_num_batched_tokens * settings.pipeline_parallel_size
        )
        self.pool = BlockPool(num_blocks, max_idle_blocks)
        self._num_slots = config.num_state_slots
        self._free_slots = list(reversed(range(self._num_slots)))
        self.callers = Callers[SequenceT]()
        self.num_preemptions = 0
        # Once room has run out, nobody is admitted until somebody leaves or a new caller comes.
        # Trying sooner would only bring back what was just preempted.
        self._is_full = False
        self._was_shortest_first = False
        self._chunks: list[Chunk[SequenceT]] = []
        self._tokens_left = self._rows_left = self._seats_left = 0

    @property
    def running(self) -> list[SequenceT]:
        return self.callers.running

    @property
    def is_idle(self) -> bool:
        return not self.callers

    @property
    def num_sequences(self) -> int:
        return len(self.running) + self.callers.num_waiting

    @property
    def num_decoding(self) -> int:
        """How many sequences are past their prompts, or will be once their step has run."""
        return sum(
            each.in_flight.end == len(each.token_ids)
            if isinstance(each.in_flight, Chunk)
            else each.num_uncomputed == 1
            for each in self.running
        )

    def add(self, sequence: SequenceT) -> None:
        """Queue a sequence. Its `max_len` must fit the cache."""
        num_before = len(self.callers)
        self.callers.add(sequence)
        if len(self.callers) > num_before:
            self._is_full = False

    def remove(self, sequence: SequenceT) -> None:
        """Drop a finished or aborted sequence, if it is still here."""
        self.callers.remove(sequence)
        if sequence.blocks:
            self._release(sequence)
        self._is_full = False

    def clear(self) -> None:
        """Forget every sequence, and all that the cache holds."""
        self.callers = Callers()
        self.pool = BlockPool(self.pool.num_blocks, self.pool.max_idle)
        self._free_slots = list(reversed(range(self._num_slots)))
        self._is_full = False

    def schedule(self, allowance: Allowance | None = None) -> list[Chunk[SequenceT]]:
        """Return the next step's chunks: at least one, unless it is idle or has to wait.

        `allowance` limits the tokens of prompts, if they may be cut.
        """
        is_chunked = self._settings.enable_chunked_prefill
        self._grow_running()
        if self.callers.num_waiting and len(self.callers) > 1:
            self._share_out()
        self._tokens_left = self._settings.max_num_batched_tokens
        self._rows_left = self._max_rows
        most = len(self.running) if self._is_full else min(self.num_sequences, self._max_running)
        self._seats_left = -(-most // self._settings.pipeline_parallel_size)
        unfinished = []
        for sequence in self.running:
            if sequence.awaited or sequence.in_flight:
                continue
            if sequence.num_uncomputed > 1:
                unfinished.append(sequence)
            elif not self._is_spent:
                self._take_chunk(sequence, None)
        if unfinished or (self.callers.num_waiting and not self._is_full):
            self._take_prompts(unfinished, allowance if is_chunked else None)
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
        return Prefix(
            token_ids=token_ids, blocks=sequence.blocks[:count], salt_digest=sequence.salt_digest
        )

    @property
    def _is_spent(self) -> bool:
        return not (self._tokens_left and self._rows_left and self._seats_left)

    def _take_chunk(self, sequence: SequenceT, allowance: Allowance | None) -> None:
        start = sequence.num_computed
        end = min(
            len(sequence.token_ids), start + self._tokens_left, sequence.next_row + self._rows_left
        )
        if allowance and sequence.num_uncomputed > 1:  # One token costs only what a decode does.
            end = start + allowance.take(start, end - start)
        num_rows = max(0, end - sequence.next_row)
        self._tokens_left -= end - start
        self._rows_left -= num_rows
        self._seats_left -= 1
        sequence.in_flight = chunk = Chunk(sequence, start, end, num_rows)
        self._chunks.append(chunk)

    def _grow_running(self) -> None:
        """Give a block to each sequence that has filled its last, preempting others if need be."""
        size = self._block_size
        for sequence in [x for x in self.running if len(x.token_ids) > len(x.blocks) * size]:
            while sequence.blocks and not self.pool.num_free:
                self._preempt(self.callers.first_to_yield())
                self._is_full = True
            if sequence.blocks:
                sequence.blocks.append(self.pool.allocate())

    def _preempt(self, sequence: SequenceT) -> None:
        self.callers.requeue(sequence)
        self._release(sequence)
        self.num_preemptions += 1

    def _share_out(self) -> None:
        """Admit the first in line, if need be in the place of a caller that has two more running.

        Only a caller with nothing running takes blocks, since that may preempt many for one.
        """
        if not self.running:
            return
        line = Line(self.callers, [x for x in self.running if x.num_uncomputed > 1], 1)
        sequence = line.pop()
        if sequence is None or sequence.blocks or sequence.awaited:
            return
        own = self.callers.of(sequence)

        def is_owed() -> bool:
            return self.callers.of(self.callers.first_to_yield()).num_running > own.num_running + 1

        if not is_owed() or (found := self._find(sequence, self._upcoming())) is None:
            return
        while not self._has_room(sequence, found):
            if own.num_running or not is_owed():
                return
            self._preempt(self.callers.first_to_yield())
        if len(self.running) >= self._max_running:
            self._preempt(self.callers.first_to_yield())
        self._admit(sequence, found)

    def _take_prompts(self, unfinished: list[SequenceT], allowance: Allowance | None) -> None:
        """Fill the rest of the step with prompts: those that have begun, and new ones."""
        if self._is_spent:
            return
        line = Line(self.callers, unfinished, self._max_running)
        is_chunked = self._settings.enable_chunked_prefill
        # Overtaking costs a prompt that has begun no room, so it cannot be kept out for ever.
        self._was_shortest_first = is_chunked and line.has_begun and not self._was_shortest_first
        if self._was_shortest_first:
            line.put_shortest_first()
        upcoming = self._upcoming() if self.callers.num_waiting else set()
        is_open, num_reserved = not self._is_full, 0
        while not (self._is_spent or (allowance and allowance.is_spent)):
            if (sequence := line.pop(with_waiting=is_open)) is None:
                return
            found = None if sequence.blocks else self._find(sequence, upcoming)
            has_seat = len(self.running) + num_reserved < self._max_running
            if not sequence.blocks and has_seat and (found is None or sequence.awaited):
                num_reserved += 1  # It keeps its seat and its place, for a later step.
                continue
            if not sequence.blocks and not (has_seat and self._has_room(sequence, found or [])):
                is_open = False
                self._is_full = not (num_reserved or self._was_shortest_first)
                continue
            num_new = sequence.num_uncomputed - len(found or ()) * self._block_size
            if not is_chunked and num_new > self._tokens_left:
                return
            if found is not None:
                self._admit(sequence, found)
                upcoming.update(self._upcoming_hashes(sequence))
            self._take_chunk(sequence, allowance)
            if self._chunks[-1].end == len(sequence.token_ids):
                self.callers.end_turn(self.callers.of(sequence))

    def _upcoming(self) -> set[bytes]:
        """Return the hashes of the blocks that running prompts have yet to publish."""
        prompts = (each for each in self.running if each.num_uncomputed > 1)
        return {prefix_hash for each in prompts for prefix_hash in self._upcoming_hashes(each)}

    def _find(self, sequence: SequenceT, upcoming: set[bytes]) -> list[int] | None:
        """Return its cached blocks, or None if it should wait to share the next one too."""
        hashes = self._reusable_hashes(sequence)
        found = self.pool.find(hashes)
        return None if len(found) < len(hashes) and hashes[len(found)] in upcoming else found

    def _has_room(self, sequence: SequenceT, found: list[int]) -> bool:
        """Whether its whole prompt fits the cache and, if it may not be cut, a step."""
        settings, length = self._settings, len(sequence.token_ids)
        if not settings.enable_chunked_prefill:
            num_new = length - len(found) * self._block_size
            if num_new > settings.max_num_batched_tokens - len(self.running):
                return False
        num_fresh = self._blocks_for(length) - len(found)
        return self._leaves_room(self.pool.num_free - num_fresh - self.pool.count_unheld(found))

    def _admit(self, sequence: SequenceT, found: list[int]) -> None:
        """Start it with blocks for its whole prompt, so that it cannot get stuck halfway."""
        num_fresh = self._blocks_for(len(sequence.token_ids)) - len(found)
        self.pool.share(found)
        sequence.blocks = found + [self.pool.allocate() for _ in range(num_fresh)]
        sequence.num_computed = len(found) * self._block_size
        if self._load:
            self._load_blocks(sequence, len(found), self._load)
        if self._num_slots:
            sequence.state_slot = self._free_slots.pop()
        if sequence.num_reused is None:
            sequence.num_reused = sequence.num_computed
        self.callers.start(sequence)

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
