"""From process start to the first token, beside `import torch`, in turns."""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from statistics import median


def seconds_to_first_byte(arguments: list[str]) -> float:
    started = time.perf_counter()
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        _, errors = process.communicate()
    if process.returncode:
        raise SystemExit(errors.decode())
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    commands = {
        # It prints, so that the time that torch takes to exit is not counted against it.
        "import torch": ["-c", "import torch; print(flush=True)"],
        "bedplate run": ["-m", "bedplate", "run", arguments.model, "Hello", "--max-tokens", "8"],
    }
    # The first round downloads the model and fills the page cache.
    _, *rounds = (
        [seconds_to_first_byte(command) for command in commands.values()]
        for _ in range(1 + arguments.rounds)
    )
    baseline, ours = columns = list(zip(*rounds, strict=True))
    for name, times in zip(commands, columns, strict=True):
        print(f"{name}: {median(times):.2f} s ({min(times):.2f}-{max(times):.2f})")
    print(f"ratio: {median(ours) / median(baseline):.2f}")


if __name__ == "__main__":
    main()
