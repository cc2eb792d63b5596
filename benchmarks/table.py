"""A comparison as Markdown."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from bedplate.builtin.commands.workloads import format_spread
from benchmarks.engines import IK_LLAMA, Settings, is_ours
from benchmarks.models import short_name
from benchmarks.quality import KL_TOKENS
from benchmarks.race import FAR_BEHIND
from benchmarks.random_models import CUT_SHAPES
from benchmarks.results import Cell, Results
from benchmarks.workloads import LONG

_LONG_NAMES = {workload.name for workload in LONG}


def markdown_row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(map(markdown_row, [header, ["---"] * len(header), *rows]))


def render_table(results: Results) -> str:
    short = [cell for cell in results.cells if cell.workload not in _LONG_NAMES]
    long = [cell for cell in results.cells if cell.workload in _LONG_NAMES]
    parts = [_machine(results), *_caveats(results)]
    if short:
        parts += ["Tokens per second, as the median and its range:", _rates(results, short)]
    if long:
        parts += [f"Long context, {LONG[0]}:", _rates(results, long)]
    parts += [
        f"Mean KL divergence from transformers in float32, over {KL_TOKENS:,} tokens of "
        f"{short_name(results.judged_on)} with the prefill's settings, and those that won the "
        f"trials on {short_name(results.tuned_on)}:",
        _formats(results),
    ]
    return "\n\n".join(parts) + "\n"


def _machine(results: Results) -> str:
    rows = [(f"{name}, GOP/s", each) for name, each in results.arithmetic_gop_per_s.items()]
    rows.insert(0, ("Reading memory, GB/s", results.bandwidth_gb_per_s))
    limits = [(name, format_spread(values)) for name, values in rows if values]
    versions = "; ".join(f"{engine} {version}" for engine, version in results.versions.items())
    table = markdown_table(["Limit", "Measured"], limits)
    return f"{results.processor}, {results.threads} threads. {versions}.\n\n{table}"


def _caveats(results: Results) -> Iterable[str]:
    if not results.finished:
        yield "This run did not finish."
    if IK_LLAMA not in results.engines():
        yield f"{IK_LLAMA} was not run."
    if any(short_name(cell.model) in CUT_SHAPES for cell in results.cells):
        yield (
            "A shape has few layers. That favours an engine which, as Bedplate does, spares most "
            "of the last one for the tokens whose logits are not wanted."
        )
    if any(len(set(map(len, cell.rates.values()))) > 1 for cell in results.cells):
        yield (
            "A figure without a range is from one run. A peer is not run again where it has less "
            f"than {FAR_BEHIND:.0%} of the fastest peer's rate."
        )


def _rates(results: Results, cells: Sequence[Cell]) -> str:
    engines = [name for name in results.engines() if any(name in cell.rates for cell in cells)]
    ours = list(filter(is_ours, engines))

    def figures(values: Iterable[float | None]) -> str:
        return "; ".join(f"{value:.2f}" for value in values if value is not None)

    rows = [
        [
            *(short_name(cell.model), cell.width, cell.workload),
            *(format_spread(cell.rates[name]) if name in cell.rates else "" for name in engines),
            figures(map(cell.ratio, ours)),
            figures(results.share_of_limit(cell, name) for name in ours),
        ]
        for cell in cells
    ]
    return markdown_table(["Model", "Bits", "Workload", *engines, "Ratio", "Of the limit"], rows)


def _formats(results: Results) -> str:
    rows = [
        (width, engine, "" if known.kl is None else f"{known.kl:.3g}", _settings(known.settings))
        for width, engine, known in results.each_format()
    ]
    return markdown_table(["Bits", "Engine", "KL", "Settings"], rows)


def _settings(by_workload: Mapping[str, Settings]) -> str:
    """Name each value once, with its workloads unless it is that of all."""
    users: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for workload, settings in by_workload.items():
        for name, value in settings.items():
            users[name]["unset" if value is None else str(value)].append(workload)
    return "; ".join(
        f"`{name}` "
        + " or ".join(
            value if len(values) == 1 else f"{value} ({', '.join(workloads)})"
            for value, workloads in values.items()
        )
        for name, values in users.items()
    )
