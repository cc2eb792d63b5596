"""The benchmark's side of the protocol: an engine in a process of its own."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Self

from bedplate.builtin.commands.workloads import Timing, Workload
from benchmarks.peers.store import NO_TELEMETRY, ROOT

SETTLE_S = 0.2  # for the last engine's threads to stop spinning
_TUNING_VARIABLES = ("BEDPLATE_", "GOMP_", "KMP_", "OMP_")


class ContenderError(Exception):
    """An engine's process ended. The message has what it printed."""


@dataclass(frozen=True)
class Launch:
    module: str
    keywords: Mapping[str, Any]
    python: Path = Path(sys.executable)
    variables: Mapping[str, str] = field(default_factory=dict)


def clean_environment() -> dict[str, str]:
    """Return this process's variables, less those that would change one engine's speed."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(_TUNING_VARIABLES)}
    return kept | NO_TELEMETRY


class Process:
    def __init__(self, launch: Launch) -> None:
        self._name = f"{launch.module} with {dict(launch.keywords)}"
        self._log = TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._child = subprocess.Popen(
            [launch.python, "-m", launch.module, json.dumps(dict(launch.keywords))],
            cwd=ROOT,
            env={**clean_environment(), **launch.variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )

    def call(self, method: str, *arguments: object) -> Any:
        assert self._child.stdin
        assert self._child.stdout
        with suppress(BrokenPipeError):  # The missing reply says the same.
            print(json.dumps([method, *arguments]), file=self._child.stdin, flush=True)
        if reply := self._child.stdout.readline():
            return json.loads(reply)
        status = self._child.wait()
        self._log.seek(0)
        raise ContenderError(f"{self._log.read()}\n{self._name} ended with status {status}.")

    def time(self, prompts: list[list[int]], new_tokens: int) -> Timing:
        time.sleep(SETTLE_S)
        return Timing(*self.call("time", prompts, new_tokens))

    def run(self, workload: Workload, vocab_size: int, seed: int) -> Timing:
        return self.time(workload.prompts(vocab_size, seed), workload.new_tokens)

    def close(self) -> None:
        if not self._log.closed:
            with suppress(BrokenPipeError), self._log, self._child:
                self._child.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
