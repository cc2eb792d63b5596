"""The options of the conformance suite. Every pytest run loads this, so it imports nothing more."""

from __future__ import annotations

import pytest

SUBJECT = "bedplate"
"""The name of each test's property that says what ran, on hardware or on a simulator."""


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("bedplate", "the Bedplate conformance suite").addoption
    add("--bedplate-device", metavar="NAME", help="The device plugin to check.")
    add("--bedplate-runner", metavar="NAME", action="append", help="A runner to put around it.")
    add("--bedplate-simulate", action="store_true", help="Run on the device's stand-in SDK.")
    add(
        "--bedplate-option",
        metavar="PLUGIN.OPTION=VALUE",
        action="append",
        help="A plugin's own option. Repeat it for several.",
    )
    add(
        "--bedplate-setting",
        metavar="NAME=VALUE",
        action="append",
        help="An engine setting, such as enforce_eager=true. Repeat it for several.",
    )
    add("--bedplate-timeout", metavar="SECONDS", type=float, help="How long one check may take.")
    parser.addini(
        "bedplate_xfail",
        "Checks that are known to fail, as lines of `name: reason`. One that passes is an error.",
        type="linelist",
    )


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    subjects = {
        value
        for reports in terminalreporter.stats.values()
        for report in reports
        for name, value in getattr(report, "user_properties", ())
        if name == SUBJECT
    }
    for subject in sorted(subjects):
        terminalreporter.write_line(f"Bedplate checked {subject}.")
