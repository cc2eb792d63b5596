"""This checkout beside another build of Bedplate, on the workloads of `bedplate bench`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from pathlib import Path

from bedplate.builtin.commands.workloads import Workload, format_spread
from benchmarks.contenders.process import ContenderError, Launch
from benchmarks.engines import OURS, Entrant, Settings, launch_bedplate
from benchmarks.limits.check import ratios
from benchmarks.models import MEDIUM, QUANTIZATIONS, SMALL, short_name
from benchmarks.options import add_workloads, common_parser
from benchmarks.race import Race
from benchmarks.table import markdown_row, markdown_table

_BASELINE = "Baseline"
_CONTENDER = "benchmarks.contenders.with_baseline"


def _row(
    model: str, width: int, workloads: Sequence[Workload], launches: dict[str, Launch], rounds: int
) -> list[object]:
    def entrant(name: str) -> Entrant:
        return Entrant(name, lambda *_: launches[name])

    settings: dict[str, Settings] = {workload.name: {} for workload in workloads}
    with Race(model, width, workloads, [(entrant(name), settings) for name in launches]) as race:
        for heat in race.heats():
            for number in range(rounds):
                race.run_round(heat, number, repeat_all=True)
    gains = (ratios(cell.rates[OURS], cell.rates[_BASELINE]) for cell in race.cells.values())
    return [short_name(model), width, *map(format_spread, gains)]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = common_parser(__doc__)
    parser.set_defaults(models=[SMALL, MEDIUM], widths=list(QUANTIZATIONS))
    parser.add_argument("baseline", type=Path, help="the Python that has the other build")
    add_workloads(parser)
    options = parser.parse_args(arguments)
    workloads = options.workloads
    print("This build's rate over the baseline's, as the median of the rounds and their range.\n")
    print(markdown_table(["Model", "Bits", *(each.name for each in workloads)], []), flush=True)
    for model, width in product(options.models, options.widths):
        ours = launch_bedplate(model, width, options.threads, options.kernels)
        baseline = Launch(_CONTENDER, ours.keywords, options.baseline.absolute())
        launches = {OURS: ours, _BASELINE: baseline}
        print(markdown_row(_row(model, width, workloads, launches, options.rounds)), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (ContenderError, OSError) as error:
        raise SystemExit(str(error)) from None
