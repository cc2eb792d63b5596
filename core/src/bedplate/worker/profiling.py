"""The profiler of a device that brings none of its own."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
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
