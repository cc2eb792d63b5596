"""Sequences whose logits processors are still at work on other threads."""

from __future__ import annotations

from concurrent.futures import FIRST_COMPLETED, wait

from bedplate.engine.sequence import SequenceState

# A step waits this long for work that has just begun, since most is far quicker than a step.
_GRACE_S = 0.001
# With nothing else to do, the engine still has to notice new requests.
_IDLE_S = 0.005


class WaitingRoom:
    def __init__(self) -> None:
        self._arrivals: list[SequenceState] = []
        self._slow: list[SequenceState] = []

    def add(self, sequence: SequenceState) -> None:
        self._arrivals.append(sequence)

    def release_ready(self) -> None:
        if not (self._arrivals or self._slow):
            return
        wait([future for each in self._arrivals for future in each.awaited], _GRACE_S)
        present, self._arrivals = self._slow + self._arrivals, []
        for sequence in present:
            sequence.awaited = [future for future in sequence.awaited if not future.done()]
        self._slow = [sequence for sequence in present if sequence.awaited]

    def wait_briefly(self) -> None:
        wait([future for each in self._slow for future in each.awaited], _IDLE_S, FIRST_COMPLETED)
