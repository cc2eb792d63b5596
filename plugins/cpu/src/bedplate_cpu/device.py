"""The host as a device: its kernels, its threads and its memory."""

from __future__ import annotations

import os
from collections.abc import Mapping

import torch

from bedplate.plugin import (
    DTYPE_BYTES,
    AttentionSpec,
    Capabilities,
    Device,
    EncoderAttentionSpec,
    GatedDeltaSpec,
    LatentAttentionSpec,
    Logger,
    Mamba2Spec,
    MemoryReading,
    Placement,
    Profiler,
    QuantizedWeight,
    ShortConvSpec,
)
from bedplate_cpu import _native
from bedplate_cpu.cache import LAYOUT
from bedplate_cpu.host import find_architecture, find_cores, processor_name, read_memory
from bedplate_cpu.host.cores import Cores
from bedplate_cpu.levels import choose_level
from bedplate_cpu.options import CpuOptions
from bedplate_cpu.profiler import KernelProfiler

_CORES_TO_SPARE_ONE = 8
"""With fewer, a core left to a KV connector would cost every step too much."""

_log = Logger("cpu")


class CpuDevice(Device):
    def __init__(
        self, options: CpuOptions, placement: Placement, has_connector: bool = False
    ) -> None:
        self._architecture = find_architecture()
        self.capabilities = Capabilities(
            dtypes=tuple(name for name in DTYPE_BYTES if name not in self._architecture.refusals),
            kv_cache_dtypes=(*DTYPE_BYTES, "int16", "int8", "fp8"),
            quantizations=("int8", "int6", "int4"),
            schemes=(QuantizedWeight.SCHEME,),
            layers=(
                AttentionSpec,
                LatentAttentionSpec,
                EncoderAttentionSpec,
                GatedDeltaSpec,
                Mamba2Spec,
                ShortConvSpec,
            ),
            cache_layout=LAYOUT,
            batch_invariant=True,
        )
        self.level = choose_level(options.kernels)
        # If OpenMP binds threads, it has already cut this one's mask down to a single place.
        mask = _native.cpus_of_places() or None
        cores = self._cores = find_cores(placement, options.numa_nodes, mask=mask)
        self._threads, self._threads_reason = _choose_threads(options, cores, has_connector)
        self.executor = _native.Executor(self.level, self._threads)

        torch.get_num_threads()  # Its first call on a thread resets OpenMP, so let that come first.
        self.executor.adopt_calling_thread()
        self._ranks_here = placement.local_world_size
        has_neighbours = self._ranks_here > 1 and not cores.is_shared
        is_worthwhile = cores.machine_nodes > 1 or has_neighbours
        binds = is_worthwhile if options.bind_threads is None else options.bind_threads
        self._is_bound = binds and self._bind_threads()

    def memory(self) -> MemoryReading:
        cores = self._cores
        return read_memory(cores.nodes if len(cores.nodes) < cores.machine_nodes else None)

    def share_of_free_bytes(self) -> int:
        """The engine's other ranks on this machine are sizing their caches from the same memory."""
        return read_memory().free_bytes // self._ranks_here

    def shares_host_memory(self) -> bool:
        return True

    def trim(self) -> None:
        _native.trim_heap()

    def profiler(self) -> Profiler:
        return KernelProfiler(self.executor)

    def describe(self) -> Mapping[str, str]:
        bound = ", bound" if self._is_bound else ""
        return {
            "processor": f"{processor_name()} ({self._architecture.name})",
            "threads": f"{self._threads}{bound} ({self._threads_reason})",
            "NUMA nodes": ", ".join(map(str, self._cores.nodes)),
        }

    def _bind_threads(self) -> bool:
        """Pages go to the node that first touches them, so this places the memory too."""
        cpus, thread_ids = self._cores.cpus, self.executor.thread_ids()
        try:
            if not thread_ids:
                raise OSError("this system cannot bind threads")
            for index, thread_id in enumerate(thread_ids):
                # Under a quota, every container would otherwise crowd the same first cores.
                own = [cpus[index]] if len(thread_ids) == len(cpus) else cpus
                os.sched_setaffinity(thread_id, own)
        except OSError as error:
            _log.warning(f"The threads are not bound to cores, which may cost speed: {error}.")
            return False
        return True


def _choose_threads(options: CpuOptions, cores: Cores, has_connector: bool) -> tuple[int, str]:
    if options.threads:
        return options.threads, "cpu.threads"
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and 0 < int(outermost) < cores.threads:
        return int(outermost), "OMP_NUM_THREADS"
    if has_connector and cores.threads >= _CORES_TO_SPARE_ONE:
        return cores.threads - 1, f"{cores.reason}, less one for the KV connector"
    return cores.threads, cores.reason
