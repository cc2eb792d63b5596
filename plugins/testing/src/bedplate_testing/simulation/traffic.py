"""Counts of a simulated device's work, which stand in for the times that it cannot give."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from bedplate_testing.simulation.calls import Call

_GATHERS = ("aten::index_select", "aten::index", "aten::gather", "aten::embedding")
_SCATTERS = ("aten::index_copy_", "aten::_index_put_impl_")

self_counting: set[str] = set()
"""The kernels that read only parts of their operands, and add those to `moved_bytes` themselves."""


@dataclass
class Traffic:
    """Running totals. Copies from the host are in none of them."""

    launches: int = 0
    """One for each op that runs by itself, and one for each graph."""
    moved_bytes: int = 0
    """What ops read and write, as if no compiler fused any."""
    host_bytes: int = 0
    """What the host has read from the device."""


def bytes_of(tensors: Iterable[Tensor]) -> int:
    """A broadcast view counts as the memory beneath it."""
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)


def moved_by(call: Call, results: Iterable[Tensor]) -> int:
    """Return the bytes that a call reads and writes, given the tensors that it made."""
    name = call.op._schema.name
    if name in self_counting:
        return 0
    if name in _GATHERS:
        return 2 * bytes_of(results)
    if name in _SCATTERS:
        return 2 * bytes_of(call.tensors()[-1:])
    return bytes_of([*call.tensors(), *results])
