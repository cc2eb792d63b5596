"""Sixteen streaming clients, beside the engine in one process and beside llama.cpp's server."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise, product

import numpy as np

from bedplate.builtin.commands.workloads import BATCH, Timing, format_figure, format_spread
from bedplate_cpu.host import processor_name
from benchmarks.contenders.process import SETTLE_S, ContenderError, Process
from benchmarks.engines import launch_bedplate
from benchmarks.limits.check import ratios
from benchmarks.models import SMALL, short_name, vocab_size
from benchmarks.options import common_parser
from benchmarks.serving.clients import stream_together
from benchmarks.serving.servers import bedplate_command, llama_commands, serving
from benchmarks.table import markdown_table

_HEADER = ["Engine", "Tokens/s", "To in-process", "First token, ms", "Each later token, ms"]


@dataclass
class Tally:
    rates: list[float] = field(default_factory=list)
    first_token_seconds: list[float] = field(default_factory=list)
    gap_seconds: list[float] = field(default_factory=list)

    def add(self, streams: Sequence[Sequence[float]]) -> None:
        firsts = [times[0] for times in streams]
        self.rates.append(BATCH.rate(Timing(min(firsts), max(times[-1] for times in streams))))
        self.first_token_seconds += firsts
        self.gap_seconds += (later - sooner for each in streams for sooner, later in pairwise(each))

    def cells(self, baseline: Sequence[float]) -> list[str]:
        latencies = (
            " / ".join(map(format_figure, 1000 * np.percentile(seconds, [50, 99])))
            for seconds in (self.first_token_seconds, self.gap_seconds)
        )
        return [format_spread(self.rates), format_spread(ratios(self.rates, baseline)), *latencies]


def measure(model: str, width: int, threads: int, kernels: str | None, rounds: int) -> str:
    commands = {"bedplate serve": bedplate_command(model, width, threads, kernels)}
    commands |= llama_commands(model, width, threads, BATCH)
    baseline: list[float] = []
    tallies = {name: Tally() for name in commands}
    with ExitStack() as stack:
        engine = stack.enter_context(Process(launch_bedplate(model, width, threads, kernels)))
        ports = {name: stack.enter_context(serving(each)).port for name, each in commands.items()}
        for number in range(-1, rounds):  # The first round only warms up.
            prompts = BATCH.prompts(vocab_size(model), seed=number)
            timing = engine.time(prompts, BATCH.new_tokens)
            baseline += [BATCH.rate(timing)] if number >= 0 else []
            for name, port in ports.items():
                time.sleep(SETTLE_S)
                streams = stream_together(port, prompts, BATCH.new_tokens)
                if number >= 0:
                    tallies[name].add(streams)
    rows = [[name, *tally.cells(baseline)] for name, tally in tallies.items()]
    return markdown_table(_HEADER, [["In-process", format_spread(baseline), "", "", ""], *rows])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = common_parser(__doc__)
    parser.set_defaults(models=[SMALL], widths=[8], rounds=7)
    options = parser.parse_args(arguments)
    print(f"{processor_name()}, {options.threads} threads, {BATCH}.")
    print("Rates: median (range). Latencies: median / 99th percentile.")
    for model, width in product(options.models, options.widths):
        table = measure(model, width, options.threads, options.kernels, options.rounds)
        print(f"\n{short_name(model)}, {width} bits\n\n{table}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except (ContenderError, OSError) as error:
        raise SystemExit(str(error)) from None
