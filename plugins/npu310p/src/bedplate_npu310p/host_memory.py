"""The host's memory, which a chip in RC mode shares."""

from __future__ import annotations

from pathlib import Path


def read_host_memory(meminfo: Path = Path("/proc/meminfo")) -> tuple[int, int]:
    """Return the available and the total bytes."""
    kibibytes = dict(line.split()[:2] for line in meminfo.read_text().splitlines())
    return int(kibibytes["MemAvailable:"]) << 10, int(kibibytes["MemTotal:"]) << 10
