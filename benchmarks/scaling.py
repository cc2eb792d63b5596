"""Two or three ranks beside one process on the same cores: token rates, and each rank's memory."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from statistics import median

from bedplate.cli.workloads import BATCH, DECODE, PREFILL, format_spread
from bedplate_cpu.host import processor_name
from benchmarks.contenders.process import ContenderError, Process
from benchmarks.engines import launch_bedplate
from benchmarks.limits.check import ratios
from benchmarks.models import SMALL
from benchmarks.options import common_parser
from benchmarks.table import markdown_table

_VOCAB_SIZE = 49152
_ALONE = "One process"
_LAYOUTS = {
    _ALONE: {},
    "Tensor, 3 ranks": {"tensor_parallel_size": 3},
    "Pipeline, 2 ranks": {"pipeline_parallel_size": 2},
    "Data, 2 ranks": {"data_parallel_size": 2},
}
_WORKLOADS = (DECODE, PREFILL, BATCH)


def _race(model: str, width: int, kernels: str | None, rounds: int) -> str:
    with ExitStack() as stack:
        engines = {}
        for name, sizes in _LAYOUTS.items():
            launch = launch_bedplate(model, width, None, kernels, max_model_len=1024, **sizes)
            engines[name] = stack.enter_context(Process(launch))
            engines[name].time([[1, 2, 3]] * 2, 2)
        rows = {name: [name] for name in engines}
        for workload in _WORKLOADS:
            rates: dict[str, list[float]] = {name: [] for name in engines}
            for number in range(rounds):
                for name, engine in engines.items():
                    rates[name].append(workload.rate(engine.run(workload, _VOCAB_SIZE, number)))
            for name, own in rates.items():
                ratio = "" if name == _ALONE else f" ({median(ratios(own, rates[_ALONE])):.2f})"
                rows[name].append(
                    format_spread(own) if name == _ALONE else f"{median(own):.3g}{ratio}"
                )
        for name, engine in engines.items():
            rows[name].append(", ".join(str(n // 10**6) for n in engine.call("peaks_of_ranks")))
    heads = ["Layout", *(workload.name for workload in _WORKLOADS), "Each rank's peak, MB"]
    return markdown_table(heads, list(rows.values()))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = common_parser(__doc__)
    parser.set_defaults(models=[SMALL], widths=[16])
    options = parser.parse_args(arguments)
    for model in options.models:
        for width in options.widths:
            print(f"{model} at {width} bits, on {processor_name()}. Tokens/s (to one process).\n")
            print(_race(model, width, options.kernels, options.rounds), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (ContenderError, OSError) as error:
        raise SystemExit(str(error)) from None
