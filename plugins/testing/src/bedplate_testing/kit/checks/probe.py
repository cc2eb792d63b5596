"""Plugins are listed and probed on machines of every kind, where torch is slow and SDKs absent."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import (
    EntryPoint,
    PackageNotFoundError,
    packages_distributions,
    requires,
)
from pathlib import Path

from importlib_metadata import distributions

from bedplate.plugin import BedplateError
from bedplate_testing.kit.installed import call_hook, package_of
from bedplate_testing.kit.lab import Lab
from bedplate_testing.kit.verdict import CheckError

_OURS = {"bedplate", "bedplate_testing"}


class _ImportLog:
    """A finder that finds nothing, but hears of every import, even of a module that is absent."""

    def __init__(self, packages: set[str]) -> None:
        self._packages = packages
        self.lines: dict[str, str] = {}
        """For each package that the plugin imported, the line that did it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        package = name.partition(".")[0]
        for frame, number in traceback.walk_stack(sys._getframe(1)):
            importer = package_of(frame)
            if importer in self._packages:
                self.lines.setdefault(package, f"{frame.f_code.co_filename}:{number}")
                return
            # Asking whether the SDK is there is fair, and a library's own imports are its affair.
            is_asking = frame.f_code.co_name == "find_spec"
            is_machinery = importer in ("importlib", "_frozen_importlib") and not is_asking
            if package != "torch" and not is_machinery:
                return


def check_probe(lab: Lab) -> None:
    if "torch" in sys.modules:
        raise CheckError(
            "A fresh process has not imported torch.",
            "It was imported before any plugin was.",
            "sitecustomize and the .pth files of this environment",
        )
    log = _ImportLog(lab.packages())
    sys.meta_path.insert(0, log)
    try:
        call_hook(lab.entries, "bedplate_probe")
        with suppress(BedplateError):  # Whether the device starts is found out next.
            lab.configure()
    finally:
        sys.meta_path.remove(log)

    expected = (
        "Until bedplate_init_device, the plugin imports neither torch nor anything else "
        "that a plain install of it lacks."
    )
    suspects = log.lines.keys() - sys.stdlib_module_names - lab.packages() - _OURS
    for package in sorted(suspects, key=lambda name: (name != "torch", name)):
        if package == "torch" or not _is_required(package, lab.entries):
            happened = f"It imports {package}. Move that into the hook that needs it."
            raise CheckError(expected, happened, log.lines[package])


def _is_required(package: str, entries: Iterable[EntryPoint]) -> bool:
    """Whether installing the plugins, without extras, brings this package."""
    waiting = ["bedplate-core", *(entry.dist.name for entry in entries if entry.dist)]
    required: set[str] = set()
    while waiting:
        if (name := _normalise(waiting.pop())) not in required:
            required.add(name)
            with suppress(PackageNotFoundError):
                lines = [line for line in requires(name) or () if "extra ==" not in line]
                waiting += [re.split(r"[^\w.-]", line)[0] for line in lines]
    if providers := packages_distributions().get(package):
        return not required.isdisjoint(map(_normalise, providers))
    # An editable install does not say which packages it has, so go by its name or its folder.
    file = getattr(sys.modules.get(package), "__file__", None)
    address = Path(file).resolve().as_uri() if file else ""
    return _normalise(package) in required or any(
        _normalise(each.name) in required and address.startswith(f"{each.origin.url}/")
        for each in distributions()
        if each.origin
    )


def _normalise(distribution: str) -> str:
    return re.sub(r"[-_.]+", "-", distribution).lower()
