"""What a check is given, and what it gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.contenders.process import Process
from benchmarks.engines import launch_bedplate


@dataclass(frozen=True)
class Rig:
    threads: int
    kernels: str | None
    rounds: int

    def start(self, model: str, width: int, **settings: Any) -> Process:
        return Process(launch_bedplate(model, width, self.threads, self.kernels, **settings))


class Finding(NamedTuple):
    subject: str
    ratios: list[float]
    """One for each round, from measurements that were taken one after the other."""
    bar: float
    is_ceiling: bool
    detail: str


class Check(NamedTuple):
    measure: Callable[[Rig, str, int], list[Finding]]
    """Takes a model and a width."""
    models: Sequence[str]
    widths: Sequence[int]


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    return [above / below for above, below in zip(numerators, denominators, strict=True)]
