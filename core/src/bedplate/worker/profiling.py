"""The profiler of a device that brings none of its own, and one trace of several ranks'."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bedplate.plugin import Profiler


class TorchProfiler(Profiler):
    def __init__(self, activities: Sequence[str]) -> None:
        from torch.profiler import ProfilerActivity, profile

        self._profile = profile(activities=[getattr(ProfilerActivity, name) for name in activities])

    def start(self) -> None:
        self._profile.start()

    def stop(self) -> Mapping[str, Any]:
        self._profile.stop()
        with TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            self._profile.export_chrome_trace(str(path))
            trace: Mapping[str, Any] = json.loads(path.read_bytes())
        return trace


def merge_traces(traces: Mapping[int, Mapping[str, Any]]) -> Mapping[str, Any]:
    """Ranks may use the same numbers for their processes, so each gets new ones, and a name."""
    base_ns = min(int(trace.get("baseTimeNanoseconds", 0)) for trace in traces.values())
    numbers: dict[tuple[int, object], int] = {}
    names: dict[tuple[int, object], str] = {}
    events = []
    for rank, trace in traces.items():
        for event in shifted_events(trace, base_ns):
            process = rank, event.get("pid")
            number = numbers.setdefault(process, len(numbers) + 1)
            if event.get("ph") == "M" and event.get("name") == "process_name":
                names[process] = event["args"]["name"]
            else:
                events.append({**event, "pid": number})
    for process, number in numbers.items():
        name = {"name": f"rank {process[0]}: {names.get(process, process[1])}"}
        events.append({"ph": "M", "name": "process_name", "pid": number, "tid": 0, "args": name})
    return {"baseTimeNanoseconds": base_ns, "traceEvents": events}


def shifted_events(trace: Mapping[str, Any], base_ns: int) -> Iterator[dict[str, Any]]:
    """Give a trace's events, timed from `base_ns`."""
    shift_us = (int(trace.get("baseTimeNanoseconds", 0)) - base_ns) / 1000
    for event in trace.get("traceEvents", ()):
        yield {**event, "ts": round(float(event["ts"]) + shift_us, 3)} if "ts" in event else event
