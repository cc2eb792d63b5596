"""Tokens per second beside transformers. The engines take turns, so noise falls on all alike."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from statistics import median

from bedplate.plugin import Placement
from bedplate_cpu.host import find_cores, processor_name
from benchmarks.workloads import WORKLOADS, prompts

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
_SETTLE_S = 0.2  # for the last engine's threads to stop spinning


class Contender:
    def __init__(self, engine: str, variant: str, model: str, threads: int) -> None:
        self.name = f"{engine} {variant}"
        module = f"benchmarks.contenders.with_{engine}"
        self.process = subprocess.Popen(
            [sys.executable, "-m", module, model, variant, str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def time(self, prompts: list[list[int]], new_tokens: int) -> float:
        assert self.process.stdin
        assert self.process.stdout
        print(json.dumps([prompts, new_tokens]), file=self.process.stdin, flush=True)
        if not (reply := self.process.stdout.readline()):
            raise SystemExit(f"{self.name} stopped; its error is above.")
        return float(reply)


def measure(
    model: str, kernels: str, threads: int, rounds: int
) -> dict[str, dict[str, list[float]]]:
    """Return each workload's rates by contender, ours first."""
    entries = [("bedplate", kernels), ("transformers", "bfloat16"), ("transformers", "float32")]
    rates: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in WORKLOADS}
    with ExitStack() as processes:
        contenders = [Contender(engine, variant, model, threads) for engine, variant in entries]
        for contender in contenders:
            processes.enter_context(contender.process)
        for contender in contenders:
            for count, length in ((1, 128), (1, 512), (16, 128)):
                contender.time(prompts(count, length), 2)
        for _ in range(rounds):
            for name, workload in WORKLOADS.items():
                for contender in contenders:
                    time.sleep(_SETTLE_S)
                    rates[name][contender.name].append(workload(contender.time))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=find_cores(Placement()).threads)
    parser.add_argument("--kernels", default="auto", help="a value of cpu.kernels")
    arguments = parser.parse_args()

    lines = []
    for model in arguments.models:
        rates = measure(model, arguments.kernels, arguments.threads, arguments.rounds)
        for workload, by_contender in rates.items():
            ours, *peers = map(median, by_contender.values())
            cells = [
                f"{median(r):,.0f} ({min(r):,.0f}-{max(r):,.0f})" for r in by_contender.values()
            ]
            lines.append([model.split("/")[-1], workload, *cells, f"{ours / max(peers):.1f}"])
    header = ["Model", "Workload", *by_contender, "Ratio to the faster"]
    print(f"{processor_name()}, {arguments.threads} threads. Tokens per second: median (range).\n")
    for line in (header, ["---"] * len(header), *lines):
        print(f"| {' | '.join(line)} |")


if __name__ == "__main__":
    main()
