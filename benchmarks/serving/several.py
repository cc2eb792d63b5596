"""One server with three models, beside three servers: their memory, and questions a second."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from random import Random

from bedplate.builtin.commands.workloads import format_spread
from bedplate_cpu.host import processor_name
from benchmarks.contenders.process import SETTLE_S
from benchmarks.limits.check import ratios
from benchmarks.serving.retrieval import MODELS, answer_question
from benchmarks.serving.servers import Running, serving
from benchmarks.table import markdown_table

_SERVE = (sys.executable, "-m", "bedplate", "serve")
_ROUNDS, _QUESTIONS = 5, 8
_CLIENTS = (1, 4)


def memory_mib(pid: int) -> tuple[float, float]:
    """Return a process's resident memory, and the part of it that is not files' pages."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    sizes = {
        name: value.split()[0]
        for name, _, value in (x.partition(":") for x in lines)
        if "RSS" in name.upper()
    }
    return int(sizes["VmRSS"]) / 1024, int(sizes["RssAnon"]) / 1024


def _rate(servers: Mapping[str, Running], num_clients: int, seed: int) -> float:
    ports = {name: each.port for name, each in servers.items()}
    randoms = [Random(f"{num_clients} {seed} {number}") for number in range(_QUESTIONS)]
    time.sleep(SETTLE_S)
    with ThreadPoolExecutor(num_clients) as clients:
        started = time.perf_counter()
        list(clients.map(partial(answer_question, ports), randoms))
    return _QUESTIONS / (time.perf_counter() - started)


def main() -> None:
    rows = []
    with ExitStack() as stack:
        one = dict.fromkeys(MODELS, stack.enter_context(serving([*_SERVE, *MODELS.values()])))
        three = {name: stack.enter_context(serving([*_SERVE, x])) for name, x in MODELS.items()}

        def add_memory(when: str) -> None:
            apart = map(sum, zip(*(memory_mib(each.pid) for each in three.values()), strict=True))
            kinds = zip(("Resident", "Anonymous"), memory_mib(one["chat"].pid), apart, strict=True)
            for kind, ours, theirs in kinds:
                rows.append(
                    [f"{kind} MiB, {when}", f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.3f}"]
                )

        for servers in (one, three):
            answer_question({name: each.port for name, each in servers.items()}, Random(0))
        add_memory("after one question")
        for count in _CLIENTS:
            rates = [
                (_rate(one, count, seed), _rate(three, count, seed)) for seed in range(_ROUNDS)
            ]
            together, apart = zip(*rates, strict=True)
            spreads = map(format_spread, (together, apart, ratios(together, apart)))
            rows.append([f"Questions/s, {count} at once", *spreads])
        add_memory(f"after {len(_CLIENTS) * _ROUNDS * _QUESTIONS} more")
    print(f"{processor_name()}. Rates: median (range).")
    print(markdown_table(["", "One server", "Three servers", "Ratio"], rows))


if __name__ == "__main__":
    main()
