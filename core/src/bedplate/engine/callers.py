"""A scheduler's sequences, grouped by the call that made them, so that callers can take turns."""

from __future__ import annotations

import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush
from itertools import count, islice

from bedplate.engine.request import Sequence


class Caller:
    """The unfinished sequences of one call."""

    def __init__(self, priority: int, turn: int) -> None:
        self.priority = priority
        self.turn = turn
        """Orders the callers that have as many sequences running. The lowest goes first."""
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.num_running = 0

    def owes(self, other: Caller) -> bool:
        """Whether it should give up a running sequence for one of the other's that waits."""
        return (self.priority, self.num_running) > (other.priority, other.num_running + 1)


class Callers:
    """Tracks which sequences wait and which run, and whose they are."""

    def __init__(self) -> None:
        self.running: list[Sequence] = []  # oldest first
        self.num_waiting = 0
        # By identity, so any object can name a group. Its sequences keep it alive.
        self._by_group: dict[tuple[int, int], Caller] = {}
        self._turns = count(1)

    def __len__(self) -> int:
        return len(self._by_group)

    def __iter__(self) -> Iterator[Caller]:
        return iter(self._by_group.values())

    def of(self, sequence: Sequence) -> Caller:
        return self._by_group[_key_of(sequence)]

    def add(self, sequence: Sequence) -> None:
        if _key_of(sequence) not in self._by_group:
            self._by_group[_key_of(sequence)] = Caller(sequence.ticket.priority, next(self._turns))
        self.of(sequence).waiting[sequence] = None
        self.num_waiting += 1

    def start(self, sequence: Sequence) -> None:
        """Move a sequence from waiting to running."""
        caller = self.of(sequence)
        del caller.waiting[sequence]
        self.num_waiting -= 1
        caller.num_running += 1
        self.running.append(sequence)
        sequence.ticket.started = sequence.ticket.started or time.monotonic()

    def requeue(self, sequence: Sequence) -> None:
        """Move a running sequence back, to the very front of the line."""
        caller = self.of(sequence)
        self.running.remove(sequence)
        caller.num_running -= 1
        self.add(sequence)
        caller.waiting.move_to_end(sequence, last=False)
        caller.turn = -next(self._turns)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, if it is here. It counts as running for as long as it has blocks."""
        if (caller := self._by_group.get(_key_of(sequence))) is None:
            return
        if sequence in caller.waiting:
            del caller.waiting[sequence]
            self.num_waiting -= 1
        elif sequence.tables:
            self.running.remove(sequence)
            caller.num_running -= 1
        if not (caller.waiting or caller.num_running):
            del self._by_group[_key_of(sequence)]

    def end_turn(self, caller: Caller) -> None:
        caller.turn = next(self._turns)

    def first_to_yield(self) -> Sequence:
        """Return the sequence to preempt: the youngest of the callers with the most running.

        Only the least urgent callers count. It is never the oldest of their several sequences, so
        that one always finishes.
        """
        return max(
            reversed(self.running), key=lambda x: (x.ticket.priority, self.of(x).num_running)
        )


class Line:
    """The order in which prompts are offered a place in one step.

    Each caller's `begun` prompts come before its waiting ones, of which `depth` are looked at.
    """

    def __init__(self, callers: Callers, begun: Iterable[Sequence], depth: int) -> None:
        self._depth = depth
        self._begun: dict[Caller, deque[Sequence]] = {}
        for sequence in begun:
            self._begun.setdefault(callers.of(sequence), deque()).append(sequence)
        self._waiting: dict[Caller, deque[Sequence]] = {}
        # Ordered by priority, sequences running, prompt length (0 until `put_shortest_first`), and
        # turn. Turns are unique, so two callers are never compared.
        self._heap = [
            (each.priority, each.num_running - len(self._begun.get(each, ())), 0, each.turn, each)
            for each in callers
            if each.waiting or each in self._begun
        ]
        heapify(self._heap)

    @property
    def has_begun(self) -> bool:
        """Whether the first prompt in line is running already."""
        return bool(self._heap) and self._heap[0][-1] in self._begun

    def put_shortest_first(self) -> None:
        """Order the callers by the length of their next prompts instead. Call it before `pop`."""
        self._heap = [
            (
                priority,
                0,
                next(iter(self._begun.get(each) or each.waiting)).num_uncomputed,
                turn,
                each,
            )
            for priority, _, _, turn, each in self._heap
        ]
        heapify(self._heap)

    def pop(self, *, with_waiting: bool = True) -> Sequence | None:
        """Return the next prompt, which counts against its caller's place for the one after."""
        while self._heap and (with_waiting or any(self._begun.values())):
            priority, share, length, turn, caller = heappop(self._heap)
            prompts = self._begun.get(caller)
            if not prompts and with_waiting:
                if caller not in self._waiting:
                    self._waiting[caller] = deque(islice(caller.waiting, self._depth))
                prompts = self._waiting[caller]
            if prompts:
                heappush(self._heap, (priority, share + 1, length, turn, caller))
                return prompts.popleft()
        return None


def _key_of(sequence: Sequence) -> tuple[int, int]:
    return id(sequence.group), sequence.ticket.priority
