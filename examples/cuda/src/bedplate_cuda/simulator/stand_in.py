"""The calls of `torch.cuda` that the plugin makes, on the simulated device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from bedplate_testing.simulation import Graph, SimulatedDevice


class _Pool:
    """Holds the temporaries of the graphs that share it, for as long as any of them lives."""

    size_bytes = 0
    reservation: object = None


class _CudaGraph:
    def __init__(self, device: SimulatedDevice) -> None:
        self._device = device
        self._graph = Graph(device)
        self._pool = _Pool()

    @contextmanager
    def capture(
        self, pool: _Pool | None = None, capture_error_mode: str = "global"
    ) -> Iterator[None]:
        pool = self._pool = pool or self._pool
        # The capture's own tensors come out of the pool.
        pool.reservation = None
        try:
            with self._graph.capture():
                yield
            self._device.compiles += 1
        finally:
            pool.size_bytes = max(pool.size_bytes, self._graph.workspace_bytes)
            pool.reservation = self._device.reserve(pool.size_bytes)

    def pool(self) -> _Pool:
        return self._pool

    def replay(self) -> None:
        self._graph.replay()


def replace_torch_cuda(device: SimulatedDevice, *, busy: bool) -> None:
    def synchronize(index: int | None = None) -> None:
        if busy:
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
        if device.capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def mem_get_info() -> tuple[int, int]:
        return device.capacity_bytes - device.allocated_bytes, device.capacity_bytes

    class CudaGraph(_CudaGraph):  # A class, since other libraries name it in annotations.
        def __init__(self) -> None:
            super().__init__(device)

    vars(torch.cuda).update(
        synchronize=synchronize,
        set_device=lambda index: None,
        manual_seed=device.generator.manual_seed,
        mem_get_info=mem_get_info,
        memory_allocated=lambda: device.allocated_bytes,
        # The simulated allocator keeps nothing in reserve.
        memory_reserved=lambda: device.allocated_bytes,
        empty_cache=lambda: None,
        max_memory_allocated=lambda: device.peak_bytes,
        reset_peak_memory_stats=device.reset_peak,
        CUDAGraph=CudaGraph,
        graph=_CudaGraph.capture,
    )
