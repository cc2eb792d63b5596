"""Serves a stand-in under its SDK's module paths."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@dataclass(frozen=True)
class ServedModule:
    names: Mapping[str, Any] = field(default_factory=dict)
    imports: Sequence[str] = ()
    """The modules that importing this one brings along."""
    into: ModuleType | None = None
    """The module to add the names to, such as `SimulatedDevice.module`. Default: a new one."""


class _Importer(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self.modules: dict[str, ServedModule] = {}

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if fullname in self.modules else None

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        module = self.modules[spec.name].into
        if module is not None:
            module.__name__ = spec.name
        return module

    def exec_module(self, module: ModuleType) -> None:
        served = self.modules[module.__name__]
        vars(module).update(served.names)
        for path in served.imports:
            importlib.import_module(path)


_importer = _Importer()


def serve_modules(modules: Mapping[str, ServedModule]) -> None:
    """Make the next import of each path give its stand-in, even if the real SDK is installed."""
    if _importer not in sys.meta_path:
        sys.meta_path.insert(0, _importer)
    _importer.modules.update(modules)
    for path in modules:
        sys.modules.pop(path, None)


def names_from(owner: object, *names: str) -> dict[str, Any]:
    """Return those attributes of `owner` that a served module is to offer."""
    return {name: getattr(owner, name) for name in names}
