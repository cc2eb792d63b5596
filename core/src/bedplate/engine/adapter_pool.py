"""`AdapterPool`: which adapter each of a replica's slots holds."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable

from bedplate.checkpoint.adapters import Adapter
from bedplate.engine.request import Sequence


class AdapterPool:
    """Lends slots to running sequences, and refills the least recently used of the idle ones.

    While a sequence waits for a slot, the least recently used one takes nobody new. So it
    falls idle in the end, and meanwhile the others and the base model go on.
    """

    def __init__(self, num_slots: int, write: Callable[[int, Adapter], object]) -> None:
        self._num_slots, self._write = num_slots, write
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # the least recently used first
        self._users: Counter[bytes] = Counter()
        self._waiter: Sequence | None = None

    def must_wait(self, sequence: Sequence) -> bool:
        """Whether it cannot have a slot now. The first that cannot is owed the next one."""
        if (adapter := sequence.adapter) is None:
            return False
        yields, num_idle = self._yields(sequence), self._num_slots - len(self._users)
        if adapter.digest in self._users:
            return yields and not num_idle and adapter.digest == next(iter(self._slots))
        if num_idle > int(yields):
            return False
        self._waiter = self._waiter or sequence
        return True

    def forget(self, sequence: Sequence) -> None:
        if sequence is self._waiter:
            self._waiter = None

    def acquire(self, sequence: Sequence) -> None:
        if (adapter := sequence.adapter) is None:
            return
        self.forget(sequence)
        if adapter.digest not in self._slots:
            slot = len(self._slots)
            if slot == self._num_slots:
                slot = self._slots.pop(next(x for x in self._slots if x not in self._users))
            self._write(slot, adapter)
            self._slots[adapter.digest] = slot
        self._slots.move_to_end(adapter.digest)
        self._users[adapter.digest] += 1

    def release(self, sequence: Sequence) -> None:
        if (adapter := sequence.adapter) is None:
            return
        self._users[adapter.digest] -= 1
        if not self._users[adapter.digest]:
            del self._users[adapter.digest]
            self._slots.move_to_end(adapter.digest)

    def slots_of(self, sequences: list[Sequence]) -> list[int]:
        """Return `Step.adapter_slots`."""
        if not any(each.adapter for each in sequences):
            return []
        return [self._slots[each.adapter.digest] if each.adapter else -1 for each in sequences]

    def _yields(self, sequence: Sequence) -> bool:
        """Not to one of its own call, which may stand behind it in the line."""
        if (waiter := self._waiter) is None or waiter.adapter is sequence.adapter:
            return False
        return sequence.group is not waiter.group or sequence.arrival > waiter.arrival
