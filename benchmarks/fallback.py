"""A native model forced through the transformers fallback, beside itself and beside transformers.

The peer is the one that the tests use, in this environment.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from statistics import median

from bedplate.builtin.commands.workloads import BATCH, DECODE, format_spread
from bedplate_cpu.host import processor_name
from benchmarks.contenders.process import ContenderError, Launch, Process
from benchmarks.engines import launch_bedplate
from benchmarks.limits.check import ratios
from benchmarks.models import short_name, vocab_size
from benchmarks.options import common_parser
from benchmarks.peers.store import checkpoint
from benchmarks.table import markdown_row, markdown_table

_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_WAYS = ("traced", "paged")
_PEER_DTYPES = ("float32", "bfloat16")
_WORKLOADS = {each.name: each for each in (DECODE, BATCH)}


def _launches(model: str, threads: int, kernels: str | None) -> dict[str, Launch]:
    launches = {"native": launch_bedplate(model, 16, threads, kernels)}
    for way in _WAYS:
        options = {"transformers.force": True, "transformers.way": way}
        launches[way] = launch_bedplate(model, 16, threads, kernels, options=options)
    for dtype in _PEER_DTYPES:
        keywords = {"model": str(checkpoint(model)), "threads": threads, "dtype": dtype}
        launches[dtype] = Launch("benchmarks.contenders.with_transformers", keywords)
    return launches


def _race(
    model: str, launches: dict[str, Launch], workloads: Sequence[str], rounds: int
) -> Iterator[list[str]]:
    with ExitStack() as stack:
        engines = {name: stack.enter_context(Process(each)) for name, each in launches.items()}
        for engine in engines.values():
            engine.time([[1, 2, 3]], 2)
        for workload in map(_WORKLOADS.__getitem__, workloads):
            rates: dict[str, list[float]] = {name: [] for name in engines}
            for number in range(rounds):
                for name, engine in engines.items():
                    timing = engine.run(workload, vocab_size(model), number)
                    rates[name].append(workload.rate(timing))
            peer = max(_PEER_DTYPES, key=lambda dtype: median(rates[dtype]))
            for way in _WAYS:
                ours = rates[way]
                figures = ours, ratios(ours, rates["native"]), ratios(ours, rates[peer])
                subject = f"{short_name(model)}, {workload.name}"
                yield [subject, way, *map(format_spread, figures), peer]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = common_parser(__doc__, has_widths=False)
    parser.add_argument("--workloads", nargs="+", choices=_WORKLOADS, default=list(_WORKLOADS))
    parser.set_defaults(models=[_MODEL])
    options = parser.parse_args(arguments)
    print(f"{processor_name()}, {options.threads} threads. Median (range).\n")
    columns = ["Measure", "Fastest way allowed", "Tokens/s", "To native", "To transformers"]
    print(markdown_table([*columns, "Its dtype"], []), flush=True)
    for model in options.models:
        launches = _launches(model, options.threads, options.kernels)
        for row in _race(model, launches, options.workloads, options.rounds):
            print(markdown_row(row), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (ContenderError, OSError) as error:
        raise SystemExit(str(error)) from None
