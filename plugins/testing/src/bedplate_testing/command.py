"""`bedplate check`."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from bedplate import SettingsError
from bedplate.cli import EngineFlags
from bedplate_testing.kit.catalog import CHECKS
from bedplate_testing.kit.driver import DEFAULT_TIMEOUT_S, run_checks
from bedplate_testing.kit.family import check_model
from bedplate_testing.kit.report import Report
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


def check(
    flags: EngineFlags,
    device: Annotated[str | None, _DEVICE] = None,
    model: Annotated[str | None, _MODEL] = None,
    only: Annotated[list[str] | None, _ONLY] = None,
    timeout_s: Annotated[float, _TIMEOUT] = DEFAULT_TIMEOUT_S,
    with_traces: Annotated[bool, _TRACE] = False,
    as_json: Annotated[bool, _JSON] = False,
) -> None:
    """Check that a device plugin, and any runner around it, keeps the contract.

    It needs no network. The checks choose the model and its limits themselves.
    """
    if model is None:
        target = Target(device=device or "", settings=flags.settings, options=flags.options)
        report = _check_device(target, only or (), timeout_s)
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
