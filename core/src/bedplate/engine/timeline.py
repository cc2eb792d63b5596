"""The phases of the engine's steps, as events in Chrome's trace format."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from typing import Any

from bedplate.worker.profiling import shifted_events

MOST_STEPS = 100_000

# Devices' events carry their real process ids or small indices.
_PROCESS = 2**22 + 1


class Timeline:
    def __init__(self) -> None:
        self.origin_ns = time.time_ns()
        self.num_steps = 0
        self._events: list[dict[str, Any]] = []

    def merged_with(self, device_trace: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Give the events of both, timed from `origin_ns`."""
        name = {"name": "Bedplate engine"}
        yield {"ph": "M", "name": "process_name", "pid": _PROCESS, "tid": 0, "args": name}
        # A viewer nests events that start together in the order in which it meets them.
        yield from sorted(self._events, key=lambda event: (event["ts"], -event["dur"]))
        yield from shifted_events(device_trace, self.origin_ns)

    def add(self, name: str, lane: int, span_ns: tuple[int, int], **arguments: int) -> None:
        """Whole microseconds, since a rounding error would make neighbours overlap."""
        if self.num_steps < MOST_STEPS:
            start, end = ((ns - self.origin_ns) // 1000 for ns in span_ns)
            where = {"ph": "X", "cat": "engine", "pid": _PROCESS, "tid": lane}
            self._events.append(
                {**where, "name": name, "ts": start, "dur": end - start, "args": arguments}
            )


class StepTimer:
    """Steps that overlap have different lanes."""

    def __init__(self, timeline: Timeline, number: int, lane: int) -> None:
        self._timeline, self._number, self._lane = timeline, number, lane
        self._step_start_ns = self._phase_start_ns = time.time_ns()

    def end_phase(self, name: str) -> None:
        start_ns, self._phase_start_ns = self._phase_start_ns, time.time_ns()
        self._timeline.add(name, self._lane, (start_ns, self._phase_start_ns), step=self._number)

    def end_step(self, sequences: int, tokens: int, rows: int) -> None:
        span_ns = self._step_start_ns, self._phase_start_ns
        shape = {"sequences": sequences, "tokens": tokens, "rows": rows}
        self._timeline.add("step", self._lane, span_ns, step=self._number, **shape)
        self._timeline.num_steps += 1
