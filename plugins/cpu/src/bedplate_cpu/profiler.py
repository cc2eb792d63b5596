"""The time of each kernel, which `torch.profiler` cannot see inside one native call."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import Any

from bedplate.plugin import Logger, Profiler
from bedplate_cpu import _native

# Their trace is about 100 MB.
_MOST_KERNELS = 1_000_000


class KernelProfiler(Profiler):
    def __init__(self, executor: _native.Executor) -> None:
        self._executor = executor
        self._origin_ns = time.time_ns()

    def start(self) -> None:
        self._executor.start_timing(_MOST_KERNELS)

    def stop(self) -> Mapping[str, Any]:
        timings = self._executor.stop_timing()
        if len(timings) == _MOST_KERNELS:
            Logger("cpu").warning(f"The trace holds only the first {_MOST_KERNELS:,} kernels.")
        where = {"pid": os.getpid(), "tid": 0}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "args": {"name": "cpu kernels"}, **where}
        ]
        for name, start_ns, end_ns, imbalance in timings:
            # Whole microseconds, since a rounding error would make neighbours overlap.
            start, end = ((ns - self._origin_ns) // 1000 for ns in (start_ns, end_ns))
            times = {"ts": start, "dur": end - start, "args": {"imbalance": round(imbalance, 2)}}
            events.append({"ph": "X", "cat": "kernel", "name": name, **times, **where})
        return {"traceEvents": events, "baseTimeNanoseconds": self._origin_ns}
