"""The file that `bedplate check --report` writes, which is meant to be sent to others."""

from __future__ import annotations

import json
import os
import platform
import re
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from bedplate.plugin import SettingsError, write_atomically
from bedplate_testing.kit.target import Target

VERSION = 1
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_PACKAGES = re.compile(r"bedplate|torch|habana|xlite|nvidia|triton|numpy|transformers", re.I)
_SECRET_NAME = re.compile(r"key|token(?!s|izer)|secret|pass|pwd|credential|auth|cookie|proxy", re.I)
_SHORTEST_SECRET = 4
_SECRETS_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=[?&])[\w.-]+=[^\s&'\"]+")
_HIDDEN = "<secret>"


def check_writable(path: Path) -> None:
    """The checks take minutes, so this is found out before them."""
    if path.is_dir() or not os.access(path.parent, os.W_OK | os.X_OK):
        raise SettingsError(f"Cannot write the report to {path}. Name a file in a writable folder.")


def write_report(path: Path, target: Target, findings: Mapping[str, Any]) -> None:
    installed = {each.name: each.version for each in distributions() if each.name}
    content = {
        "version": VERSION,
        "system": f"{platform.system()} {platform.machine()}, {' '.join(platform.libc_ver())}",
        "python": platform.python_version(),
        "packages": {name: installed[name] for name in sorted(filter(_PACKAGES.match, installed))},
        "device": target.device,
        "settings": _masked(target.settings),
        "options": _masked(target.options),
        **findings,
    }
    text = json.dumps(_each_string(content, _redactor(target)), indent=2)
    try:
        write_atomically(path, f"{text}\n")
    except OSError as error:
        raise SettingsError(
            f"Cannot write the report to {path}: {error.strerror}. Name another file."
        ) from error


def _masked(values: Mapping[str, Any]) -> dict[str, Any]:
    nested = {name: _masked(x) if isinstance(x, Mapping) else x for name, x in values.items()}
    return {name: _HIDDEN if _SECRET_NAME.search(name) else x for name, x in nested.items()}


def _secrets_in(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        # The shell's PWD is a folder, and no_proxy a list of hosts.
        elif _SECRET_NAME.search(name) and name.upper() not in ("PWD", "OLDPWD", "NO_PROXY"):
            yield from (str(value), repr(str(value))[1:-1])


def _redactor(target: Target) -> Callable[[str], str]:
    """An SDK's error or last output may repeat anything that its process was given."""
    found = (x for each in (os.environ, target.settings, target.options) for x in _secrets_in(each))
    hidden = {secret: _HIDDEN for secret in found if len(secret) >= _SHORTEST_SECRET}
    hidden |= {str(folder): mark for folder, mark in ((Path.cwd(), "."), (Path.home(), "~"))}
    hidden.pop("/", None)
    host = re.compile(rf"(?<![\w-]){re.escape(platform.node() or 'localhost')}(?![\w-])")

    def redact(text: str) -> str:
        for value in sorted(hidden, key=len, reverse=True):
            text = text.replace(value, hidden[value])
        return host.sub("<host>", _SECRETS_IN_URL.sub(_HIDDEN, text))

    return redact


def _each_string(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {name: _each_string(item, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_each_string(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
