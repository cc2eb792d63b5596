"""`torch_npu.profiler`. The chip's ops run on the host, so torch's own profiler sees them."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from enum import Enum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from bedplate_testing.simulation import require

_Handler = Callable[[list[dict[str, Any]]], None]


class ProfilerActivity(Enum):
    CPU = 0
    NPU = 1


def tensorboard_trace_handler(dir_name: str, worker_name: str = "host") -> _Handler:
    def write(events: list[dict[str, Any]]) -> None:
        folder = Path(dir_name, f"{worker_name}_0_ascend_pt", "ASCEND_PROFILER_OUTPUT")
        folder.mkdir(parents=True)
        (folder / "trace_view.json").write_text(json.dumps(events), encoding="utf-8")

    return write


class profile:  # noqa: N801
    def __init__(self, *, activities: Collection[object], on_trace_ready: _Handler) -> None:
        require(
            all(isinstance(activity, ProfilerActivity) for activity in activities),
            "The activities must be torch_npu.profiler's own.",
        )
        self._on_trace_ready = on_trace_ready
        self._profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])

    def start(self) -> None:
        self._profile.start()

    def stop(self) -> None:
        """The vendor's trace is a bare list, whose times are strings of microseconds since 1970."""
        self._profile.stop()
        with TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            self._profile.export_chrome_trace(str(path))
            trace = json.loads(path.read_bytes())
        base_us = trace.get("baseTimeNanoseconds", 0) / 1000
        self._on_trace_ready(
            [{**event, "ts": f"{event['ts'] + base_us:.3f}"} for event in trace["traceEvents"]]
        )
