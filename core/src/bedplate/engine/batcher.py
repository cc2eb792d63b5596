"""Takes one replica's requests through steps to their results."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

from loguru import logger

from bedplate.engine.block_pool import Shrinkage
from bedplate.engine.outbox import Outbox
from bedplate.engine.outputs import Stats
from bedplate.engine.pacing import Allowance
from bedplate.engine.request import Member, Request
from bedplate.engine.sampler import Floats
from bedplate.engine.scheduler import Chunk, LoadBlocks, Scheduler
from bedplate.engine.speculation import Speculator
from bedplate.engine.timeline import StepTimer
from bedplate.engine.waiting_room import WaitingRoom
from bedplate.plugin import BedplateError, Config, EngineError, Step
from bedplate.plugin.experimental import Prefix


class Exchange(NamedTuple):
    """The ways to a replica's KV connectors."""

    load: LoadBlocks
    save: Callable[[Prefix], None]


class _Flight(NamedTuple):
    chunks: Sequence[Chunk[Member]]
    guesses: Sequence[int]
    """How many rows of a draft follow each chunk's own."""
    shape: tuple[int, int, int]
    timer: StepTimer | None


class Batcher:
    """Each step that `begin` returns is ended by `finish`, in order. Several may be in flight."""

    def __init__(
        self,
        config: Config,
        num_blocks: int,
        outbox: Outbox,
        speculator: Speculator | None = None,
        exchange: Exchange | None = None,
        max_idle_blocks: int | None = None,
    ) -> None:
        load = exchange.load if exchange else None
        self._scheduler = Scheduler[Member](config, num_blocks, load, max_idle_blocks)
        self._outbox = outbox
        self._speculator = speculator
        self._exchange = exchange
        self.waiting_room = WaitingRoom()
        self.flights: deque[_Flight] = deque()
        self._open: dict[Request, None] = {}
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0
        self._drafted_tokens = self._accepted_tokens = 0
        self.num_begun = 0

    @property
    def is_idle(self) -> bool:
        return not (self._open or self.flights)

    @property
    def num_sequences(self) -> int:
        return self._scheduler.num_sequences

    @property
    def num_decoding(self) -> int:
        return self._scheduler.num_decoding

    @property
    def num_callers(self) -> int:
        return len(self._scheduler.callers)

    def add(self, request: Request) -> None:
        self._open[request] = None
        for member in request.members:
            self._scheduler.add(member)

    def abort(self, request: Request) -> None:
        """Drop it, if it is open here."""
        if request in self._open:
            del self._open[request]
            for member in request.members:
                self._scheduler.remove(member)
            request.members = []

    def take_untouched(self) -> list[Request]:
        """Hand over the requests that are in no step yet. Only `fail_all` may follow."""
        taken = [
            each
            for each in self._open
            if all(x.num_reused is None for x in each.members) and not each.has_run
        ]
        for request in taken:
            del self._open[request]
        return taken

    def forget_prefixes(self) -> None:
        """The cache is gone. Nothing may be open."""
        self._scheduler.clear()

    def shrink_cache(self) -> Shrinkage | None:
        """As `BlockPool.shrink`, if no request is open."""
        return self._scheduler.pool.shrink() if self.is_idle else None

    def fail_all(self, make_error: Callable[[], EngineError]) -> None:
        """End every request, without trusting the scheduler's state: it may be what failed."""
        for request in self._open:
            request.members = []
            self._outbox.post(request, make_error())
        self._open.clear()
        self.flights.clear()
        self._scheduler.clear()

    def begin(
        self, timer: StepTimer | None = None, allowance: Allowance | None = None
    ) -> Step | None:
        """Return None if no sequence can run now."""
        self.waiting_room.release_ready()
        if not (chunks := self._scheduler.schedule(allowance)):
            return None
        if self._speculator and self._speculator.pays_for(len(chunks)):
            propose = partial(self._speculator.propose, batch_size=len(chunks))
            self._scheduler.add_drafts(chunks, propose)
        if timer:
            timer.end_phase("schedule")
        step = self._scheduler.build_step(chunks)
        shape = len(chunks), len(step.token_ids), len(step.rows)
        logger.debug("Step {}: {} sequences, {} tokens, {} rows", self.num_begun, *shape)
        self.num_begun += 1
        guesses = [len(chunk.sequence.draft) for chunk in chunks]
        self.flights.append(_Flight(chunks, guesses, shape, timer))
        if timer:
            timer.end_phase("prepare")
        return step

    def finish(self, logits: Floats) -> None:
        chunks, guesses, shape, timer = self.flights.popleft()
        if timer:
            timer.end_phase("forward")
        # A sequence may have been aborted or preempted since.
        counts = [chunk.sequence.in_flight is chunk for chunk in chunks]
        self._scheduler.commit(compress(chunks, counts))
        if self._exchange:
            self._offer_prompts(compress(chunks, counts), self._exchange)
        first_row = 0
        for chunk, num_guesses, is_wanted in zip(chunks, guesses, counts, strict=True):
            end_row = first_row + chunk.num_rows + num_guesses
            if is_wanted:
                self._sample(chunk, logits[first_row:end_row])
            first_row = end_row
        if timer:
            timer.end_phase("sample")
            timer.end_step(*shape)

    def _offer_prompts(self, chunks: Iterable[Chunk[Member]], exchange: Exchange) -> None:
        """Before any caller hears of a token, so that it can turn to another engine at once."""
        for member, start, end, _ in chunks:
            if start < (length := len(member.request.prompt)) <= end:
                prefix = self._scheduler.prefix_of(member, length)
                if prefix.blocks:
                    exchange.save(prefix)

    def _sample(self, chunk: Chunk[Member], rows: Floats) -> None:
        member, _, end, num_rows = chunk
        request = member.request
        if not request.has_run:
            request.has_run = True
            self._prompt_tokens += len(request.prompt)
            self._cached_tokens += member.num_reused or 0
        if num_rows and request.members:  # A sibling may just have failed the request.
            self._feed(member, end - num_rows, rows[:num_rows])
        if len(rows) > num_rows:
            self._verify(member, rows[num_rows:])

    def _verify(self, member: Member, rows: Floats) -> None:
        """Go on for as long as each sampled token is the guess that the next row was made from.

        The sequence gets just the rows that plain decoding would give it, and in that order.
        """
        self._drafted_tokens += len(rows)
        for index, guess in enumerate(member.draft):
            if member.is_finished or not member.request.members or member.token_ids[-1] != guess:
                break
            if member.awaited:
                break
            self._accepted_tokens += 1
            self._scheduler.accept_guess(member)
            self._feed(member, member.num_computed - 1, rows[index : index + 1])
        self._scheduler.drop_draft(member)

    def _feed(self, member: Member, position: int, rows: Floats) -> None:
        request = member.request
        num_before = len(member.token_ids)
        try:
            delta = member.consume(position, rows)
        except Exception as error:
            self.abort(request)
            self._outbox.post(request, _as_ours(error))
            return
        self._generated_tokens += len(member.token_ids) - num_before
        if member.awaited:
            self.waiting_room.add(member)
        if delta:
            self._outbox.post(request, delta)
        if member.is_finished:
            self._scheduler.remove(member)
            request.members.remove(member)
            if not request.members:
                del self._open[request]
                self._outbox.post(request, request.result())

    def count(self) -> Stats:
        scheduler = self._scheduler
        return Stats(
            running=len(scheduler.running),
            waiting=scheduler.callers.num_waiting,
            used_blocks=scheduler.pool.num_used,
            total_blocks=scheduler.pool.num_blocks,
            preemptions=scheduler.num_preemptions,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=self._generated_tokens,
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=self._accepted_tokens,
        )


def _as_ours(error: Exception) -> BedplateError:
    if isinstance(error, BedplateError):
        return error
    ours = EngineError(f"Choosing a token failed, for this request alone: {error!r}")
    ours.__cause__ = error
    return ours
