"""Bedplate, through `Engine`, timed as `bedplate bench` times it."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import bedplate
from bedplate.builtin.commands.workloads import Timing, time_requests
from bedplate.builtin.models import BUILTIN_MODELS
from benchmarks.contenders.serving import serve


class Bedplate:
    def __init__(
        self, model: str, threads: int | None, kernels: str | None, **settings: Any
    ) -> None:
        self._adapters: Sequence[str] = ()
        options = {"cpu.threads": threads, "cpu.kernels": kernels or "auto"}
        options |= settings.pop("options", {})
        self._engine = bedplate.Engine(
            model, device="cpu", enable_prefix_caching=False, options=options, **settings
        )

    def version(self) -> str:
        return f"{bedplate.__version__}, kernels {self._engine.plan.facts['kernels']}"

    def time(self, prompts: list[list[int]], new_tokens: int) -> Timing:
        return time_requests(self._engine, prompts, new_tokens, self._adapters)

    def use_adapters(self, names: Sequence[str]) -> None:
        """Have the timed requests take these adapters in turn."""
        self._adapters = names

    def embed(self, texts: list[str]) -> tuple[float, list[list[float]]]:
        """Return the seconds that it took, and the vectors."""
        started = time.perf_counter()
        vectors = self._engine.embed(texts, truncate=True)
        return time.perf_counter() - started, vectors.tolist()

    def save_logits(self, token_ids: list[int], path: str) -> None:
        np.save(path, self._engine.logits(token_ids).numpy())

    def chat_prompt(self, message: str) -> list[int]:
        return self._engine.chat_prompt([{"role": "user", "content": message}])

    def drafts(self) -> tuple[int, int]:
        """Return how many tokens have been drafted, and how many of them accepted."""
        stats = self._engine.stats()
        return stats.drafted_tokens, stats.accepted_tokens

    def weights_bytes(self, roles: Sequence[str] = ()) -> int:
        """Return the packed matrices' exact size, which the budget only estimates."""
        # The kernels must come after torch, which the engine has imported by now.
        from bedplate_cpu._native import matrix_bytes
        from bedplate_cpu.formats import MATRIX_ROLES, Formats

        plan = self._engine.plan
        formats = Formats(plan.config, plan.facts["kernels"])
        specs = BUILTIN_MODELS[plan.config.model.architecture].weight_specs(plan.config)
        return sum(
            math.prod(spec.shape[:-2]) * matrix_bytes(formats.choose(spec), *spec.shape[-2:])
            for spec in specs
            if spec.role in (roles or MATRIX_ROLES)
        )

    def cache_bytes(self, tokens: int) -> int:
        """Return the size of the blocks that one sequence of this length uses."""
        plan = self._engine.plan
        return plan.cache_cost.total_bytes(-(-tokens // plan.config.settings.block_size))

    def peaks_of_ranks(self) -> list[int]:
        pids = [plan.facts["process"].split()[0] for plan in self._engine.plan.ranks]
        return [self.peak_resident_bytes(pid) for pid in pids or ["self"]]

    def peak_resident_bytes(self, pid: str = "self") -> int:
        # `getrusage` would start from the peak of the process that spawned this one.
        peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
        assert peak
        return int(peak[1]) * 1024


if __name__ == "__main__":
    serve(Bedplate)
