"""Bedplate beside llama.cpp, OpenVINO GenAI and transformers, which are set up if they are missing.

The first model is also that of the trials of settings, of the KL and of the long workloads.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from bedplate.cli.workloads import PREFILL
from bedplate_cpu.host import processor_name
from benchmarks.contenders.process import ContenderError
from benchmarks.engines import Entrant, entrants, launch_transformers
from benchmarks.machine import Machine
from benchmarks.models import MEDIUM, QUANTIZATIONS, SMALL
from benchmarks.options import common_parser
from benchmarks.plot import render_plot
from benchmarks.quality import Judge
from benchmarks.race import Race
from benchmarks.results import Results
from benchmarks.table import render_table
from benchmarks.tuning import tune
from benchmarks.workloads import BY_NAME, LONG


class Comparison:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self._options = options
        self._scratch = scratch
        self._workloads = [BY_NAME[name] for name in BY_NAME if name in options.workloads]
        self._fields = {
            width: entrants(
                width, options.threads, options.kernels, options.ik_llama, options.avx2_only
            )
            for width in options.widths
        }
        processor = processor_name() + (", held to AVX2" if options.avx2_only else "")
        self.results = Results(
            processor=processor, threads=options.threads, tuned_on=options.models[0]
        )
        if options.reuse:
            self.results.reuse(Results.read(options.reuse))

    def set_up(self) -> None:
        """Build and convert everything first, so that a failure does not come after an hour."""
        for field in self._fields.values():
            for entrant in field:
                for model in self._options.models:
                    for name, values in entrant.choices.items():
                        for value in values:
                            entrant.launch(model, entrant.first_choices | {name: value})

    def tune(self) -> None:
        for width, field in self._fields.items():
            for entrant in field:
                settings = self.results.format(width, entrant.name).settings
                missing = [each for each in self._workloads if each.name not in settings]
                if not entrant.choices:
                    settings.update({each.name: {} for each in missing})
                elif missing:
                    settings.update(tune(entrant, self.results.tuned_on, missing))
                    self.save()

    def judge_quality(self) -> None:
        model = self.results.tuned_on
        reference = launch_transformers(model, self._options.threads, "float32")
        judge = cache(lambda: Judge(model, reference, self._scratch))
        for width, field in self._fields.items():
            for entrant in field:
                known = self.results.format(width, entrant.name)
                if known.kl is None and entrant.gives_logits:
                    # Scoring a text is a prefill, so it is done as that is timed.
                    settings = known.settings.get(PREFILL.name, entrant.first_choices)
                    known.kl = judge().divergence(entrant.launch(model, settings))
                    self.save()

    def race(self) -> None:
        machine = Machine(self._options.threads, self._scratch)
        for model in self._options.models:
            for width, field in self._fields.items():
                self._race(model, width, field, machine)
        self.results.finished = True
        self.save()

    def save(self) -> None:
        self._options.output.parent.mkdir(parents=True, exist_ok=True)
        self.results.write(self._options.output)
        draw(self.results, self._options.output)

    def _race(self, model: str, width: int, field: Sequence[Entrant], machine: Machine) -> None:
        results = self.results
        workloads = [w for w in self._workloads if w not in LONG or model == results.tuned_on]
        if not workloads:
            return
        tuned = [(entrant, results.format(width, entrant.name).settings) for entrant in field]
        with Race(model, width, workloads, tuned) as race:
            race.warm_up()
            results.versions |= race.versions
            results.cells += race.cells.values()
            for name, limit in machine.arithmetic().items():
                results.arithmetic_gop_per_s.setdefault(name, []).append(limit)
            for number in range(self._options.rounds):
                try:
                    results.bandwidth_gb_per_s.append(machine.bandwidth())
                    race.run_round(number, repeat_all=self._options.repeat_all)
                finally:
                    self.save()


def draw(results: Results, json_path: Path) -> None:
    json_path.with_suffix(".md").write_text(render_table(results), encoding="utf-8")
    json_path.with_suffix(".svg").write_text(render_plot(results), encoding="utf-8")


def _batched_bench(build: str) -> Path:
    for program in Path(build).resolve().glob("**/llama-batched-bench"):
        if program.is_file() and os.access(program, os.X_OK):
            return program
    raise argparse.ArgumentTypeError(f"{build} holds no program named llama-batched-bench")


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = common_parser(__doc__)
    parser.set_defaults(models=[SMALL, MEDIUM], widths=list(QUANTIZATIONS))
    add = parser.add_argument
    add("--workloads", nargs="+", choices=BY_NAME, default=list(BY_NAME))
    add("--avx2-only", action="store_true", help="hide AVX-512 and VNNI from every engine")
    add("--ik-llama", type=_batched_bench, metavar="BUILD", help="a build folder of ik_llama.cpp")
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
    add("--set-up-only", action="store_true", help="build the peers, convert the models, and stop")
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
            comparison.set_up()
            if options.set_up_only:
                return
            comparison.tune()
            if not options.no_kl:
                comparison.judge_quality()
            comparison.race()
        results = comparison.results
    print(render_table(results), end="")


if __name__ == "__main__":
    try:
        main()
    except (ContenderError, OSError) as error:
        raise SystemExit(str(error)) from None
