"""The timed rounds. The engines take turns, so that noise falls on all alike."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import Self

from bedplate.builtin.commands.workloads import Timing, Workload, format_figure
from benchmarks.contenders.process import Process
from benchmarks.engines import Entrant, Settings, is_ours
from benchmarks.models import short_name, vocab_size
from benchmarks.results import Cell
from benchmarks.tuning import key
from benchmarks.workloads import shape, warm_up

FAR_BEHIND = 3 / 4
"""A peer below this share of the fastest peer cannot decide a ratio, and costs the most time."""


def still_in(cell: Cell, engine: str) -> bool:
    if is_ours(engine) or engine not in cell.rates:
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

    def heats(self) -> Iterator[list[Workload]]:
        """Yield the workloads of each shape, with only the processes that they need, all warm."""
        for _, alike in groupby(self.cells, key=shape):
            workloads = list(alike)
            needed = {
                (entrant.name, key(settings[workload.name])): (entrant, settings[workload.name])
                for entrant, settings in self._field
                for workload in workloads
            }
            # Several copies of a large model would not fit in memory.
            for which in self._processes.keys() - needed.keys():
                self._processes.pop(which).close()
            for entrant, settings in needed.values():
                process = self.process(entrant, settings)
                process.run(warm_up(workloads[0]), self._vocab_size, seed=-1)
                self.versions[entrant.name] = process.call("version")
            yield workloads

    def run_round(self, heat: Sequence[Workload], number: int, *, repeat_all: bool) -> None:
        timings: dict[Process, Timing] = {}
        first = number % len(self._field)
        for workload in heat:
            cell = self.cells[workload]
            for entrant, settings in self._field[first:] + self._field[:first]:
                if not (repeat_all or still_in(cell, entrant.name)):
                    continue
                process = self.process(entrant, settings[workload.name])
                if process not in timings:
                    timings[process] = process.run(workload, self._vocab_size, seed=number)
                rate = workload.rate(timings[process])
                cell.rates.setdefault(entrant.name, []).append(rate)
                weights = f"{cell.width} bits" if isinstance(cell.width, int) else cell.width
                where = f"{short_name(cell.model)}, {weights}, {workload.name}"
                print(f"{where}: {entrant.name} {format_figure(rate)}", file=sys.stderr)

    def process(self, entrant: Entrant, settings: Settings) -> Process:
        if (which := (entrant.name, key(settings))) not in self._processes:
            launch = entrant.launch(self._model, settings)
            self._processes[which] = self._stack.enter_context(Process(launch))
        return self._processes[which]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()
