"""A `torch.distributed` backend for the simulated device. gloo carries the bytes.

Its collectives are ops of the device, so they are captured, compiled and skipped like any other.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from bedplate_testing.simulation.device import active_device
from bedplate_testing.simulation.kernels import define_kernel, require

_serials = itertools.count()
_groups: WeakValueDictionary[int, _Group] = WeakValueDictionary()


def _sum_in_place(x: Tensor, serial: int) -> None:
    total = x.float().contiguous()
    _carrier_of(serial).allreduce([total]).wait()
    x.copy_(total)


def _gather_into(parts: list[Tensor], x: Tensor, serial: int) -> None:
    received = [torch.empty(x.shape, dtype=torch.float32) for _ in parts]
    _carrier_of(serial).allgather([received], [x.float().contiguous()]).wait()
    for part, values in zip(parts, received, strict=True):
        part.copy_(values)


def _carrier_of(serial: int) -> Any:
    group = _groups.get(serial)
    if group is None or group.carrier is None:
        raise RuntimeError("A collective was launched on a group that has been destroyed.")
    return group.carrier


_sum = define_kernel("stand_in_collectives", _sum_in_place, writes=["x"])
_gather = define_kernel("stand_in_collectives", _gather_into, writes=["parts"])


class _Group(dist.ProcessGroup):
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.carrier: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._serial = next(_serials)
        self._name = ""
        _groups[self._serial] = self

    def allreduce(self, tensors: Sequence[Tensor], opts: Any = None) -> Any:  # type: ignore[override]
        require(opts is None or opts.reduceOp == dist.ReduceOp.SUM, "The stand-in only sums.")
        for x in _checked(tensors):
            _sum(x, self._serial)
        return _finished(tensors)

    def allgather(  # type: ignore[override]
        self, outputs: Sequence[list[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Any:
        for parts, x in zip(outputs, _checked(inputs), strict=True):
            _gather(parts, x, self._serial)
        return _finished(outputs)

    def allgather_into_tensor_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Any:
        """It is what `torch.compile` makes of a gather."""
        return self.allgather([list(x.chunk(self.size())) for x in outputs], inputs)

    def shutdown(self) -> None:
        self.carrier = None

    def getBackendName(self) -> str:  # noqa: N802
        return "simulated"

    def getGroupName(self) -> str:  # noqa: N802
        return self._name

    def setGroupName(self, name: str) -> None:  # noqa: N802
        self._name = name


def _checked(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if device := active_device():
        device.before_collective()
    for x in tensors:
        require(not x.is_cpu, "The device's collectives take no host tensor.")
        require(x.is_contiguous(), "The device's collectives take contiguous tensors.")
        require(x.is_floating_point(), f"The stand-in's collectives take no {x.dtype}.")
    return tensors


def _finished(result: object) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(result)
    internals: Any = torch._C._distributed_c10d
    return internals._create_work_from_future(future)


def register_backend(name: str, device_type: str) -> None:
    if name not in dist.Backend.backend_list:
        dist.Backend.register_backend(name, _Group, devices=[device_type])
