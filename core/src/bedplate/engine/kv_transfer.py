"""`KvTransfers`: the loads and saves that one replica's KV connectors have under way."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from itertools import count
from typing import NamedTuple

from bedplate.engine.request import Sequence
from bedplate.plugin.experimental import Prefix

# Transfers may copy for as long as the steps since their last turn took, within these bounds.
_SHORTEST_TURN_S, _LONGEST_TURN_S = 0.005, 0.25


class _Transfer(NamedTuple):
    sequence: Sequence
    finish: Callable[[int], object]
    counts: list[int]
    """The answers of the ranks that have ended it."""


class KvTransfers:
    """Starts transfers, and gives them turns between steps until every rank has ended them.

    Meanwhile a transfer is its sequence's `in_flight`, as a step would be. An abort or a
    preemption clears that, so the transfer is dropped before it could touch its blocks again.
    """

    def __init__(self, call: Callable[..., Collection[dict[int, int]]], block_size: int) -> None:
        """`call` is `ModelExecutor.call` for this replica."""
        self.open: dict[int, _Transfer] = {}
        self._call, self._block_size = call, block_size
        self._ids = count()
        self._last_turn = time.monotonic()

    def load(self, sequence: Sequence, finish: Callable[[int], object]) -> None:
        """Fill its uncomputed blocks. `finish` gets how many of them every rank filled."""
        prefix = self._prefix_of(sequence, sequence.next_row)
        if len(prefix.blocks) > (num_present := sequence.num_computed // self._block_size):
            self._start(_Transfer(sequence, finish, []), prefix, num_present)

    def save(self, sequence: Sequence, finish: Callable[[int], object]) -> None:
        """Offer its prompt to other engines, and then call `finish`."""
        prefix = self._prefix_of(sequence, len(sequence.request.prompt))
        self._start(_Transfer(sequence, finish, []), prefix, None)

    def advance(self, wait_s: float = 0) -> None:
        """Give the transfers a turn. If all are waiting for I/O, wait up to `wait_s` for one."""
        if self.open:
            self.open = {n: x for n, x in self.open.items() if x.sequence.in_flight is x}
            turn_s = min(max(time.monotonic() - self._last_turn, _SHORTEST_TURN_S), _LONGEST_TURN_S)
            self._record(self._call("advance_transfers", set(self.open), turn_s, wait_s))
        self._last_turn = time.monotonic()

    def _start(self, transfer: _Transfer, prefix: Prefix, num_present: int | None) -> None:
        number = next(self._ids)
        self.open[number] = transfer.sequence.in_flight = transfer
        self._record(self._call("start_transfer", number, prefix, num_present))

    def _record(self, answers: Collection[dict[int, int]]) -> None:
        for number, num_blocks in (each for ended in answers for each in ended.items()):
            sequence, finish, counts = transfer = self.open[number]
            counts.append(num_blocks)
            if len(counts) == len(answers):
                del self.open[number]
                if sequence.in_flight is transfer:  # A sibling may just have failed the request.
                    sequence.in_flight = None
                    finish(min(counts))

    def _prefix_of(self, sequence: Sequence, num_tokens: int) -> Prefix:
        """Return the whole blocks among its first tokens. With a connector there is one group."""
        blocks = sequence.tables[0][: num_tokens // self._block_size]
        token_ids = sequence.token_ids[: len(blocks) * self._block_size]
        return Prefix(token_ids=token_ids, blocks=blocks, salt_digest=sequence.shared_salt)
