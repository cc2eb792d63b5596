"""The plugins under test, as their entry points give them."""

from __future__ import annotations

from collections.abc import Iterable
from importlib.metadata import EntryPoint, entry_points
from types import FrameType
from typing import Any

import pluggy


def find_entries(device: str, runners: Iterable[str]) -> list[EntryPoint]:
    """Return the device's entry point, then the runners'. The engine reports an unknown name."""
    wanted = [("bedplate.devices", device), *(("bedplate.runners", name) for name in runners)]
    everything = entry_points()
    return [e for group, name in wanted for e in everything.select(group=group, name=name)]


def add_on_names() -> list[str]:
    """Return the add-ons that are installed beside the core's own, which supply the models."""
    entries = entry_points(group="bedplate.plugins")
    return [each.name for each in entries if not (each.dist and each.dist.name == "bedplate-core")]


def call_hook(entries: Iterable[EntryPoint], hook: str, **arguments: Any) -> None:
    """Call a hook once more, on the same plugin objects that the engine has."""
    manager = pluggy.PluginManager("bedplate")
    for entry in entries:
        manager.register(entry.load(), entry.name)
    if caller := getattr(manager.hook, hook, None):
        caller(**arguments)


def package_of(frame: FrameType) -> str:
    """Return the top-level package whose code the frame runs."""
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
