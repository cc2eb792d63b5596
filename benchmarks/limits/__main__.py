"""Bedplate alone, against its goals and against itself. Rows appear as they are done."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from statistics import median

from bedplate.builtin.commands.workloads import format_spread
from bedplate_cpu.host import processor_name
from benchmarks.contenders.process import ContenderError
from benchmarks.limits import adapters, draft, memory, scale, speculation, stall, start
from benchmarks.limits.check import Finding, Rig
from benchmarks.models import short_name
from benchmarks.options import common_parser
from benchmarks.table import markdown_row, markdown_table

CHECKS = {
    module.__name__.rpartition(".")[2]: module.CHECK
    for module in (memory, start, scale, stall, speculation, draft, adapters)
}


def row(model: str, width: int, finding: Finding) -> str:
    ratio = median(finding.ratios)
    is_met = ratio <= finding.bar if finding.is_ceiling else ratio >= finding.bar
    bar = f"at {'most' if finding.is_ceiling else 'least'} {finding.bar}"
    figures = format_spread(finding.ratios), bar, "yes" if is_met else "no", finding.detail
    return markdown_row([finding.subject, short_name(model), width, *figures])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = common_parser(__doc__)
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    options = parser.parse_args(arguments)
    print(f"{processor_name()}, {options.threads} threads. Median (range).\n")
    header = ["Measure", "Model", "Bits", "Ratio", "Goal", "Met", "From"]
    print(markdown_table(header, []), flush=True)
    rig = Rig(options.threads, options.kernels, options.rounds)
    for name in options.checks:
        measure, models, widths = CHECKS[name]
        for model, width in product(options.models or models, options.widths or widths):
            for finding in measure(rig, model, width):
                print(row(model, width, finding), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (ContenderError, OSError) as error:
        raise SystemExit(str(error)) from None
