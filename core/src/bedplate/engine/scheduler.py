"""`Scheduler`: picks the tokens of one replica's next step, and takes in that step's logits."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, wait
from functools import partial
from itertools import count, islice
from typing import NamedTuple

from loguru import logger

from bedplate.checkpoint.adapters import Adapter
from bedplate.engine.adapter_pool import AdapterPool
from bedplate.engine.cache_manager import CacheManager, Hit
from bedplate.engine.callers import Callers, Line
from bedplate.engine.encoder_cache import EncoderCache
from bedplate.engine.kv_transfer import KvTransfers
from bedplate.engine.outputs import Stats
from bedplate.engine.pacing import Allowance, Pacer
from bedplate.engine.request import Request, RequestOutput, Sequence
from bedplate.engine.sampler import Floats
from bedplate.engine.speculative import Speculator
from bedplate.engine.tracing import StepTimer
from bedplate.plugin import BedplateError, Config, EngineError, RowSampling, Step

# A step waits this long for a sequence that has just been parked: most grammars are that quick.
_PARKED_GRACE_S = 0.001
# With nothing to do but wait for other threads, the engine still has to notice new requests.
_PARKED_POLL_S = 0.005


class Chunk(NamedTuple):
    """One sequence's share of a step: positions `start` to `end`, with logits for the last few."""

    sequence: Sequence
    start: int
    end: int
    num_rows: int


class _ScheduledStep(NamedTuple):
    """What `update` needs to know of a step in flight."""

    chunks: list[Chunk]
    draft_lens: list[int]
    """How many rows of draft tokens follow each chunk's own."""
    shape: tuple[int, int, int]
    stop_clock: Callable[[], None]
    timer: StepTimer | None


class Scheduler:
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
        outputs: list[RequestOutput],
        *,
        speculator: Speculator | None = None,
        transfers: KvTransfers | None = None,
        max_idle_blocks: int | None = None,
        write_adapter: Callable[[int, Adapter], object] = lambda slot, adapter: None,
        images: EncoderCache | None = None,
    ) -> None:
        self._outputs = outputs
        self._speculator = speculator
        self._transfers = transfers
        self.images = images
        self._failed: dict[Request, Exception] = {}
        """Requests whose image could not be encoded. They end once the step is picked."""
        self._row_size = config.model.output_size
        self._settings = settings = config.settings
        self._block_size = settings.block_size
        self._max_rows = config.max_rows
        self._samples_on_device = "sampling" in config.features
        self._names_sequences = "sequence-ids" in config.features
        self._next_ids = count()
        self._ended_ids: list[int] = []
        # Each running sequence must be able to decode in every round of the pipeline.
        self._max_running = min(
            settings.max_num_seqs, settings.max_num_batched_tokens * settings.pipeline_parallel_size
        )
        self._new_cache = partial(CacheManager, config, num_blocks, max_idle_blocks)
        self.cache = self._new_cache()
        self._new_adapter_pool = partial(AdapterPool, settings.max_adapters or 0, write_adapter)
        self._adapters = self._new_adapter_pool()
        self.callers = Callers()
        self.in_flight: deque[_ScheduledStep] = deque()
        self._requests: dict[Request, None] = {}
        self._newly_parked: list[Sequence] = []
        self._parked: list[Sequence] = []
        """Sequences that wait for another thread: for a grammar, a logits processor or pixels."""
        self._pacer = Pacer()
        self._lockstep: list[Scheduler] = []
        self.num_scheduled = self.num_finished = self.num_preemptions = 0
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0
        self._drafted_tokens = self._accepted_tokens = 0
        # Once room has run out, nobody is admitted until somebody leaves or a new caller comes.
        # Trying sooner would only bring back what was just preempted.
        self._is_full = False
        self._was_shortest_first = False
        self._chunks: list[Chunk] = []
        self._tokens_left = self._rows_left = self._chunks_left = 0

    @property
    def running(self) -> list[Sequence]:
        return self.callers.running

    @property
    def is_idle(self) -> bool:
        return not (self._requests or self.in_flight or (self._transfers and self._transfers.open))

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

    def pace_with(self, schedulers: list[Scheduler]) -> None:
        """Share a pacer with the replicas in lockstep, since a long step holds up all of them."""
        self._lockstep, self._pacer = schedulers, schedulers[0]._pacer

    def add(self, request: Request) -> None:
        """Queue a request. The `max_len` of each of its sequences must fit the cache."""
        self._requests[request] = None
        num_callers = len(self.callers)
        for sequence in request.sequences:
            sequence.arrival = self.num_scheduled
            self.callers.add(sequence)
        if len(self.callers) > num_callers:
            self._is_full = False

    def abort(self, request: Request) -> None:
        """Drop a request, if it is open here."""
        if request in self._requests:
            del self._requests[request]
            for sequence in request.sequences:
                self._remove(sequence)
            request.sequences = []

    def schedule(self, timer: StepTimer | None = None) -> Step | None:
        """Return the next step, or None if no sequence can run now or the pipeline is full."""
        if len(self.in_flight) >= self._settings.pipeline_parallel_size:
            return None
        held_up = self._lockstep or [self]
        num_decoding = sum(each.num_decoding for each in held_up)
        # A lone caller holds up only itself, so its steps are full, and the same in every run.
        is_paced = num_decoding and sum(len(each.callers) for each in held_up) > 1
        self._unpark()
        if self.images:
            self.images.begin_step()
        chunks = self._pick_chunks(self._pacer.allowance(num_decoding) if is_paced else None)
        while self._failed:
            request, error = self._failed.popitem()
            self._fail(request, error, "Reading an image")
            chunks = [chunk for chunk in chunks if chunk.sequence.request is not request]
        if not chunks:
            if self._transfers and not self.in_flight:
                self._transfers.advance(_PARKED_POLL_S)
            return None
        if self._speculator and self._speculator.pays_for(len(chunks)):
            self._add_drafts(chunks, self._speculator)
        if timer:
            timer.end_phase("schedule")
        step = self._build_step(chunks)
        shape = len(chunks), len(step.token_ids), len(step.rows)
        logger.debug("Step {}: {} sequences, {} tokens, {} rows", self.num_scheduled, *shape)
        self.num_scheduled += 1
        draft_lens = [len(chunk.sequence.draft) for chunk in chunks]
        stop_clock = self._pacer.start(((x.start, x.end) for x in chunks), num_decoding)
        self.in_flight.append(_ScheduledStep(chunks, draft_lens, shape, stop_clock, timer))
        if timer:
            timer.end_phase("prepare")
        return step

    def update(self, logits: Floats, tokens: Iterable[int | None] | None = None) -> None:
        """Give the oldest step's logits and tokens to its sequences, and add their outputs."""
        chunks, draft_lens, shape, stop_clock, timer = self.in_flight.popleft()
        stop_clock()
        if timer:
            timer.end_phase("forward")
        # A sequence may have been aborted or preempted since.
        for chunk in chunks:
            if chunk.sequence.in_flight is chunk:
                self.cache.commit(chunk.sequence, chunk.start, chunk.end)
        first_row, chosen = 0, iter(tokens or ())
        for chunk, draft_len in zip(chunks, draft_lens, strict=True):
            num_rows = chunk.num_rows + draft_len
            # Only a chunk of one row can have a token, which then takes the place of its logits.
            token, *_ = [*islice(chosen, num_rows), None]
            end_row = first_row + (num_rows if token is None else 0)
            if chunk.sequence.in_flight is chunk:
                self._save_and_finish(chunk, logits[first_row:end_row, : self._row_size], token)
            first_row = end_row
        self.num_finished += 1
        # Only once in each round of a pipeline, since a call waits for the steps in flight.
        if self._transfers and not self.num_finished % self._settings.pipeline_parallel_size:
            self._transfers.advance()
        if timer:
            timer.end_phase("sample")
            timer.end_step(*shape)

    def wait_for_parked(self) -> None:
        """Wait briefly for any parked sequence, when nothing else can run."""
        futures = [future for each in self._parked for future in each.awaited]
        wait(futures, _PARKED_POLL_S, FIRST_COMPLETED)

    def take_unstarted(self) -> list[Request]:
        """Hand over the requests that have been in no step. Only `fail_all` may follow."""
        taken = [
            request
            for request in self._requests
            if all(each.num_reused is None for each in request.sequences) and not request.has_run
        ]
        for request in taken:
            del self._requests[request]
        return taken

    def fail_all(self, make_error: Callable[[], EngineError]) -> None:
        """End every request, without trusting the queues or the pool: they may be what failed."""
        for request in self._requests:
            request.sequences = []
            self._outputs.append((request, make_error()))
        self._requests.clear()
        self.in_flight.clear()
        self.clear()

    def clear(self) -> None:
        """Forget every sequence, and all that the cache and the adapters' slots hold."""
        self.callers = Callers()
        self.cache, self._adapters = self._new_cache(), self._new_adapter_pool()
        self._is_full = False
        if self.images:
            self.images.clear()

    def stats(self) -> Stats:
        return Stats(
            running=len(self.running),
            waiting=self.callers.num_waiting,
            used_blocks=self.cache.pool.num_used,
            total_blocks=self.cache.pool.num_blocks,
            preemptions=self.num_preemptions,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=self._generated_tokens,
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=self._accepted_tokens,
            encoded_tokens=self.images.encoded_tokens if self.images else 0,
        )

    def _unpark(self) -> None:
        """Let the sequences whose awaited work is done be scheduled again."""
        if not (self._newly_parked or self._parked):
            return
        wait([future for each in self._newly_parked for future in each.awaited], _PARKED_GRACE_S)
        waiting, self._newly_parked = self._parked + self._newly_parked, []
        for sequence in waiting:
            sequence.awaited = [future for future in sequence.awaited if not future.done()]
        self._parked = [sequence for sequence in waiting if sequence.awaited]

    def _pick_chunks(self, allowance: Allowance | None) -> list[Chunk]:
        """Choose the next step's chunks. `allowance` limits the prompts, if they may be cut."""
        is_chunked = self._settings.enable_chunked_prefill
        self._grow_running()
        if self.callers.num_waiting and len(self.callers) > 1:
            self._preempt_for_fairness()
        self._tokens_left = self._settings.max_num_batched_tokens
        self._rows_left = self._max_rows
        most = len(self.running) if self._is_full else min(self.num_sequences, self._max_running)
        self._chunks_left = -(-most // self._settings.pipeline_parallel_size)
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

    def _add_drafts(self, chunks: list[Chunk], speculator: Speculator) -> None:
        """Give the tokens, rows and blocks that the chunks left over to decodes, for drafts."""
        for sequence, start, end, _ in chunks:
            if not start + 1 == end == len(sequence.token_ids):
                continue
            limit = min(self.cache.room(sequence) - end, self._tokens_left, self._rows_left)
            if limit and (draft := speculator.propose(sequence, limit, len(chunks))):
                sequence.draft = draft
                self._tokens_left -= len(draft)
                self._rows_left -= len(draft)
                self.cache.grow(sequence, end + len(draft))

    def _build_step(self, chunks: list[Chunk]) -> Step:
        token_ids: list[int] = []
        rows: list[int] = []
        query_lens, cached_lens, state_slots = [], [], []
        tables: list[list[list[int]]] = [[] for _ in range(self.cache.num_groups)]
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
            needed = -(-end // self._block_size)
            for of_group, table in zip(tables, sequence.tables, strict=True):
                of_group.append(table[:needed])
        ended_ids, self._ended_ids = self._ended_ids, []
        of_images = {}
        if self.images and any(chunk.sequence.request.spans for chunk in chunks):
            extents = ((x.sequence, x.start, x.end + len(x.sequence.draft)) for x in chunks)
            of_images = self.images.step_fields(extents)
        return Step(
            token_ids=token_ids,
            query_lens=query_lens,
            cached_lens=cached_lens,
            block_tables=tables[0],
            group_tables=tables[1:],
            state_copies=self.cache.slots.take_copies(),
            rows=rows,
            state_slots=state_slots,
            sequence_ids=[self._id_of(x.sequence) for x in chunks] if self._names_sequences else (),
            ended_ids=ended_ids,
            adapter_slots=self._adapters.slots_of([chunk.sequence for chunk in chunks]) or (),
            sampling=_sampling_of(chunks) if self._samples_on_device else (),
            **of_images,
        )

    def _id_of(self, sequence: Sequence) -> int:
        if sequence.id is None:
            sequence.id = next(self._next_ids)
        return sequence.id

    def _save_and_finish(self, chunk: Chunk, rows: Floats, token: int | None) -> None:
        """Save a finished prompt before its caller sees a token, and turns to another engine."""
        length = len(chunk.sequence.request.prompt)
        if self._transfers and max(chunk.start + 1, self._block_size) <= length <= chunk.end:
            kept = rows.copy()  # The next step overwrites them.
            self._transfers.save(chunk.sequence, lambda _: self._finish_chunk(chunk, kept, token))
        else:
            self._finish_chunk(chunk, rows, token)

    def _finish_chunk(self, chunk: Chunk, rows: Floats, token: int | None) -> None:
        sequence, _, end, num_rows = chunk
        sequence.in_flight = None
        sequence.next_row += num_rows
        request = sequence.request
        if not request.has_run:
            request.has_run = True
            self._prompt_tokens += len(request.prompt)
            self._cached_tokens += sequence.num_reused or 0
        if num_rows:
            self._feed(sequence, end - num_rows, rows[:num_rows], token)
        if len(rows) > num_rows:
            self._verify_draft(sequence, rows[num_rows:])

    def _verify_draft(self, sequence: Sequence, rows: Floats) -> None:
        """Go on sampling for as long as each token is the draft token that made the next row.

        The sequence gets just the rows that plain decoding would give it, and in that order.
        """
        self._drafted_tokens += len(rows)
        for index, draft_token in enumerate(sequence.draft):
            is_over = sequence.is_finished or not sequence.request.sequences
            if is_over or sequence.awaited or sequence.token_ids[-1] != draft_token:
                break
            self._accepted_tokens += 1
            position = sequence.num_computed
            sequence.next_row += 1
            self.cache.commit(sequence, position, position + 1)
            self._feed(sequence, position, rows[index : index + 1])
        # Free the blocks that hold only rejected tokens, before anybody is preempted for them.
        sequence.draft = []
        self.cache.trim(sequence)

    def _feed(
        self, sequence: Sequence, position: int, rows: Floats, token: int | None = None
    ) -> None:
        """Give a sequence its rows or its token. A failure there ends only its own request."""
        request = sequence.request
        num_before = len(sequence.token_ids)
        try:
            if token is None:
                delta = sequence.consume(position, rows)
            else:
                delta = sequence.consume_token(token)
        except Exception as error:
            self._fail(request, error, "Choosing a token")
            return
        self._generated_tokens += len(sequence.token_ids) - num_before
        if sequence.awaited:
            self._newly_parked.append(sequence)
        if delta:
            self._outputs.append((request, delta))
        if sequence.is_finished:
            self._remove(sequence)
            request.sequences.remove(sequence)
            if not request.sequences:
                self._outputs.append((request, request.result()))
                del self._requests[request]

    def _fail(self, request: Request, error: Exception, task: str) -> None:
        self.abort(request)
        self._outputs.append((request, _as_bedplate_error(error, task)))

    def _remove(self, sequence: Sequence) -> None:
        self.callers.remove(sequence)
        self._adapters.forget(sequence)
        if sequence.tables:
            self._release(sequence)
        self._is_full = False

    @property
    def _is_spent(self) -> bool:
        return not (self._tokens_left and self._rows_left and self._chunks_left)

    def _take_chunk(self, sequence: Sequence, allowance: Allowance | None) -> None:
        start = sequence.num_computed
        end = min(len(sequence.token_ids), self.cache.reach(sequence))
        end = most = min(end, start + self._tokens_left, sequence.next_row + self._rows_left)
        if allowance and sequence.num_uncomputed > 1:  # One token costs only what a decode does.
            end = start + allowance.take(start, end - start)
        if self.images and start < len(sequence.request.prompt) and sequence.request.spans:
            # Other replicas' steps wait for an encoder too, since one thread drives them all.
            has_peers = self._settings.data_parallel_size > 1
            is_paced = allowance is not None or (
                has_peers and self._settings.enable_chunked_prefill
            )
            try:
                end = self.images.reach(sequence, end, most, is_paced=is_paced)
            except Exception as error:
                self._failed[sequence.request], end = error, start
            if sequence.awaited:
                self._newly_parked.append(sequence)
            if end == start:
                return
        num_rows = max(0, end - sequence.next_row)
        self._tokens_left -= end - start
        self._rows_left -= num_rows
        self._chunks_left -= 1
        sequence.in_flight = chunk = Chunk(sequence, start, end, num_rows)
        self._chunks.append(chunk)

    def _grow_running(self) -> None:
        """Give blocks to each sequence that needs more, preempting others if need be."""
        cache = self.cache
        for sequence in [x for x in self.running if len(x.token_ids) > x.capacity]:
            length = len(sequence.token_ids)
            while sequence.tables and cache.shortfall(sequence, length) > cache.pool.num_free:
                self._preempt(self.callers.first_to_yield())
                self._is_full = True
            if sequence.tables:
                cache.grow(sequence, length)

    def _preempt(self, sequence: Sequence) -> None:
        self.callers.requeue(sequence)
        self._release(sequence)
        self.num_preemptions += 1

    def _preempt_for_fairness(self) -> None:
        """Preempt for the first in line, if a caller is less urgent or has two more running.

        Only a caller with nothing running takes blocks, since that may preempt many for one.
        """
        if not self.running:
            return
        line = Line(self.callers, [x for x in self.running if x.num_uncomputed > 1], 1)
        sequence = line.pop()
        if sequence is None or sequence.tables or sequence.awaited:
            return
        if self._adapters.must_wait(sequence):
            return
        own = self.callers.of(sequence)

        def is_owed() -> bool:
            return bool(self.running) and self.callers.of(self.callers.first_to_yield()).owes(own)

        if not is_owed() or (found := self._find(sequence, self._upcoming())) is None:
            return
        while not self._has_room(sequence, found):
            if own.num_running or not is_owed():
                return
            self._preempt(self.callers.first_to_yield())
        if len(self.running) >= self._max_running:
            self._preempt(self.callers.first_to_yield())
        self._admit(sequence, found)

    def _take_prompts(self, unfinished: list[Sequence], allowance: Allowance | None) -> None:
        """Fill the rest of the step with prompts: those that have begun, and new ones."""
        if self._is_spent:
            return
        line = Line(self.callers, unfinished, self._max_running)
        is_chunked = self._settings.enable_chunked_prefill
        # A prompt that has begun keeps its blocks while it is overtaken, so it does finish.
        self._was_shortest_first = is_chunked and line.has_begun and not self._was_shortest_first
        if self._was_shortest_first:
            line.put_shortest_first()
        upcoming = self._upcoming() if self.callers.num_waiting else set()
        is_open, num_reserved = not self._is_full, 0
        while not (self._is_spent or (allowance and allowance.is_spent)):
            if (sequence := line.pop(with_waiting=is_open)) is None:
                return
            is_new = not sequence.tables
            if is_new and self._adapters.must_wait(sequence):
                continue
            found = self._find(sequence, upcoming) if is_new else None
            has_seat = len(self.running) + num_reserved < self._max_running
            if is_new and has_seat and (found is None or sequence.awaited):
                # It waits for a shared block or a grammar, and keeps its seat for a later step.
                num_reserved += 1
                continue
            if is_new and not (has_seat and found and self._has_room(sequence, found)):
                is_open = False
                self._is_full = not (num_reserved or self._was_shortest_first)
                continue
            num_new = (
                sequence.num_uncomputed - (found.num_blocks if found else 0) * self._block_size
            )
            if not is_chunked and num_new > self._tokens_left:
                return
            if found is not None:
                self._admit(sequence, found)
                upcoming.update(self.cache.upcoming_hashes(sequence))
            if not sequence.in_flight:  # A KV connector may be filling its blocks.
                self._take_chunk(sequence, allowance)
            chunk = sequence.in_flight
            if isinstance(chunk, Chunk) and chunk.end == len(sequence.token_ids):
                self.callers.end_turn(self.callers.of(sequence))

    def _upcoming(self) -> set[bytes]:
        """Return the hashes of the blocks that running prompts have yet to publish."""
        prompts = (each for each in self.running if each.num_uncomputed > 1)
        return {x for each in prompts for x in self.cache.upcoming_hashes(each)}

    def _find(self, sequence: Sequence, upcoming: set[bytes]) -> Hit | None:
        """Return its cached prefix, or None if a running prompt is about to add to it."""
        hashes, found = self.cache.reusable_hashes(sequence), self.cache.find(sequence)
        following = hashes[found.num_blocks : found.num_blocks + 1] + hashes[found.fork :][:1]
        return found if upcoming.isdisjoint(following) else None

    def _has_room(self, sequence: Sequence, found: Hit) -> bool:
        """Whether its whole prompt fits the cache and, if it may not be cut, a step."""
        settings = self._settings
        if not settings.enable_chunked_prefill:
            num_new = len(sequence.token_ids) - found.num_blocks * self._block_size
            if num_new > settings.max_num_batched_tokens - len(self.running):
                return False
        return self._leaves_room(self.cache.pool.num_free - self.cache.cost(sequence, found))

    def _admit(self, sequence: Sequence, found: Hit) -> None:
        self._adapters.acquire(sequence)
        self.cache.admit(sequence, found)
        self.callers.start(sequence)
        is_first, start = sequence.num_reused is None, sequence.num_computed

        def take_loaded(num_blocks: int) -> None:
            self.cache.commit(sequence, start, start + num_blocks * self._block_size)
            if is_first:
                sequence.num_reused = sequence.num_computed

        if is_first:
            sequence.num_reused = start
        if self._transfers:
            self._transfers.load(sequence, take_loaded)

    def _leaves_room(self, num_spare: int) -> bool:
        """Whether every running sequence could grow by a block. If not, a new one won't last."""
        num_growing = num_spare // self.cache.num_groups
        return num_growing >= len(self.running) or num_growing >= sum(
            sequence.capacity < sequence.max_len for sequence in self.running
        )

    def _release(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        self._adapters.release(sequence)
        if sequence.id is not None:
            self._ended_ids.append(sequence.id)
            sequence.id = None
        sequence.in_flight, sequence.draft = None, []


def _sampling_of(chunks: Iterable[Chunk]) -> list[RowSampling | None]:
    """Return `Step.sampling`, which is empty if the host needs the logits of every row."""
    rows: list[RowSampling | None] = []
    for sequence, _, end, num_rows in chunks:
        if num_rows == 1 and end == len(sequence.token_ids) and not sequence.draft:
            rows.append(sequence.row_sampling())
        else:
            rows += [None] * (num_rows + len(sequence.draft))
    return rows if any(rows) else []


def _as_bedplate_error(error: Exception, task: str) -> BedplateError:
    if isinstance(error, BedplateError):
        return error
    wrapped = EngineError(f"{task} failed, for this request alone: {error!r}")
    wrapped.__cause__ = error
    return wrapped
