"""The timed rounds. The engines take turns, so that noise falls on all alike."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Self

from bedplate.cli.workloads import Timing, Workload, format_figure
from benchmarks.contenders.process import Process
from benchmarks.engines import OURS, Entrant, Settings
from benchmarks.models import short_name, vocab_size
from benchmarks.results import Cell
from benchmarks.tuning import key
from benchmarks.workloads import shape, trial

FAR_BEHIND = 2 / 3
"""A peer below this share of the fastest peer cannot decide a ratio, and costs the most time."""


def still_in(cell: Cell, engine: str) -> bool:
    if engine == OURS or engine not in cell.rates:
        return True
    # The leader's slowest run is the yardstick, so that one lucky run puts nobody out.
    leader = cell.fastest_peer()
    assert leader
    return max(cell.rates[engine]) >= FAR_BEHIND * min(cell.rates[leader])


class Race:
    """One model at one width. An engine has a process for each set of settings that it uses."""

    def __init__(
        self,
        model: str,
        width: int | str,
        workloads: Sequence[Workload],
        field: Sequence[tuple[Entrant, Mapping[str, Settings]]],
    ) -> None:
        """`field` pairs each entrant with its settings by workload."""
        self.cells = {
            each: Cell(model=model, width=width, workload=each.name) for each in workloads
        }
        self.versions: dict[str, str] = {}
        self._model = model
        self._vocab_size = vocab_size(model)
        self._field = list(field)
        self._processes: dict[tuple[str, str], Process] = {}
        self._stack = ExitStack()

    def warm_up(self) -> None:
        for entrant, settings in self._field:
            for workload in self.cells:
                process = self._process(entrant, settings[workload.name])
                brief = trial(workload, entrant.trial_share)
                process.run(replace(brief, new_tokens=2), self._vocab_size, seed=-1)
            self.versions[entrant.name] = process.call("version")

    def run_round(self, number: int, *, repeat_all: bool) -> None:
        timings: dict[tuple[Process, tuple[int, int, int]], Timing] = {}
        first = number % len(self._field)
        for workload, cell in self.cells.items():
            for entrant, settings in self._field[first:] + self._field[:first]:
                if not (repeat_all or still_in(cell, entrant.name)):
                    continue
                process = self._process(entrant, settings[workload.name])
                if (run := (process, shape(workload))) not in timings:
                    timings[run] = process.run(workload, self._vocab_size, seed=number)
                rate = workload.rate(timings[run])
                cell.rates.setdefault(entrant.name, []).append(rate)
                weights = f"{cell.width} bits" if isinstance(cell.width, int) else cell.width
                where = f"{short_name(cell.model)}, {weights}, {workload.name}"
                print(f"{where}: {entrant.name} {format_figure(rate)}", file=sys.stderr)

    def _process(self, entrant: Entrant, settings: Settings) -> Process:
        if (which := (entrant.name, key(settings))) not in self._processes:
            launch = entrant.launch(self._model, settings)
            self._processes[which] = self._stack.enter_context(Process(launch))
        return self._processes[which]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()
