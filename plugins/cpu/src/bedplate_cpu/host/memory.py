"""How much memory this process may use, and how much it does."""

from __future__ import annotations

import os
import resource
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from bedplate.plugin import MemoryReading
from bedplate_cpu.host.cgroups import Allowance, memory_allowances
from bedplate_cpu.host.files import NODES_DIRECTORY, read_counters


def read_memory(nodes: Sequence[int] | None = None, root: Path = Path("/")) -> MemoryReading:
    """Read the tightest of the machine's memory, that of the NUMA `nodes` and the cgroup limits.

    Page cache that the kernel can drop counts as free. Used memory is anonymous memory only, so
    a checkpoint that is merely mapped does not count.
    """
    machine = read_counters(root / "proc/meminfo")
    if "MemTotal" not in machine:
        return _estimate_without_proc()
    allowances = [
        Allowance(machine["MemTotal"], machine.get("MemAvailable", _free_or_cached(machine))),
        *memory_allowances(root),
    ]
    on_nodes = [
        read_counters(root / NODES_DIRECTORY / f"node{n}/meminfo") for n in set(nodes or ())
    ]
    # Nodes may be hidden, or have cores but no memory. Then pages come from the whole machine.
    if nodes_bytes := sum(node.get("MemTotal", 0) for node in on_nodes):
        allowances.append(Allowance(nodes_bytes, sum(map(_free_or_cached, on_nodes))))
    status = read_counters(root / "proc/self/status")
    return MemoryReading(
        total_bytes=min(allowance.total_bytes for allowance in allowances),
        free_bytes=min(allowance.free_bytes for allowance in allowances),
        # Some sandboxes do not split the resident size by kind.
        used_bytes=status.get("RssAnon", status.get("VmRSS", 0)),
    )


def _free_or_cached(meminfo: Mapping[str, int]) -> int:
    return sum(meminfo.get(name, 0) for name in ("MemFree", "Active(file)", "Inactive(file)"))


def _estimate_without_proc() -> MemoryReading:
    total_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    used_bytes = peak if sys.platform == "darwin" else peak * 1024
    # macOS has no sysconf for free memory, so leave half of the rest to other programs.
    free_bytes = max(0, total_bytes - used_bytes) // 2
    return MemoryReading(total_bytes=total_bytes, free_bytes=free_bytes, used_bytes=used_bytes)
