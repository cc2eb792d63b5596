"""The kernel's small text formats. Sandboxes omit or forbid files, so those read as empty."""

from __future__ import annotations

import os
import re
from pathlib import Path

NODES_DIRECTORY = "sys/devices/system/node"

_COUNTER = re.compile(r"^(?:Node \d+ +)?([^\s:]+):?[ \t]+(\d+)( kB)?$", re.MULTILINE)


def read_text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    """Return None for a missing file and for the kernel's words for no limit, `max` and `-1`."""
    text = read_text(path)
    return int(text) if text.isdecimal() else None


def read_counters(path: Path) -> dict[str, int]:
    """Read lines such as `MemFree:  12 kB` or `active_file 4096`, with sizes in bytes."""
    return {
        name: int(value) * (1024 if unit else 1)
        for name, value, unit in _COUNTER.findall(read_text(path))
    }


def read_cpu_list(path: Path) -> set[int]:
    """Read a list such as `0-3,8`."""
    return {
        cpu
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", read_text(path))
        for cpu in range(int(first), int(last or first) + 1)
    }
