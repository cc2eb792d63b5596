"""Any build of Bedplate, through its public names alone, timed by this checkout's code."""

from __future__ import annotations

import runpy
from pathlib import Path
from typing import Any

import bedplate
from benchmarks.contenders.serving import serve

_WORKLOADS = Path(__file__).parents[2] / "core/src/bedplate/builtin/commands/workloads.py"


class Baseline:
    def __init__(self, model: str, threads: int, kernels: str | None, **settings: Any) -> None:
        options = {"cpu.threads": threads, "cpu.kernels": kernels or "auto"}
        self._engine = bedplate.Engine(
            model, device="cpu", enable_prefix_caching=False, options=options, **settings
        )
        self._time_requests = runpy.run_path(str(_WORKLOADS))["time_requests"]

    def version(self) -> str:
        return bedplate.__version__

    def time(self, prompts: list[list[int]], new_tokens: int) -> Any:
        return self._time_requests(self._engine, prompts, new_tokens)


if __name__ == "__main__":
    serve(Baseline)
