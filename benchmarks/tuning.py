"""Finds a peer's best settings for each workload, by short trials."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from bedplate.cli.workloads import Timing, Workload
from benchmarks.contenders.process import ContenderError, Process
from benchmarks.engines import Entrant, Settings
from benchmarks.models import vocab_size
from benchmarks.workloads import shape, trial

Trial: TypeAlias = Callable[[Settings], Mapping[str, float]]
"""Returns each workload's rate under these settings."""

_TRIAL_S = 1.0  # A trial that is over sooner is repeated.


def key(settings: Settings) -> str:
    return json.dumps(settings, sort_keys=True)


def choose(entrant: Entrant, try_out: Trial) -> dict[str, Settings]:
    """Return the best settings by workload.

    One setting is varied at a time, from the best so far, since a whole grid would take too long.
    """
    tried: dict[str, Mapping[str, float]] = {}

    def rates(settings: Settings) -> Mapping[str, float]:
        if key(settings) not in tried:
            try:
                tried[key(settings)] = try_out(settings)
            except ContenderError as error:
                if not tried:
                    raise
                print(f"{error}\nThat choice is left out.", file=sys.stderr)
                tried[key(settings)] = {}
        return tried[key(settings)]

    def best(workload: str) -> Settings:
        settings = entrant.first_choices
        for name, values in entrant.choices.items():
            options = [settings | {name: value} for value in values]
            settings = max(options, key=lambda option: rates(option).get(workload, 0))
        return settings

    return {workload: best(workload) for workload in rates(entrant.first_choices)}


def tune(entrant: Entrant, model: str, workloads: Sequence[Workload]) -> dict[str, Settings]:
    trials = [trial(workload, entrant.trial_share) for workload in workloads]
    vocabulary = vocab_size(model)

    def try_out(settings: Settings) -> dict[str, float]:
        print(f"Trying {entrant.name} with {settings}", file=sys.stderr)
        with Process(entrant.launch(model, settings)) as process:
            process.run(trial(trials[0], 1 / 8), vocabulary, seed=0)
            shapes = {shape(each): each for each in trials}
            timings = {size: _repeat(process, each, vocabulary) for size, each in shapes.items()}
        return {each.name: max(map(each.rate, timings[shape(each)])) for each in trials}

    return choose(entrant, try_out)


def _repeat(process: Process, workload: Workload, vocabulary: int) -> list[Timing]:
    timings: list[Timing] = []
    while sum(timing.last_token_seconds for timing in timings) < _TRIAL_S:
        timings.append(process.run(workload, vocabulary, seed=len(timings)))
    return timings
