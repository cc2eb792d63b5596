"""Runs the checks in a child process, so that a crash or a hang is a failure like any other.

A fresh process also lets the device set its environment before torch is imported.
"""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Collection, Generator, Mapping
from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any

from bedplate.plugin import DeviceError, SettingsError
from bedplate_testing.kit.catalog import Check, select_checks
from bedplate_testing.kit.report import Failure, Report, Result, Subject
from bedplate_testing.kit.target import Target

DEFAULT_TIMEOUT_S = 600.0
_EXIT_TIMEOUT_S = 30
_LOG_TAIL_CHARS = 4000


class _ChildError(Exception):
    """The child died or hung. Its arguments are how, and its last output."""


def run_checks(
    target: Target,
    names: Collection[str] = (),
    *,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    on_start: Callable[[str], None] = lambda name: None,
) -> Report:
    """Run the named checks, or all. Raise `DeviceError` if the device cannot start."""
    if not 0 < timeout_s <= threading.TIMEOUT_MAX:
        raise SettingsError(f"The timeout is {timeout_s}. Give a number of seconds above zero.")
    waiting = select_checks(names)
    subject: Subject | None = None
    results: list[Result] = []
    with tempfile.TemporaryDirectory(prefix="bedplate-check-") as folder:
        while waiting or subject is None:
            running: Check | None = None
            job = {**_next_job(target, waiting, subject), "folder": folder}
            try:
                with closing(_messages(job, Path(folder), timeout_s)) as messages:
                    for kind, content in messages:
                        if kind == "error":
                            raise DeviceError(content)
                        if kind == "subject":
                            subject = Subject(**content)
                        elif kind == "begin":
                            running = waiting.pop(0)
                            on_start(running.name)
                        else:
                            failure = content["failure"] and Failure(**content["failure"])
                            results.append(Result(**{**content, "failure": failure}))
                            running = None
            except DeviceError as error:
                if subject is None:
                    raise
                results += _abandon(waiting, str(error))
            except _ChildError as error:
                how, output = error.args
                if subject is None and running is None:
                    raise DeviceError(
                        f"Device {target.device!r} could not start: {how}. "
                        f"Its last output:\n{_tail(output, _LOG_TAIL_CHARS // 4) or '(none)'}"
                    ) from None
                if running is None:
                    results += _abandon(waiting, f"{how}.")
                    continue
                failure = Failure(
                    expected="The check runs to its end.",
                    happened=f"No result: {how}.",
                    where=running.where,
                    trace=output,
                )
                results.append(Result(name=running.name, promise=running.promise, failure=failure))
    return Report(subject=subject, results=results)


def run_model(target: Target, model: str, timeout_s: float) -> dict[str, Any]:
    """Return what `measure_model` finds, or else why it found nothing."""
    with tempfile.TemporaryDirectory(prefix="bedplate-check-") as folder:
        job = {"target": asdict(target), "model": model}
        try:
            findings: dict[str, Any] = dict(_messages(job, Path(folder), timeout_s))["model"]
        except _ChildError as error:
            how, output = error.args
            return {"error": f"No result: {how}.", "trace": output}
    return findings


def _next_job(target: Target, waiting: list[Check], subject: Subject | None) -> dict[str, Any]:
    """Return what the next child does. The first always takes the device, to say what it is."""
    names = [check.name for check in waiting if not check.is_alone]
    if names or subject is None:
        return {"target": asdict(target), "names": names, "takes_device": True}
    target = replace(target, settings={**target.settings, "dtype": subject.dtype})
    return {"target": asdict(target), "names": [waiting[0].name], "takes_device": False}


def _abandon(waiting: list[Check], reason: str) -> list[Result]:
    """Empty `waiting`. A card may stay busy after a crash, which must not cost the report."""
    failure = Failure(
        expected="The device starts again after a check has crashed.",
        happened=f"Not run: {reason}",
        where="the failure before this one",
    )
    results = [Result(name=each.name, promise=each.promise, failure=failure) for each in waiting]
    waiting.clear()
    return results


def _messages(
    job: Mapping[str, Any], folder: Path, timeout_s: float
) -> Generator[tuple[str, Any], None, None]:
    """Yield what one child reports. It is gone when this ends."""
    # -P keeps the working folder off the path, unless it is on the caller's.
    command = [sys.executable, "-P", "-X", "faulthandler", "-m", f"{__package__}.child"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    log = folder / "output.log"
    with log.open("wb") as output:
        pipe = subprocess.PIPE
        child = subprocess.Popen(
            [*command, json.dumps(job)], stdin=pipe, stdout=pipe, stderr=output, env=environment
        )
    assert child.stdin is not None
    lines: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_forward, args=(child.stdout, lines), daemon=True).start()
    try:
        while line := lines.get(timeout=timeout_s):
            kind, content = json.loads(line)
            if kind == "end":
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_EXIT_TIMEOUT_S)
                return
            yield kind, content
        how = _describe_exit(child.wait(timeout_s))
    except (Empty, subprocess.TimeoutExpired):
        how = f"the process gave no answer in {timeout_s:g} s, and was ended"
    finally:
        child.kill()
        child.wait()
        child.stdin.close()
    raise _ChildError(how, _tail(log.read_text("utf-8", "replace").strip(), _LOG_TAIL_CHARS))


def _tail(text: str, most_chars: int) -> str:
    """Keep whole words, since a report would not know the half of a secret."""
    return text if len(text) <= most_chars else re.sub(r"^\S*\s*", "", text[-most_chars:])


def _forward(stream: IO[bytes], lines: SimpleQueue[bytes]) -> None:
    with stream:
        for line in stream:
            lines.put(line)
    lines.put(b"")


def _describe_exit(status: int) -> str:
    if status < 0:
        return f"the process was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"the process exited with status {status}"
