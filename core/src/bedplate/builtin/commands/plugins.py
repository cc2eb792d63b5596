"""`bedplate plugins`: what is installed, and whether it works here."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from dataclasses import asdict

from bedplate import PluginStatus, list_plugins
from bedplate.builtin.commands.report import CORE_DISTRIBUTION, Section, Styled, print_report
from bedplate.cli import AsJson, write_json
from bedplate.plugin import VERSION_1_FEATURES

_STYLES = {"active": "green", "absent": "yellow", "broken": "red", "disabled": "dim"}


def plugins(*, as_json: AsJson = False) -> None:
    """List each installed plugin with its version, hooks, state and, if unusable, the reason."""
    with redirect_stdout(sys.stderr):  # A plugin may print as it is imported.
        found = list_plugins()
    if as_json:
        write_json([asdict(status) for status in found])
    elif found:
        # The core's own plugins get one line each, unless there is a fault to explain.
        brief = [
            each for each in found if each.distribution == CORE_DISTRIBUTION and not each.detail
        ]
        lines = [(each.name, _state(each), _hooks(each)) for each in brief]
        sections = [_section(each) for each in found if each not in brief]
        print_report([*sections, Section("Built-in add-ons", lines, "<<<")])


def _section(status: PluginStatus) -> Section:
    facts = {
        "reason" if status.state in ("absent", "broken") else "found": status.detail,
        "version": f"{status.version} ({status.distribution})",
        "hooks": _hooks(status),
        "features": _features(status),
    }
    rows = [(label, text) for label, text in facts.items() if text]
    return Section(f"{status.name} ({status.kind})", [("state", _state(status)), *rows])


def _state(status: PluginStatus) -> Styled:
    return Styled(status.state, _STYLES.get(status.state, ""))


def _features(status: PluginStatus) -> str:
    if status.features is None:
        return ""
    if VERSION_1_FEATURES.issubset(status.features):
        return ", ".join(["those of version 1", *sorted({*status.features} - VERSION_1_FEATURES)])
    return ", ".join(status.features) or "none"


def _hooks(status: PluginStatus) -> str:
    return ", ".join(hook.removeprefix("bedplate_") for hook in status.hooks)
