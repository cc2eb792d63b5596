"""The limits that control groups, v1 and v2, put on this process."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from bedplate_cpu.host.files import read_counters, read_number, read_text


class Allowance(NamedTuple):
    """One bound on the memory of this process."""

    total_bytes: int
    free_bytes: int


def memory_allowances(root: Path) -> Iterator[Allowance]:
    """Yield each limit from our cgroup upwards. v1 writes "no limit" as a huge number."""
    is_v1, directories = _find_hierarchy("memory", root)
    for directory in directories:
        stat = read_counters(directory / "memory.stat")
        if is_v1:
            # The second also covers the ancestors that a container cannot see.
            limits = [
                read_number(directory / "memory.limit_in_bytes"),
                stat.get("hierarchical_memory_limit"),
            ]
            usage_file, prefix = "memory.usage_in_bytes", "total_"
        else:
            # Above memory.high nothing is killed, but the process is throttled to a crawl.
            limits = [read_number(directory / name) for name in ("memory.max", "memory.high")]
            usage_file, prefix = "memory.current", ""
        limit = min((limit for limit in limits if limit is not None), default=None)
        if limit is not None:
            # Unlike `file` and `cache`, these two leave out tmpfs, which cannot be dropped.
            cache = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
            held = max(0, (read_number(directory / usage_file) or 0) - cache)
            yield Allowance(limit, max(0, limit - held))


def cpu_quota(root: Path) -> float | None:
    """Return the least quota from our cgroup upwards, in cores, or None if there is none."""
    is_v1, directories = _find_hierarchy("cpu", root)
    quotas = []
    for directory in directories:
        if is_v1:
            quota_us = read_text(directory / "cpu.cfs_quota_us")
            period_us = read_text(directory / "cpu.cfs_period_us")
        else:
            quota_us, _, period_us = read_text(directory / "cpu.max").partition(" ")
        if quota_us.isdecimal() and period_us.isdecimal() and int(period_us):
            quotas.append(int(quota_us) / int(period_us))
    return min(quotas, default=None)


def _find_hierarchy(controller: str, root: Path) -> tuple[bool, list[Path]]:
    """Return whether `controller` is on v1, and our cgroup's directory with its visible parents."""
    memberships = read_text(root / "proc/self/cgroup")
    paths = {
        name: PurePosixPath(path)
        for names, path in re.findall(r"^\d+:([^:]*):(.*)$", memberships, re.MULTILINE)
        for name in names.split(",")
    }
    # The v2 line names no controller: it has all those that no v1 hierarchy took.
    is_v1 = controller in paths
    ours = paths.get(controller if is_v1 else "")
    # With "..", we are outside the cgroup namespace, so the limits in sight are not ours.
    if ours is None or ".." in ours.parts:
        return is_v1, []
    directories = []
    for shown, mount_point in _find_mounts(controller if is_v1 else None, root):
        # A container's mount shows only a subtree, often its own cgroup and nothing above.
        if ours.is_relative_to(shown):
            inside = ours.relative_to(shown)
            directories += [mount_point / level for level in (inside, *inside.parents)]
    return is_v1, directories


def _find_mounts(v1_controller: str | None, root: Path) -> Iterator[tuple[str, Path]]:
    """Yield the cgroup at the top of each mount of one hierarchy, and where it is mounted."""
    for line in read_text(root / "proc/self/mountinfo").split("\n"):
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.partition(" ")[0], filesystem.rpartition(" ")[2].split(",")
        if (kind == "cgroup" and v1_controller in options) if v1_controller else kind == "cgroup2":
            shown, mount_point = map(_unescape, mount.split(" ")[3:5])
            yield shown, root / mount_point.lstrip("/")


def _unescape(path: str) -> str:
    """Undo mountinfo's octal escapes. systemd's names for cgroups often hold a backslash."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
