"""Warm-up does all the compiling, once, and nothing else."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count

from bedplate.plugin import Progress, RunStep, SequenceShape
from bedplate_testing.kit.blocks import Watch
from bedplate_testing.kit.installed import call_hook
from bedplate_testing.kit.lab import Lab, tight_cache
from bedplate_testing.kit.script import describe
from bedplate_testing.kit.spy import Parts, Spy
from bedplate_testing.kit.sweep import sweep_steps
from bedplate_testing.kit.verdict import CheckError, expecting
from bedplate_testing.simulation import active_device


def check_compiles(lab: Lab) -> None:
    rig = lab.warm_rig()
    if rig.config.settings.enforce_eager:
        lab.notes.append("Not tried: enforce_eager leaves nothing to warm up")
    elif counts := rig.call(_count_compiles):
        num_steps = rig.call(partial(_sweep, since="warm-up"))
        lab.notes.append(f"{num_steps} steps, counted by {' and '.join(counts)}")
    else:
        lab.notes.append('Not tried: no runner counts "compiles"')


def check_warm_up(lab: Lab) -> None:
    watches: list[Watch] = []

    @contextmanager
    def fail_once_first(parts: Parts) -> Iterator[None]:
        with suppress(CheckError):  # It is raised again below, where it cannot fail the start.
            watches.append(Watch(parts))
        with suppress(Exception):
            _warm_up(lab, parts, *_failing_midway(parts.run_step))
        yield

    def look_and_repeat(parts: Parts) -> None:
        watch = watches[0] if watches else Watch(parts)
        watch.require_untouched("warm-up")
        before = _count_compiles(parts)
        with expecting("A second warm-up runs."):
            _warm_up(lab, parts, parts.run_step, lambda task, done, total: None)
        _require_no_compiles(parts, before, "A second warm-up compiles nothing.")
        watch.require_untouched("a second warm-up")
        if before and not parts.config.settings.enforce_eager:
            _sweep(parts, since="a warm-up that failed midway and was run again")

    lab.start(spy=Spy(tight_cache, fail_once_first)).call(look_and_repeat)


def _warm_up(lab: Lab, parts: Parts, run_step: RunStep, progress: Progress) -> None:
    arguments = {**vars(parts), "run_step": run_step, "progress": progress}
    call_hook(lab.entries, "bedplate_warm_up", **arguments)


def _failing_midway(run_step: RunStep) -> tuple[RunStep, Progress]:
    """The second step fails or, for a plugin that runs its steps another way, the progress does."""
    steps = count()

    def failing_step(shapes: Sequence[SequenceShape] | None = None) -> None:
        if next(steps):
            raise RuntimeError("the conformance kit made this step fail")
        run_step(shapes)

    def failing_progress(task: str, done: int, total: int) -> None:
        if done > 1:
            raise RuntimeError("the conformance kit cancelled this warm-up")

    return failing_step, failing_progress


def _sweep(parts: Parts, since: str) -> int:
    before, steps = _count_compiles(parts), list(sweep_steps(parts.config, parts.cache.num_blocks))
    for step in steps:
        what = f"{describe(step)} that wants {len(step.rows)} rows"
        with expecting(f"The device runs {what}."):
            parts.runner.run(step)
        _require_no_compiles(parts, before, f"After {since}, nothing compiles for {what}.")
    return len(steps)


def _count_compiles(parts: Parts) -> dict[str, int]:
    """A simulator's count does not rest on the plugin's word."""
    parts.device.synchronize()
    counts = {}
    if "compiles" in (counters := parts.runner.counters()):
        counts["the runner"] = counters["compiles"]
    if simulator := active_device():
        counts["the simulator"] = simulator.compiles
    return counts


def _require_no_compiles(parts: Parts, before: dict[str, int], expected: str) -> None:
    for counter, after in _count_compiles(parts).items():
        if after != (earlier := before.get(counter, 0)):
            raise CheckError(expected, f"Compiles, by {counter}, went from {earlier} to {after}.")
