"""Two or three ranks beside one process on the same cores: token rates, and each rank's memory."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from statistics import median
from typing import Any

from bedplate.builtin.commands.workloads import Workload, format_spread
from bedplate_cpu.host import processor_name
from benchmarks.contenders.process import ContenderError, Process
from benchmarks.engines import launch_bedplate
from benchmarks.limits.check import ratios
from benchmarks.models import SMALL, config_of, vocab_size
from benchmarks.options import add_workloads, common_parser
from benchmarks.table import markdown_table

_ALONE = "One process"


def _layouts(model: str) -> dict[str, dict[str, Any]]:
    heads = config_of(model)["num_key_value_heads"]
    ranks = next((size for size in range(2, heads) if heads % size == 0), heads)
    return {
        _ALONE: {},
        f"Tensor, {ranks} ranks": {"tensor_parallel_size": ranks},
        "Pipeline, 2 ranks": {"pipeline_parallel_size": 2},
        "Data, 2 ranks": {"data_parallel_size": 2},
    }


def _race(
    model: str, width: int, kernels: str | None, rounds: int, workloads: Sequence[Workload]
) -> str:
    with ExitStack() as stack:
        engines = {}
        for name, sizes in _layouts(model).items():
            launch = launch_bedplate(model, width, None, kernels, max_model_len=1024, **sizes)
            engines[name] = stack.enter_context(Process(launch))
            engines[name].time([[1, 2, 3]] * 2, 2)
        rows = {name: [name] for name in engines}
        for workload in workloads:
            rates: dict[str, list[float]] = {name: [] for name in engines}
            for number in range(rounds):
                for name, engine in engines.items():
                    rates[name].append(
                        workload.rate(engine.run(workload, vocab_size(model), number))
                    )
            for name, own in rates.items():
                ratio = "" if name == _ALONE else f" ({median(ratios(own, rates[_ALONE])):.2f})"
                rows[name].append(
                    format_spread(own) if name == _ALONE else f"{median(own):.3g}{ratio}"
                )
        for name, engine in engines.items():
            rows[name].append(", ".join(str(n // 10**6) for n in engine.call("peaks_of_ranks")))
    heads = ["Layout", *(workload.name for workload in workloads), "Each rank's peak, MB"]
    return markdown_table(heads, list(rows.values()))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = common_parser(__doc__)
    parser.set_defaults(models=[SMALL], widths=[16])
    add_workloads(parser)
    options = parser.parse_args(arguments)
    workloads = options.workloads
    for model in options.models:
        for width in options.widths:
            print(f"{model} at {width} bits, on {processor_name()}. Tokens/s (to one process).\n")
            print(_race(model, width, options.kernels, options.rounds, workloads), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (ContenderError, OSError) as error:
        raise SystemExit(str(error)) from None
