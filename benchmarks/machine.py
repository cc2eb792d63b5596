"""The machine's measured limits, from `machine.c`."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from benchmarks.contenders.process import clean_environment
from benchmarks.peers.store import run

_FLAGS = ("-O2", "-ffp-contract=fast", "-fopenmp")


class Machine:
    def __init__(self, threads: int, scratch: Path, *, avx2_only: bool = False) -> None:
        self._threads = threads
        self._program = scratch / "machine"
        source = Path(__file__).with_suffix(".c")
        target = "-march=x86-64-v3" if avx2_only else "-march=native"
        run(os.environ.get("CC", "cc"), *_FLAGS, target, source, "-o", self._program)

    def bandwidth(self) -> float:
        """Return the GB/s that the best way to read sustains, on a buffer far beyond the caches."""
        return self._measure("bandwidth")["bandwidth"]

    def arithmetic(self) -> dict[str, float]:
        """Return the GOP/s of each kind of multiply-add that the processor has."""
        return self._measure("arithmetic")

    def _measure(self, what: str) -> dict[str, float]:
        command = [str(self._program), what, str(self._threads)]
        output = subprocess.check_output(command, env=clean_environment(), text=True)
        lines = (line.rpartition(" ") for line in output.splitlines())
        return {name: float(value) for name, _, value in lines}
