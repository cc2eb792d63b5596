"""`habana_frameworks.torch.hpu.metrics`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from bedplate_testing.simulation import SimulatedDevice


class MetricNotFound(Exception):  # noqa: N818 (the SDK's name)
    pass


class CompileMetric:
    """Counts from its making until it is stopped. A simulated compile takes no time."""

    def __init__(self, device: SimulatedDevice) -> None:
        self._device = device
        self._first = device.compiles
        self._last: int | None = None

    def stop(self) -> None:
        self._last = self._device.compiles

    def stats(self) -> list[tuple[str, int]]:
        last = self._device.compiles if self._last is None else self._last
        return [("TotalNumber", last - self._first), ("TotalTime", 0), ("AvgTime", 0)]


@contextmanager
def metric_localcontext(device: SimulatedDevice, name: str) -> Iterator[CompileMetric]:
    if name != "graph_compilation":
        raise MetricNotFound(f"The stand-in has no metric named {name!r}.")
    metric = CompileMetric(device)
    try:
        yield metric
    finally:
        metric.stop()
