"""`bedplate check`."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from bedplate import DeviceError, SettingsError
from bedplate.cli import EngineFlags
from bedplate_testing.kit.catalog import CHECKS
from bedplate_testing.kit.driver import DEFAULT_TIMEOUT_S, run_checks, run_model
from bedplate_testing.kit.family import check_model
from bedplate_testing.kit.report import Failure, Report, Result
from bedplate_testing.kit.report_file import DEFAULT_MODEL, check_writable, write_report
from bedplate_testing.kit.target import Target

_DEVICE = typer.Option("--device", metavar="NAME", help="The device plugin to check.")
_MODEL = typer.Option(
    "--model",
    metavar="MODEL",
    help="Check this checkpoint's model class against transformers, in place of a device.",
)
_ONLY = typer.Option(
    "--only",
    metavar="NAMES",
    help=f"Run only these checks. Repeat it, or use commas. From: {', '.join(CHECKS)}.",
)
_TIMEOUT = typer.Option("--timeout", metavar="SECONDS", help="How long one check may take.")
_TRACE = typer.Option("--trace", help="Also print the traceback or last output of each failure.")
_JSON = typer.Option("--json", help="Print the result as JSON.")
_REPORT = typer.Option(
    "--report",
    metavar="FILE",
    help="Also try a real model, and write all the results to a file that is fit to send.",
)
_REPORT_MODEL = typer.Option("--report-model", metavar="MODEL", help="The real model to try.")


def check(
    flags: EngineFlags,
    device: Annotated[str | None, _DEVICE] = None,
    model: Annotated[str | None, _MODEL] = None,
    only: Annotated[list[str] | None, _ONLY] = None,
    timeout_s: Annotated[float, _TIMEOUT] = DEFAULT_TIMEOUT_S,
    with_traces: Annotated[bool, _TRACE] = False,
    as_json: Annotated[bool, _JSON] = False,
    report_path: Annotated[Path | None, _REPORT] = None,
    real_model: Annotated[str, _REPORT_MODEL] = DEFAULT_MODEL,
) -> None:
    """Check that a device plugin, and any runner around it, keeps the contract.

    The checks choose their own models and limits. Only a report needs the network.
    """
    if report_path is None and real_model != DEFAULT_MODEL:
        raise SettingsError("--report-model chooses the model of a report. Add --report FILE.")
    if model is None:
        target = Target(device=device or "", settings=flags.settings, options=flags.options)
        if report_path is None:
            report = _check_device(target, only or (), timeout_s)
        else:
            report = _report_on_device(target, only or (), timeout_s, report_path, real_model)
    elif report_path:
        raise SettingsError("--report is about a device. Name its model with --report-model.")
    elif only:
        raise SettingsError("--only chooses among a device's checks. Leave it out with --model.")
    else:
        report = check_model(model, {**flags.settings, "device": device}, flags.options)
    print(json.dumps(report.as_json()) if as_json else report, flush=True)
    for result in report.results if with_traces else ():
        if result.failure and result.failure.trace:
            print(f"\n{result.name}:\n{result.failure.trace}", file=sys.stderr)
    if not report.passed:
        raise typer.Exit(1)


def _report_on_device(
    target: Target, only: Sequence[str], timeout_s: float, path: Path, model: str
) -> Report:
    def write(findings: dict[str, Any]) -> None:
        write_report(path, target, findings)
        print(f"Wrote {path}", file=sys.stderr)

    check_writable(path)
    try:
        report = _check_device(target, only, timeout_s)
    except DeviceError as error:
        write({"passed": False, "error": str(error)})
        raise
    _status("Trying the real model")
    found = run_model(target, model, timeout_s)
    _status("")
    failure = None
    if "error" in found:
        failure = Failure(
            expected=f"{model} runs.",
            happened=found.pop("error"),
            where="whether it can be downloaded, and --report-model, which takes a local copy",
            trace=found.pop("trace", ""),
        )
    result = Result(name="real-model", promise="A published model runs", failure=failure)
    report = replace(report, results=[*report.results, result])
    write({**report.as_json(), "real_model": {"name": model, **found}})
    return report


def _check_device(target: Target, only: Sequence[str], timeout_s: float) -> Report:
    names = [name.strip() for text in only for name in text.split(",")]
    try:
        return run_checks(
            target, names, timeout_s=timeout_s, on_start=lambda name: _status(f"Checking: {name}")
        )
    finally:
        _status("")


def _status(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r{text:<40}\r", end="", file=sys.stderr, flush=True)
