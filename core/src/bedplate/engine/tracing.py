"""Starting and stopping a profile, and writing its trace."""

from __future__ import annotations

import json
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any

from loguru import logger

from bedplate.engine.validation import as_path
from bedplate.executor.base import ModelExecutor
from bedplate.plugin import BedplateError, EngineError, RequestError, Settings, write_atomically

if TYPE_CHECKING:
    from bedplate.engine.served_model import ServedModel

MOST_STEPS = 100_000

# Devices' events carry their real process ids or small indices.
_PROCESS = 2**22 + 1


class Tracer:
    """Records profiles, on the engine thread. A profile may span sleeps and loads."""

    settings: Settings
    """The settings of the model that was loaded last."""

    def __init__(self, executor: ModelExecutor) -> None:
        self.timeline: Timeline | None = None
        self._executor = executor
        self._folder = Path()
        self._about: Mapping[str, Any] = {}
        self._is_scheduled = False

    def start(self, folder: Path | None) -> None:
        if self.timeline:
            raise EngineError("A profile is being recorded already. Call stop_profile() first.")
        self._folder = prepare_folder(folder or self.settings.profile_dir)
        self._about = {"device": self.settings.device, "simulated": self.settings.simulate}
        timeline = Timeline()
        self._executor.call("start_profile")
        self.timeline, self._is_scheduled = timeline, False

    def stop(self) -> Path:
        timeline, self.timeline = self.timeline, None
        if timeline is None:
            raise EngineError("No profile is being recorded. Call start_profile() first.")
        traces = dict(self._executor.call("stop_profile"))
        device_trace = traces[0] if self.settings.world_size == 1 else _merge_traces(traces)
        events = list(timeline.merged_with(device_trace))
        trace = {"baseTimeNanoseconds": timeline.origin_ns, "otherData": self._about}
        name = f"bedplate-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}.trace.json"
        path = self._folder / name
        try:
            write_atomically(path, json.dumps({"traceEvents": events, **trace}))
        except OSError as error:
            raise EngineError(
                f"Cannot write {path}: {error.strerror}. The profile is lost."
            ) from error
        logger.info("Wrote the trace {}", path)
        return path

    @contextmanager
    def around_step(self, model: ServedModel) -> Iterator[None]:
        """Start and stop the profile that `profile_steps` asks for."""
        if steps := self.settings.profile_steps:
            self._follow_schedule(model.num_finished, *steps)
        yield
        if steps and model.num_finished > steps[1]:
            self._follow_schedule(model.num_finished, *steps)

    def close(self) -> None:
        try:
            if self.timeline:
                self.stop()
        except BedplateError as error:
            logger.warning("The unfinished profile gave no trace: {}", error)

    def _follow_schedule(self, next_step: int, first: int, last: int) -> None:
        # A profile that was started by hand is left alone, and no failure harms a request.
        try:
            if self.timeline and self._is_scheduled and not first <= next_step <= last:
                self.stop()
            if next_step == first and not self.timeline:
                self.start(None)
                self._is_scheduled = True
        except BedplateError as error:
            logger.warning("profile_steps gave no trace: {}", error)


def prepare_profile_dir(folder: str | os.PathLike[str]) -> Path:
    """Create and check a folder for `start_profile` without an engine, and return its real path."""
    return prepare_folder(as_path(folder, "folder"))


def prepare_folder(given: Path | None) -> Path:
    """Create the folder for traces and check that it is writable, before anything is recorded."""
    try:
        folder = (given or Path()).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except (OSError, ValueError, RuntimeError) as error:
        raise RequestError(
            f"Cannot write traces in {given or 'the current folder'}: {error}. "
            "Choose another folder.",
            "folder",
        ) from error
    return folder


class Timeline:
    """The engine's own events in a trace: its steps and their phases."""

    def __init__(self) -> None:
        self.origin_ns = time.time_ns()
        self.num_steps = 0
        self._events: list[dict[str, Any]] = []

    def merged_with(self, device_trace: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield its events and the device's, timed from `origin_ns`."""
        name = {"name": "Bedplate engine"}
        yield {"ph": "M", "name": "process_name", "pid": _PROCESS, "tid": 0, "args": name}
        # A viewer nests events that start together in the order in which it meets them.
        yield from sorted(self._events, key=lambda event: (event["ts"], -event["dur"]))
        yield from _shifted_events(device_trace, self.origin_ns)

    def add(self, name: str, lane: int, span_ns: tuple[int, int], **arguments: int) -> None:
        """Record a span, in whole microseconds: rounding errors would make neighbours overlap."""
        if self.num_steps < MOST_STEPS:
            start, end = ((ns - self.origin_ns) // 1000 for ns in span_ns)
            where = {"ph": "X", "cat": "engine", "pid": _PROCESS, "tid": lane}
            self._events.append(
                {**where, "name": name, "ts": start, "dur": end - start, "args": arguments}
            )


class StepTimer:
    """Records one step's phases in a timeline. Steps that overlap have different lanes."""

    def __init__(self, timeline: Timeline, number: int, lane: int) -> None:
        self._timeline, self._number, self._lane = timeline, number, lane
        self._step_start_ns = self._phase_start_ns = time.time_ns()

    def end_phase(self, name: str) -> None:
        start_ns, self._phase_start_ns = self._phase_start_ns, time.time_ns()
        self._timeline.add(name, self._lane, (start_ns, self._phase_start_ns), step=self._number)

    def end_step(self, sequences: int, tokens: int, rows: int) -> None:
        span_ns = self._step_start_ns, self._phase_start_ns
        shape = {"sequences": sequences, "tokens": tokens, "rows": rows}
        self._timeline.add("step", self._lane, span_ns, step=self._number, **shape)
        self._timeline.num_steps += 1


def _merge_traces(traces: Mapping[int, Mapping[str, Any]]) -> Mapping[str, Any]:
    """Join the ranks' traces. Their process ids may clash, so each gets a new one, and a name."""
    base_ns = min(int(trace.get("baseTimeNanoseconds", 0)) for trace in traces.values())
    numbers: dict[tuple[int, object], int] = {}
    names: dict[tuple[int, object], str] = {}
    events = []
    for rank, trace in traces.items():
        for event in _shifted_events(trace, base_ns):
            process = rank, event.get("pid")
            number = numbers.setdefault(process, len(numbers) + 1)
            if event.get("ph") == "M" and event.get("name") == "process_name":
                names[process] = event["args"]["name"]
            else:
                events.append({**event, "pid": number})
    for process, number in numbers.items():
        name = {"name": f"rank {process[0]}: {names.get(process, process[1])}"}
        events.append({"ph": "M", "name": "process_name", "pid": number, "tid": 0, "args": name})
    return {"baseTimeNanoseconds": base_ns, "traceEvents": events}


def _shifted_events(trace: Mapping[str, Any], base_ns: int) -> Iterator[dict[str, Any]]:
    """Yield a trace's events, timed from `base_ns`."""
    shift_us = (int(trace.get("baseTimeNanoseconds", 0)) - base_ns) / 1000
    for event in trace.get("traceEvents", ()):
        yield {**event, "ts": round(float(event["ts"]) + shift_us, 3)} if "ts" in event else event
