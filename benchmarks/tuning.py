"""Finds a peer's best settings for each workload, by short trials in which they take turns."""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

from bedplate.cli.workloads import Timing, Workload
from benchmarks.contenders.process import ContenderError, Process
from benchmarks.engines import Entrant, Settings
from benchmarks.models import vocab_size
from benchmarks.workloads import shape, trial

_ROUNDS = 3
_HOPELESS = 0.6  # A choice below this share of the leader's slowest trial is not tried again.


def key(settings: Settings) -> str:
    return json.dumps(settings, sort_keys=True)


def tune(entrant: Entrant, model: str, workloads: Sequence[Workload]) -> dict[str, Settings]:
    """Return the best settings by workload.

    One setting is varied at a time, from the best so far, since a whole grid would take too long.
    """
    best = dict.fromkeys(workloads, entrant.first_choices)
    for name, values in entrant.choices.items():
        with ExitStack() as stack:
            trials = _Trials(entrant, model, stack)
            for workload, settings in best.items():
                options = [settings | {name: value} for value in values]
                best[workload] = trials.choose(trial(workload, entrant.trial_share), options)
    return {workload.name: settings for workload, settings in best.items()}


class _Trials:
    def __init__(self, entrant: Entrant, model: str, stack: ExitStack) -> None:
        self._entrant, self._model, self._stack = entrant, model, stack
        self._vocab_size = vocab_size(model)
        self._processes: dict[str, Process | None] = {}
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
        winner = max(left, key=lambda process: median(rates[process] or [0]))
        print(f"{self._entrant.name}, {workload.name}: {field[winner]}", file=sys.stderr)
        return field[winner]

    def _time(self, process: Process, workload: Workload, number: int) -> Timing:
        if (run := (process, shape(workload), number)) not in self._timings:
            self._timings[run] = process.run(workload, self._vocab_size, seed=number)
        return self._timings[run]

    def _start(self, settings: Settings, workload: Workload) -> Process | None:
        """Return a process that is warm, or None if the engine fails with these settings."""
        if key(settings) not in self._processes:
            process = Process(self._entrant.launch(self._model, settings))
            self._stack.enter_context(process)
            self._processes[key(settings)] = process
            try:
                process.run(replace(workload, new_tokens=2), self._vocab_size, seed=-1)
            except ContenderError as error:
                print(f"{error}\nThat choice is left out.", file=sys.stderr)
                self._processes[key(settings)] = None
        return self._processes[key(settings)]
