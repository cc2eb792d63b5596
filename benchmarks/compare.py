"""Bedplate beside ik_llama.cpp, llama.cpp and OpenVINO GenAI, which are set up if missing."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from bedplate.builtin.commands.workloads import PREFILL, Workload
from bedplate_cpu.host import processor_name
from benchmarks.contenders.process import ContenderError
from benchmarks.engines import (
    OURS_WITH_INT8_CACHE,
    Entrant,
    Settings,
    entrants,
    is_ours,
    launch_transformers,
)
from benchmarks.machine import Machine
from benchmarks.models import LARGE, QUANTIZATIONS
from benchmarks.options import add_workloads, common_parser
from benchmarks.plot import render_plot
from benchmarks.quality import Judge
from benchmarks.race import Race
from benchmarks.random_models import CUT_SHAPES, QWEN3_4B, QWEN3_30B, cut_model
from benchmarks.results import Results
from benchmarks.roofline import Demands
from benchmarks.table import render_table
from benchmarks.tuning import tune
from benchmarks.workloads import LONG, SHORT


class Event(NamedTuple):
    """What one race is of."""

    model: str
    width: int
    workloads: Sequence[Workload]


# A long prompt's time is mostly attention's, which is the same at every width and in every layer.
_PROGRAMME = (
    *(Event(model, width, SHORT) for model, width in product((LARGE, QWEN3_4B), QUANTIZATIONS)),
    Event(QWEN3_30B, 4, SHORT),
    Event(QWEN3_4B, 4, LONG),
)


def _resolve(model: str) -> str:
    return str(cut_model(model)) if model in CUT_SHAPES else model


def _events(options: argparse.Namespace) -> list[Event]:
    """Return the programme, or every combination for named models, less what the flags omit."""
    events: Sequence[Event] = _PROGRAMME
    if options.models:
        events = [Event(*each) for each in product(options.models, QUANTIZATIONS, (SHORT, LONG))]
    return [
        Event(_resolve(model), width, chosen)
        for model, width, workloads in events
        if width in options.widths
        and (chosen := [each for each in workloads if each in options.workloads])
    ]


class Comparison:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self._options = options
        self._scratch = scratch
        self._events = _events(options)
        if not self._events:
            raise SystemExit("No such cell is run by default. Name its model with --models.")
        self._fields = {
            width: entrants(
                width, options.threads, options.kernels, options.ik_llama, options.avx2_only
            )
            for _, width, _ in self._events
        }
        self.results = Results(
            processor=processor_name() + (", held to AVX2" if options.avx2_only else ""),
            threads=options.threads,
            tuned_on=_resolve((options.models or [QWEN3_4B])[0]),
            judged_on=_resolve((options.models or [LARGE])[0]),
        )
        if options.reuse:
            self.results.reuse(Results.read(options.reuse))

    def tune(self) -> None:
        for event in self._events:
            for entrant, settings in self._field(event):
                if missing := [each for each in event.workloads if each.name not in settings]:
                    settings.update(tune(entrant, self.results.tuned_on, missing))
                    self.save()

    def convert(self) -> None:
        """Make every file before the rounds, so that a failure does not come after an hour."""
        for event in self._events:
            for entrant, settings in self._field(event):
                for workload in event.workloads:
                    entrant.launch(event.model, settings[workload.name])

    def judge_quality(self) -> None:
        model = self.results.judged_on
        reference = launch_transformers(model, self._options.threads, "float32")
        judge = cache(lambda: Judge(model, reference, self._scratch))
        for event in self._events:
            for entrant, settings in self._field(event):
                known = self.results.format(event.width, entrant.name)
                if known.kl is None:
                    # Scoring a text is a prefill, so it is done as that is timed.
                    chosen = settings.get(PREFILL.name, entrant.first_choices)
                    known.kl = judge().divergence(entrant.launch(model, chosen))
                    self.save()

    def race(self) -> None:
        machine = Machine(self._options.threads, self._scratch, avx2_only=self._options.avx2_only)
        for event in self._events:
            self._race(event, machine)
        self.results.finished = True
        self.save()

    def save(self) -> None:
        self._options.output.parent.mkdir(parents=True, exist_ok=True)
        self.results.write(self._options.output)
        draw(self.results, self._options.output)

    def _field(self, event: Event) -> list[tuple[Entrant, dict[str, Settings]]]:
        """Return who runs in an event, each with its settings by workload."""
        return [
            (entrant, self.results.format(event.width, entrant.name).settings)
            for entrant in self._fields[event.width]
            if entrant.name != OURS_WITH_INT8_CACHE or event.workloads[0] in LONG
        ]

    def _race(self, event: Event, machine: Machine) -> None:
        results, field = self.results, self._field(event)
        with Race(*event, field) as race:
            results.cells += race.cells.values()
            for name, limit in machine.arithmetic().items():
                results.arithmetic_gop_per_s.setdefault(name, []).append(limit)
            demands = {
                entrant.name: Demands.of(event.model, race.process(entrant, {}))
                for entrant, _ in field
                if is_ours(entrant.name)
            }
            for heat in race.heats():
                results.versions |= race.versions
                for number in range(self._options.rounds):
                    if heat[0].new_tokens > 1 or not results.bandwidth_gb_per_s:
                        results.bandwidth_gb_per_s.append(machine.bandwidth())
                    for workload in heat:
                        cell = race.cells[workload]
                        cell.demands = demands
                        cell.bandwidth_gb_per_s.append(results.bandwidth_gb_per_s[-1])
                    try:
                        race.run_round(heat, number, repeat_all=self._options.repeat_all)
                    finally:
                        self.save()


def draw(results: Results, json_path: Path) -> None:
    json_path.with_suffix(".md").write_text(render_table(results), encoding="utf-8")
    json_path.with_suffix(".svg").write_text(render_plot(results), encoding="utf-8")


def _ik_source(folder: str) -> Path:
    if not Path(folder, "ggml", "src", "iqk").is_dir():
        raise argparse.ArgumentTypeError(f"{folder} is not a checkout of ik_llama.cpp")
    return Path(folder).resolve()


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = common_parser(__doc__)
    parser.set_defaults(widths=list(QUANTIZATIONS))
    add = parser.add_argument
    add_workloads(parser, (*SHORT, *LONG))
    add("--avx2-only", action="store_true", help="hide AVX-512 and VNNI from every engine")
    add("--ik-llama", type=_ik_source, metavar="FOLDER", help="a checkout of ik_llama.cpp")
    add(
        "--output",
        type=Path,
        default=Path("build", "compare.json"),
        metavar="JSON",
        help="the table and the plot go beside it (default: %(default)s)",
    )
    add("--reuse", type=Path, metavar="JSON", help="take the peers' settings and KL from this run")
    add("--repeat-all", action="store_true", help="run peers that are far behind in every round")
    add("--no-kl", action="store_true", help="do not measure quality")
    add("--set-up-only", action="store_true", help="build, tune and judge the peers, and stop")
    add("--redraw", type=Path, metavar="JSON", help="only write the table and plot of this run")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    if options.redraw:
        results = Results.read(options.redraw)
        draw(results, options.redraw)
    else:
        with TemporaryDirectory() as scratch:
            comparison = Comparison(options, Path(scratch))
            comparison.tune()
            comparison.convert()
            if not options.no_kl:
                comparison.judge_quality()
            if options.set_up_only:
                return
            comparison.race()
        results = comparison.results
    print(render_table(results), end="")


if __name__ == "__main__":
    try:
        main()
    except (ContenderError, OSError) as error:
        raise SystemExit(str(error)) from None
