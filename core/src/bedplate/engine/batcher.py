"""Takes requests through steps to their results. It lives on the engine's thread."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from loguru import logger

from bedplate.engine.outputs import Stats
from bedplate.engine.request import Member, Request
from bedplate.engine.sampler import Floats
from bedplate.engine.scheduler import Chunk, Scheduler
from bedplate.engine.speculation import Speculator
from bedplate.engine.timeline import Timeline
from bedplate.engine.waiting_room import WaitingRoom
from bedplate.plugin import BedplateError, Config, EngineError, Step

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_Message = tuple[Request, Any]


class Batcher:
    """Callers hear nothing until `publish`, so `stats` is never behind what they have heard."""

    def __init__(
        self,
        config: Config,
        num_blocks: int,
        run: Callable[[Step], Floats],
        speculator: Speculator | None = None,
    ) -> None:
        self._scheduler = Scheduler[Member](config, num_blocks)
        self._run = run
        self._speculator = speculator
        self._waiting_room = WaitingRoom()
        self._open: dict[Request, None] = {}
        self._outbox: defaultdict[AbstractEventLoop | None, list[_Message]] = defaultdict(list)
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0
        self._drafted_tokens = self._accepted_tokens = 0
        self.num_steps = 0
        self.timeline: Timeline | None = None
        self.stats = self._count()

    @property
    def is_idle(self) -> bool:
        return not self._open

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self._open[request] = None
            for member in request.members:
                self._scheduler.add(member)

    def abort(self, requests: Iterable[Request]) -> None:
        """Drop those of these requests that are still open."""
        for request in requests:
            self._open.pop(request, None)
            for member in request.members:
                self._scheduler.remove(member)
            request.members = []

    def refuse(self, request: Request, error: EngineError) -> None:
        request.members = []
        self._post(request, error)

    def forget_prefixes(self) -> None:
        """The cache is gone. Nothing may be open."""
        self._scheduler.clear()

    def fail_all(self, make_error: Callable[[], EngineError]) -> None:
        """End every request, without trusting the scheduler's state: it may be what failed."""
        for request in self._open:
            self.refuse(request, make_error())
        self._open.clear()
        self._scheduler.clear()

    def step(self) -> None:
        timeline = self.timeline
        if timeline:
            timeline.begin_step(self.num_steps)
        self._waiting_room.release_ready()
        if not (chunks := self._scheduler.schedule()):
            self._waiting_room.wait_briefly()
            return
        if self._speculator and self._speculator.pays_for(len(chunks)):
            propose = partial(self._speculator.propose, batch_size=len(chunks))
            self._scheduler.add_drafts(chunks, propose)
        if timeline:
            timeline.end_phase("schedule")
        step = self._scheduler.build_step(chunks)
        shape = len(chunks), len(step.token_ids), len(step.rows)
        logger.debug("Step {}: {} sequences, {} tokens, {} rows", self.num_steps, *shape)
        if timeline:
            timeline.end_phase("prepare")
        logits = self._run(step)
        if timeline:
            timeline.end_phase("forward")
        self._scheduler.commit(chunks)
        self._sample(chunks, logits)
        self.num_steps += 1
        if timeline:
            timeline.end_phase("sample")
            timeline.end_step(*shape)

    def _sample(self, chunks: Iterable[Chunk[Member]], logits: Floats) -> None:
        first_row = 0
        for member, _, end, num_rows in chunks:
            request = member.request
            if not request.has_run:
                request.has_run = True
                self._prompt_tokens += len(request.prompt)
                self._cached_tokens += member.num_reused or 0
            if num_rows and request.members:  # A sibling may just have failed the request.
                self._feed(member, end - num_rows, logits[first_row : first_row + num_rows])
            first_row += num_rows
            if num_guesses := len(member.draft):
                self._verify(member, logits[first_row : first_row + num_guesses])
                first_row += num_guesses

    def publish(self) -> None:
        """Update `stats`, then send callers their news. An event loop is woken just once."""
        self.stats = self._count()
        while self._outbox:
            event_loop, messages = self._outbox.popitem()
            if event_loop is None:
                _send(messages)
                continue
            try:
                event_loop.call_soon_threadsafe(_send, messages)
            except RuntimeError:  # It is closed, so nobody is listening.
                self.abort(request for request, _ in messages)
                self.stats = self._count()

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
            self.abort([request])
            self._post(request, _as_ours(error))
            return
        self._generated_tokens += len(member.token_ids) - num_before
        if member.awaited:
            self._waiting_room.add(member)
        if delta:
            self._post(request, delta)
        if member.is_finished:
            self._scheduler.remove(member)
            request.members.remove(member)
            if not request.members:
                del self._open[request]
                self._post(request, request.result())

    def _post(self, request: Request, news: Any) -> None:
        self._outbox[request.event_loop].append((request, news))

    def _count(self) -> Stats:
        scheduler = self._scheduler
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            used_blocks=scheduler.pool.num_used,
            total_blocks=scheduler.pool.num_blocks,
            preemptions=scheduler.num_preemptions,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=self._generated_tokens,
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=self._accepted_tokens,
        )


def _send(messages: Iterable[_Message]) -> None:
    for message in messages:
        message[0].send(message)


def _as_ours(error: Exception) -> BedplateError:
    if isinstance(error, BedplateError):
        return error
    ours = EngineError(f"Choosing a token failed, for this request alone: {error!r}")
    ours.__cause__ = error
    return ours
