"""Finds a peer's best settings for each workload, by short trials in which they take turns."""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from statistics import median

from bedplate.builtin.commands.workloads import Timing, Workload, format_spread
from benchmarks.contenders.process import ContenderError, Process
from benchmarks.engines import Entrant, Settings
from benchmarks.models import vocab_size
from benchmarks.workloads import LONG, shape, trial, warm_up

_ROUNDS = 2
_HOPELESS = 0.8  # A choice below this share of the leader's slowest trial is not tried again.


def key(settings: Settings) -> str:
    return json.dumps(settings, sort_keys=True)


def tune(entrant: Entrant, model: str, workloads: Sequence[Workload]) -> dict[str, Settings]:
    """Return the best settings by workload.

    One setting is varied at a time, from the best so far, since a whole grid would take too long.
    """
    # These go first, since another setting may rule some of them out.
    choices = {**(entrant.long_choices if workloads[0] in LONG else {}), **entrant.choices}
    best = dict.fromkeys(workloads, entrant.first_choices)
    with ExitStack() as stack:
        trials = _Trials(entrant, model, stack)
        for name, values in choices.items():
            if len(values) == 1:
                continue
            for workload, settings in best.items():
                options = [settings | {name: value} for value in values]
                best[workload] = trials.choose(trial(workload), options)
            trials.keep_only(best.values())
    return {workload.name: settings for workload, settings in best.items()}


class _Trials:
    def __init__(self, entrant: Entrant, model: str, stack: ExitStack) -> None:
        self._entrant, self._model, self._stack = entrant, model, stack
        self._vocab_size = vocab_size(model)
        self._processes: dict[str, Process | None] = {}
        self._warm: set[tuple[Process, tuple[int, int, int]]] = set()
        self._timings: dict[tuple[Process, tuple[int, int, int], int], Timing] = {}

    def choose(self, workload: Workload, options: Sequence[Settings]) -> Settings:
        field = {process: each for each in options if (process := self._start(each, workload))}
        if not field:
            raise ContenderError(f"{self._entrant.name} runs with none of {options}.")
        rates: dict[Process, list[float]] = defaultdict(list)
        left = list(field)
        for number in range(_ROUNDS):
            for process in left if len(left) > 1 else ():
                rates[process].append(workload.rate(self._time(process, workload, number)))
            if len(left) > 1:
                floor = _HOPELESS * max(min(rates[process]) for process in left)
                left = [process for process in reversed(left) if max(rates[process]) >= floor]
        winner = max(left, key=lambda process: median(rates.get(process, [0])))
        for process, own in rates.items():
            subject = f"{self._entrant.name}, {workload.name}, {key(field[process])}"
            print(f"{subject}: {format_spread(own)}", file=sys.stderr)
        return field[winner]

    def keep_only(self, winners: Iterable[Settings]) -> None:
        """End the other processes. The winners are timed afresh, beside their next rivals."""
        self._timings.clear()
        for loser in self._processes.keys() - set(map(key, winners)):
            if process := self._processes.pop(loser):
                process.close()

    def _time(self, process: Process, workload: Workload, number: int) -> Timing:
        if (run := (process, shape(workload), number)) not in self._timings:
            self._timings[run] = process.run(workload, self._vocab_size, seed=number)
        return self._timings[run]

    def _start(self, settings: Settings, workload: Workload) -> Process | None:
        """Return a process that is warm, or None if the engine fails with these settings."""
        which = key(settings)
        if which not in self._processes:
            launch = self._entrant.launch(self._model, settings)
            self._processes[which] = self._stack.enter_context(Process(launch))
        if (process := self._processes[which]) and (process, shape(workload)) not in self._warm:
            self._warm.add((process, shape(workload)))
            try:
                process.run(warm_up(workload), self._vocab_size, seed=-1)
            except ContenderError as error:
                print(f"{error}\nThat choice is left out.", file=sys.stderr)
                self._processes[which] = None
        return self._processes[which]
