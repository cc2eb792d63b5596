"""The phases of the engine's steps, as events in Chrome's trace format."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from typing import Any

MOST_STEPS = 100_000

# Devices' events carry their real process ids or small indices.
_PROCESS = 2**22 + 1


class Timeline:
    def __init__(self) -> None:
        self.origin_ns = time.time_ns()
        self.num_steps = 0
        self._events: list[dict[str, Any]] = []
        self._number = self._step_start_ns = self._phase_start_ns = 0

    def begin_step(self, number: int) -> None:
        self._number = number
        self._step_start_ns = self._phase_start_ns = time.time_ns()

    def end_phase(self, name: str) -> None:
        start_ns, self._phase_start_ns = self._phase_start_ns, time.time_ns()
        self._add(name, start_ns, {"step": self._number})

    def end_step(self, sequences: int, tokens: int, rows: int) -> None:
        shape = {"sequences": sequences, "tokens": tokens, "rows": rows}
        self._add("step", self._step_start_ns, {"step": self._number, **shape})
        self.num_steps += 1

    def merged_with(self, device_trace: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Give the events of both, timed from `origin_ns`."""
        name = {"name": "Bedplate engine"}
        yield {"ph": "M", "name": "process_name", "pid": _PROCESS, "tid": 0, "args": name}
        # A viewer nests events that start together in the order in which it meets them.
        yield from sorted(self._events, key=lambda event: (event["ts"], -event["dur"]))
        shift_us = (int(device_trace.get("baseTimeNanoseconds", 0)) - self.origin_ns) / 1000
        for event in device_trace.get("traceEvents", ()):
            yield (
                {**event, "ts": round(float(event["ts"]) + shift_us, 3)} if "ts" in event else event
            )

    def _add(self, name: str, start_ns: int, arguments: Mapping[str, int]) -> None:
        """Whole microseconds, since a rounding error would make neighbours overlap."""
        if self.num_steps < MOST_STEPS:
            start, end = ((ns - self.origin_ns) // 1000 for ns in (start_ns, self._phase_start_ns))
            where = {"ph": "X", "cat": "engine", "pid": _PROCESS, "tid": 0}
            self._events.append(
                {**where, "name": name, "ts": start, "dur": end - start, "args": arguments}
            )
