"""Which cores a worker computes on."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bedplate.plugin import Logger, Placement, SettingsError
from bedplate_cpu.host.cgroups import cpu_quota
from bedplate_cpu.host.files import NODES_DIRECTORY, read_cpu_list

_log = Logger("cpu")


@dataclass(frozen=True)
class Cores:
    """One worker's share of the machine's processors."""

    cpus: tuple[int, ...]
    """One logical CPU for each physical core, ordered by NUMA node."""
    nodes: tuple[int, ...]
    """The NUMA nodes that `cpus` lie on."""
    machine_nodes: int
    """How many NUMA nodes of the machine have CPUs."""
    quota: float | None
    """The worker's share of the cgroup's CPU quota, in cores."""
    is_shared: bool = False
    """There are too few for each rank to have its own."""

    @property
    def threads(self) -> int:
        """How many threads to run. Rounded down, as one throttled thread stalls all the rest."""
        if self.quota is None:
            return len(self.cpus)
        return max(1, min(len(self.cpus), int(self.quota)))

    @property
    def reason(self) -> str:
        """What decided `threads`, for `bedplate plan`."""
        if self.quota is not None and self.quota < len(self.cpus):
            return f"a CPU quota of {_count(self.quota, 'core')}"
        reason = f"{_count(len(self.cpus), 'physical core')} in the affinity mask"
        if len(self.nodes) < self.machine_nodes:
            reason += f", on NUMA node{'s' * (len(self.nodes) > 1)} {_listed(self.nodes)}"
        return reason


def find_cores(
    placement: Placement,
    nodes: Sequence[int] | None = None,
    root: Path = Path("/"),
    mask: Collection[int] | None = None,
) -> Cores:
    """Choose this worker's cores among those in `mask` and on `nodes`, if any are named.

    Call it before binding any thread: by default `mask` is the calling thread's.
    """
    node_of = _read_nodes(root)
    cores_by_node: dict[int, list[int]] = {}
    for cpu in _one_per_core(_affinity_mask() if mask is None else mask, root):
        # Where sysfs hides the nodes, everything is on node 0.
        cores_by_node.setdefault(node_of.get(cpu, 0), []).append(cpu)
    chosen = sorted(set(nodes or cores_by_node))
    for node in chosen:
        if node not in cores_by_node:
            raise SettingsError(
                f"cpu.numa_nodes names node {node}, which does not exist or has no CPU that this "
                f"process may use. Choose from: {_listed(sorted(cores_by_node))}."
            )
    cpus = _share_of_rank(placement, [cores_by_node[node] for node in chosen])
    quota = cpu_quota(root)
    return Cores(
        cpus=tuple(cpus),
        nodes=tuple(sorted({node_of.get(cpu, 0) for cpu in cpus})),
        machine_nodes=len({*node_of.values(), *cores_by_node}),
        quota=None if quota is None else quota / placement.local_world_size,
        is_shared=placement.local_world_size > sum(len(cores_by_node[node]) for node in chosen),
    )


def _share_of_rank(placement: Placement, cores_of_nodes: list[list[int]]) -> list[int]:
    rank, num_ranks = placement.local_rank, placement.local_world_size
    if 1 < num_ranks <= len(cores_of_nodes):
        return cores_of_nodes[rank]
    cpus = [cpu for cores in cores_of_nodes for cpu in cores]
    if num_ranks <= len(cpus):
        return cpus[rank * len(cpus) // num_ranks : (rank + 1) * len(cpus) // num_ranks]
    if rank == len(cpus):  # Once is enough.
        _log.warning(
            f"{num_ranks} ranks share {_count(len(cpus), 'physical core')}, which is slow. "
            "Run fewer ranks on this machine, or give the process more cores."
        )
    return [cpus[rank % len(cpus)]]


def _affinity_mask() -> Collection[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return range(os.cpu_count() or 1)


def _read_nodes(root: Path) -> Mapping[int, int]:
    """Map each logical CPU to its NUMA node."""
    return {
        cpu: int(directory.name.removeprefix("node"))
        for directory in (root / NODES_DIRECTORY).glob("node[0-9]*")
        for cpu in read_cpu_list(directory / "cpulist")
    }


def _one_per_core(mask: Collection[int], root: Path) -> list[int]:
    """Drop SMT siblings, which share the arithmetic units that one thread already fills."""
    cpus: list[int] = []
    covered: set[int] = set()
    for cpu in sorted(mask):
        if cpu not in covered:
            cpus.append(cpu)
            topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
            covered |= read_cpu_list(topology / "thread_siblings_list")
    return cpus


def _count(number: float, noun: str) -> str:
    return f"{round(number, 2):g} {noun}{'' if number == 1 else 's'}"


def _listed(nodes: Sequence[int]) -> str:
    return ", ".join(map(str, nodes))
