"""torch_npu has a profiler of its own, since torch's does not know the chip."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bedplate.plugin import DeviceError, Profiler


class AscendProfiler(Profiler):
    def __init__(self, activities: Sequence[str]) -> None:
        from torch_npu import profiler

        self._folder = TemporaryDirectory()
        self._profile = profiler.profile(
            activities=[getattr(profiler.ProfilerActivity, name) for name in activities],
            on_trace_ready=profiler.tensorboard_trace_handler(self._folder.name, "worker"),
        )

    def start(self) -> None:
        self._profile.start()

    def stop(self) -> Mapping[str, Any]:
        with self._folder as folder:
            self._profile.stop()
            for path in Path(folder).glob("*/ASCEND_PROFILER_OUTPUT/trace_view.json"):
                return {"traceEvents": json.loads(path.read_bytes())}
        raise DeviceError(
            "torch_npu's profiler wrote no trace_view.json. It needs CANN's msprof on the PATH; "
            "its own message is on stderr."
        )
