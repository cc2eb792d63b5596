"""Requests and their sequences: the units of work that the engine schedules."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from bedplate.checkpoint.adapters import Adapter
from bedplate.engine.images import PlacedSpan, overlapping
from bedplate.engine.outputs import Delta
from bedplate.engine.sampler import Floats
from bedplate.engine.ticket import Ticket
from bedplate.plugin import RowSampling

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

RequestOutput: TypeAlias = "tuple[Request, Any]"
"""A request, and a `Delta`, its result or its error."""


class Request(ABC):
    """The work for one prompt. Once it is submitted, only the engine thread uses it."""

    send: Callable[[RequestOutput], object]
    """Takes each `Delta` if it is streamed, then the result or an error. It must not block."""

    def __init__(self, prompt: list[int]) -> None:
        self.prompt = prompt
        self.spans: list[PlacedSpan] = []
        """The parts of the prompt that are images."""
        self.sequences: list[Sequence] = []
        """The unfinished sequences. The request is over when there are none."""
        self.inputs: object = None
        """The input processor that made it, which tells whose model its tokens are for."""
        self.is_streamed = False
        self.has_run = False
        self.event_loop: AbstractEventLoop | None = None
        """Where `send` must be called. None means on any thread."""

    @abstractmethod
    def result(self) -> Any:
        """Return what the caller gets once every sequence has finished."""


class Sequence(ABC):
    """One run of tokens of a request, and how much of it is in the cache."""

    def __init__(
        self, request: Request, *, max_len: int, wants_every_row: bool, cache_salt: str | None
    ) -> None:
        self.request = request
        self.token_ids = request.prompt
        """Shared with the request, so copy it before the first token is appended."""
        self.max_len = max_len
        """The most tokens that it will ever have in the cache."""
        self.salt_digest = None if cache_salt is None else _digest_salt(cache_salt)
        """Only sequences with the same salt share cached blocks. The salt itself is not kept."""
        self.adapter: Adapter | None = None
        self.arrival = 0
        """How many steps its scheduler had started when it came."""
        self.group = object()
        """One object for all the sequences of one call, compared by identity."""
        self.ticket = Ticket()
        self.is_finished = False
        self.next_row = 0 if wants_every_row else len(request.prompt) - 1
        """The first position whose logits it still needs. Preemption does not move it back."""
        self.num_computed = 0
        self.num_reused: int | None = None
        """Tokens that the prefix cache supplied when it first ran."""
        self.tables: list[list[int]] = []
        """A block table for each cache group, while it is running."""
        self.capacity = 0
        """How many positions all of those tables reach."""
        self.state_slot = 0
        """The recurrent-state slot, held only while it is running. 0 in a model without state."""
        self.stops: list[int] = []
        """The positions still ahead in its prompt at which its state is to be kept."""
        self.latest_snapshot: bytes | None = None
        """The prefix of the snapshot that follows its reply."""
        self.id: int | None = None
        """Its name in `Step.sequence_ids`, given with its first step after each admission."""
        self.draft: list[int] = []
        """Draft tokens that follow `token_ids` in the present step. They are never hashed."""
        self.awaited: list[Future[Any]] = []
        """Work on other threads, such as a grammar's mask. It is not scheduled until that ends."""
        self.pixels: dict[bytes, Future[Any]] = {}
        """The encoder's inputs for the spans that it has reached, by key."""
        self.in_flight: object = None
        """Its chunk in a step that is still running, or its KV transfer. It has one at a time."""
        self._hashes: list[bytes] = []

    @abstractmethod
    def consume(self, position: int, rows: Floats) -> Delta | None:
        """Take the logits of the positions from `position` on. Return what there is to stream."""

    def use_adapter(self, adapter: Adapter) -> None:
        """Run with this adapter, and share cached blocks only with sequences that do too."""
        self.adapter = adapter
        # A third hash function, so that no salt can stand for an adapter.
        self.salt_digest = hashlib.blake2s(adapter.digest + (self.salt_digest or b"")).digest()

    @property
    def shared_salt(self) -> bytes | None:
        """Its salt for a KV connector, which sees only tokens, and so needs the images in it."""
        if not (spans := self.request.spans):
            return self.salt_digest
        keys = b"".join(each.span.key for each in spans)
        return hashlib.blake2b(keys, digest_size=32, key=self.salt_digest or b"").digest()

    def row_sampling(self) -> RowSampling | None:
        """Return how a device may choose its next token, or None if it needs the logits."""
        return None

    def consume_token(self, token: int) -> Delta | None:
        """Take the token that the device chose, in place of a row for `consume`."""
        raise NotImplementedError

    @property
    def num_uncomputed(self) -> int:
        """How many of its tokens are not in the cache: one, while it decodes."""
        return len(self.token_ids) - self.num_computed

    def prefix_hashes(self, block_size: int) -> list[bytes]:
        """Return, for each full block, a hash of the salt and every token and image to its end."""
        hashes = self._hashes
        for index in range(len(hashes), len(self.token_ids) // block_size):
            tokens = array("q", self.token_ids[index * block_size : (index + 1) * block_size])
            # Cryptographic, since a collision would serve one user another's context.
            digest = hashlib.sha256(hashes[-1] if hashes else self.salt_digest or b"")
            digest.update(tokens)
            for each in overlapping(
                self.request.spans, index * block_size, (index + 1) * block_size
            ):
                digest.update(each.span.key)
            hashes.append(digest.digest())
        return hashes


class LogitsRequest(Request):
    """A request for the logits of every position of its prompt."""

    def __init__(self, prompt: list[int], row_size: int, cache_salt: str | None = None) -> None:
        super().__init__(prompt)
        self.row_size = row_size
        self.logits: Floats
        self.sequences.append(
            _LogitsSequence(self, max_len=len(prompt), wants_every_row=True, cache_salt=cache_salt)
        )

    def result(self) -> Floats:
        # The request may be kept for long after, and should not hold them.
        logits: Floats = vars(self).pop("logits")
        return logits


class _LogitsSequence(Sequence):
    request: LogitsRequest

    def consume(self, position: int, rows: Floats) -> None:
        if not position:  # Allocated only now, since thousands of others may be waiting.
            self.request.logits = np.empty((self.max_len, self.request.row_size), np.float32)
        self.request.logits[position : position + len(rows)] = rows
        self.is_finished = position + len(rows) == self.max_len


def deliver(outputs: Iterable[RequestOutput]) -> list[Request]:
    """Send outputs to their callers. Return the requests whose event loop has closed."""
    by_loop: defaultdict[AbstractEventLoop | None, list[RequestOutput]] = defaultdict(list)
    for output in outputs:
        by_loop[output[0].event_loop].append(output)
    unheard = []
    for event_loop, batch in by_loop.items():  # Each event loop is woken just once.
        if event_loop is None:
            _send(batch)
            continue
        try:
            event_loop.call_soon_threadsafe(_send, batch)
        except RuntimeError:
            unheard += [request for request, _ in batch]
    return unheard


def _send(outputs: Iterable[RequestOutput]) -> None:
    for output in outputs:
        output[0].send(output)


def _digest_salt(salt: str) -> bytes:
    # Not the blocks' hash function, or a salt that spells a block's tokens would stand for it.
    return hashlib.sha3_256(salt.encode(errors="surrogatepass")).digest()
