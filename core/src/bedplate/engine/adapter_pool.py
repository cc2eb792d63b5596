"""`AdapterPool`: which adapter each of a replica's slots holds."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable

from bedplate.checkpoint.adapters import Adapter
from bedplate.engine.request import Sequence


class AdapterPool:
    """Lends slots to running sequences, and refills the least recently used of the idle ones.

    While a sequence waits for a slot, the least recently used one takes no later arrival. So it
    falls idle in the end, and meanwhile the others and the base model go on.
    """

    def __init__(self, num_slots: int, write: Callable[[int, Adapter], object]) -> None:
        self._num_slots, self._write = num_slots, write
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # the least recently used first
        self._users: Counter[bytes] = Counter()

    def must_wait(self, sequence: Sequence, ahead: Sequence | None = None) -> bool:
        """Whether it cannot have a slot now. `ahead` is the first in line that cannot either."""
        if (adapter := sequence.adapter) is None:
            return False
        if adapter.digest not in self._slots:
            return len(self._users) == self._num_slots
        is_later = ahead is not None and sequence.arrival > ahead.arrival
        return is_later and adapter.digest == next(iter(self._slots))

    def acquire(self, sequence: Sequence) -> None:
        if (adapter := sequence.adapter) is None:
            return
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
