"""`StateSlots`: allocates recurrent-state slots, and keeps snapshots for the prefix cache."""

from __future__ import annotations

from collections import OrderedDict


class StateSlots:
    """The running sequences' slots come first, and then those of the snapshots.

    A copy is only queued here. The workers make the copies in order, before the next step, so
    each sees what the steps and the copies before it left.
    """

    def __init__(self, num_running: int, num_slots: int) -> None:
        self._free = list(reversed(range(min(num_running, num_slots))))
        self._blank = list(reversed(range(num_running, num_slots)))
        self.has_snapshots = bool(self._blank)
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._copies: list[tuple[int, int]] = []

    def __contains__(self, prefix_hash: bytes) -> bool:
        return prefix_hash in self._snapshots

    def allocate(self, prefix_hash: bytes | None) -> int:
        """Return a slot, which starts from that prefix's snapshot if there is a prefix."""
        slot = self._free.pop()
        if prefix_hash is not None:
            self._snapshots.move_to_end(prefix_hash)
            self._copies.append((self._snapshots[prefix_hash], slot))
        return slot

    def release(self, slot: int) -> None:
        self._free.append(slot)

    def save(self, slot: int, prefix_hash: bytes, superseded: bytes | None = None) -> None:
        """Keep a slot's present state as that prefix's snapshot, in place of `superseded`."""
        if prefix_hash in self._snapshots:
            self._snapshots.move_to_end(prefix_hash)
            return
        if superseded is not None and superseded in self._snapshots:
            target = self._snapshots.pop(superseded)
        else:
            target = self._blank.pop() if self._blank else self._snapshots.popitem(last=False)[1]
        self._snapshots[prefix_hash] = target
        self._copies.append((slot, target))

    def take_copies(self) -> list[tuple[int, int]]:
        copies, self._copies = self._copies, []
        return copies
