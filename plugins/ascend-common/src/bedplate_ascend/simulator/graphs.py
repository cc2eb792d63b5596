"""`NPUGraph`: capture inside `with graph(...)`, refill the same tensors, and replay."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from bedplate_ascend.simulator.chip import Stream, active_chip
from bedplate_testing.simulation import Graph, require

PoolHandle = tuple[int, int]


class _Pool:
    """Holds the temporaries of its graphs for as long as a graph, not the handle, lives."""

    size_bytes = 0
    reservation: object = None


_handles = itertools.count(1)
_pools: WeakValueDictionary[PoolHandle, _Pool] = WeakValueDictionary()


def graph_pool_handle() -> PoolHandle:
    return 0, next(_handles)


class NPUGraph:
    def __init__(self) -> None:
        self._graph = Graph(active_chip().simulated)
        self._pool: _Pool | None = None

    def replay(self) -> None:
        self._graph.replay()


@contextmanager
def graph(
    npu_graph: NPUGraph,
    pool: PoolHandle | None = None,
    stream: Stream | None = None,
    *,
    capture_error_mode: str = "global",
) -> Iterator[None]:
    chip = active_chip()
    chip.synchronize()
    require(
        not chip.compiles_just_in_time, "Ops that are compiled just in time cannot be captured."
    )
    modes = ("global", "thread_local", "relaxed")
    require(capture_error_mode in modes, f"No capture_error_mode {capture_error_mode!r}.")
    shared = npu_graph._pool = _pools.setdefault(pool or graph_pool_handle(), _Pool())
    # The capture's own tensors come out of the pool.
    shared.reservation = None
    try:
        with npu_graph._graph.capture():
            yield
        chip.simulated.compiles += 1
    finally:
        shared.size_bytes = max(shared.size_bytes, npu_graph._graph.workspace_bytes)
        shared.reservation = chip.simulated.reserve(shared.size_bytes)
