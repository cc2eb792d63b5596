"""`bedplate plugins`: what is installed, and whether it works here."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict

from bedplate.cli.arguments import AsJson
from bedplate.cli.terminal import note, write_json
from bedplate.hooks.selection import NO_DEVICE_PLUGIN, PluginStatus, survey_plugins
from bedplate.hooks.settings import read_settings

_STYLES = {"active": "green", "absent": "yellow", "broken": "red", "disabled": "dim"}


def plugins(*, as_json: AsJson = False) -> None:
    """List each installed plugin with its version, hooks, state and, if unusable, the reason."""
    with redirect_stdout(sys.stderr):  # A plugin may print as it is imported.
        found = survey_plugins(read_settings({}))
    if as_json:
        write_json([asdict(status) for status in found])
    elif found:
        _print_statuses(found)
    if not any(status.kind == "device" for status in found):
        note(NO_DEVICE_PLUGIN)


def _print_statuses(statuses: Sequence[PluginStatus]) -> None:
    from bedplate.cli.report import Section, plain, print_report, table

    sections = []
    for status in statuses:
        rows = [
            ("state", plain(status.state, _STYLES.get(status.state, ""))),
            ("reason" if status.state in ("absent", "broken") else "found", plain(status.detail)),
            ("version", plain(f"{status.version} ({status.distribution})")),
            ("hooks", plain(", ".join(hook.removeprefix("bedplate_") for hook in status.hooks))),
        ]
        body = table([row for row in rows if row[1]], "<<")
        sections.append(Section(f"{status.name} ({status.kind})", body))
    print_report(sections)
