"""Bedplate beside llama.cpp on the same GGUF files: speed, memory, start-up and accuracy."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from bedplate.builtin.commands.workloads import DECODE, PREFILL, format_figure, format_spread
from bedplate_cpu.host import processor_name
from benchmarks.contenders.process import ContenderError, Launch, Process
from benchmarks.engines import OURS, Entrant, launch_gguf, launch_transformers, llama_cpp_entrant
from benchmarks.machine import Machine
from benchmarks.models import LARGE, SMALL, vocab_size
from benchmarks.options import add_workloads, common_parser
from benchmarks.peers import llama_cpp
from benchmarks.quality import Judge
from benchmarks.race import Race
from benchmarks.startup import IMPORT_TORCH, first_token_command, time_in_turns
from benchmarks.table import markdown_row, markdown_table
from benchmarks.tuning import tune

_ALLOWANCE_MB, _ALLOWED_GROWTH = 700, 1.15
_KL_TOKENS = 512


class Bench:
    """The measures of one model. Each yields a table's header, and then its rows."""

    def __init__(self, options: argparse.Namespace, model: str, scratch: Path) -> None:
        self._options, self._model, self._scratch = options, model, scratch
        self._files = {kind: llama_cpp.gguf(model, kind) for kind in options.types}

    def speed(self) -> Iterator[Sequence[object]]:
        yield "Type", "Workload", OURS, "llama.cpp", "Ratio", "The file's bytes / bandwidth"
        machine = Machine(self._options.threads, self._scratch)
        workloads = self._options.workloads
        # Its settings concern attention and batching, which a small model ranks as well.
        peer = llama_cpp_entrant(["Q8_0"], self._options.threads)
        tuned = tune(peer, SMALL, workloads)
        ours = Entrant(OURS, lambda _, settings: self._ours(self._files[settings["weights"]]))
        for kind, path in self._files.items():
            chosen = {name: settings | {"weights": kind} for name, settings in tuned.items()}
            field = [(ours, {name: {"weights": kind} for name in tuned}), (peer, chosen)]
            bandwidths = []
            with Race(self._model, kind, workloads, field) as race:
                for heat in race.heats():
                    for number in range(self._options.rounds):
                        if DECODE in heat:
                            bandwidths.append(machine.bandwidth())
                        race.run_round(heat, number, repeat_all=True)
            for workload, cell in race.cells.items():
                share = ""
                if workload is DECODE:
                    read_gb = path.stat().st_size * median(cell.rates[OURS]) / 1e9
                    share = f"{read_gb / median(bandwidths):.2f} of {median(bandwidths):.1f} GB/s"
                rates = map(format_spread, (cell.rates[OURS], cell.rates["llama.cpp"]))
                yield kind, workload.name, *rates, f"{cell.ratio():.2f}", share

    def memory(self) -> Iterator[Sequence[object]]:
        yield "Type", "File, MB", "Peak resident, MB", "Allowed, MB"
        request = replace(PREFILL, new_tokens=16)
        for kind, path in self._files.items():
            with Process(self._ours(path)) as engine:
                engine.run(request, vocab_size(self._model), seed=0)
                cache_mb = engine.call("cache_bytes", request.prompt_tokens + 16) / 1e6
                peak_mb = engine.call("peak_resident_bytes") / 1e6
            file_mb = path.stat().st_size / 1e6
            allowed_mb = _ALLOWED_GROWTH * file_mb + cache_mb + _ALLOWANCE_MB
            yield kind, *map(format_figure, (file_mb, peak_mb, allowed_mb))

    def start(self) -> Iterator[Sequence[object]]:
        yield "Type", "First token, s", "`import torch`, s", "Ratio"
        commands = [first_token_command(str(path)) for path in self._files.values()]
        baseline, *columns = time_in_turns([IMPORT_TORCH, *commands], 3 * self._options.rounds)
        for kind, times in zip(self._files, columns, strict=True):
            ratio = f"{median(times) / median(baseline):.2f}"
            yield kind, format_spread(times), format_spread(baseline), ratio

    def accuracy(self) -> Iterator[Sequence[object]]:
        yield "Type", f"{OURS}'s mean KL", "llama.cpp's"
        threads = self._options.threads
        for kind, path in self._files.items():
            reference = launch_transformers(self._model, threads, "float32")
            reference = replace(reference, keywords={**reference.keywords, "gguf_file": str(path)})
            judge = Judge(self._model, reference, self._scratch, _KL_TOKENS)
            peer = llama_cpp_entrant([kind], threads)
            engines = self._ours(path), peer.launch(self._model, peer.first_choices)
            yield kind, *(f"{judge.divergence(engine):.4f}" for engine in engines)

    def _ours(self, path: Path) -> Launch:
        return launch_gguf(path, self._options.threads, self._options.kernels)


MEASURES = ("speed", "memory", "start", "accuracy")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = common_parser(__doc__, has_widths=False)
    parser.set_defaults(models=[LARGE])
    add = parser.add_argument
    add("--types", nargs="+", default=["Q4_K_M", "Q8_0", "IQ4_XS"], help="as llama-quantize has")
    add("--measures", nargs="+", choices=MEASURES, default=MEASURES)
    add_workloads(parser)
    options = parser.parse_args(arguments)
    print(f"{processor_name()}, {options.threads} threads. Median (range).")
    for model in options.models:
        with TemporaryDirectory() as scratch:
            bench = Bench(options, model, Path(scratch))
            for measure in options.measures:
                rows = getattr(bench, measure)()
                print(f"\n{model}: {measure}\n\n{markdown_table(next(rows), [])}", flush=True)
                for row in rows:
                    print(markdown_row(row), flush=True)


if __name__ == "__main__":
    try:
        main()
    except (ContenderError, OSError) as error:
        raise SystemExit(str(error)) from None
