"""From process start to the first token, beside `import torch`, in turns."""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from collections.abc import Sequence
from statistics import median

from bedplate.builtin.commands.workloads import format_spread
from benchmarks.contenders.process import clean_environment
from benchmarks.models import SMALL

# It prints, so that the time that torch takes to exit is not counted against it.
IMPORT_TORCH = ["-c", "import torch; print(flush=True)"]


def seconds_to_first_byte(arguments: list[str]) -> float:
    started = time.perf_counter()
    command = [sys.executable, *arguments]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=clean_environment(), stdout=pipe, stderr=pipe) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        _, errors = process.communicate()
    if process.returncode:
        raise SystemExit(errors.decode())
    return seconds


def first_token_command(model: str) -> list[str]:
    return ["-m", "bedplate", "run", model, "Hello", "--max-tokens", "8"]


def time_in_turns(commands: Sequence[list[str]], rounds: int) -> list[list[float]]:
    """Return each command's seconds in each round."""
    # The first round downloads the model and fills the page cache.
    _, *timed = (list(map(seconds_to_first_byte, commands)) for _ in range(1 + rounds))
    return [list(times) for times in zip(*timed, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    commands = {
        "import torch": IMPORT_TORCH,
        "bedplate run": first_token_command(arguments.model),
    }
    baseline, ours = columns = time_in_turns(list(commands.values()), arguments.rounds)
    for name, times in zip(commands, columns, strict=True):
        print(f"{name}: {format_spread(times)} s")
    print(f"ratio: {median(ours) / median(baseline):.2f}")


if __name__ == "__main__":
    main()
