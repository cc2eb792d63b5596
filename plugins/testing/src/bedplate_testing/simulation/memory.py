"""Device tensors over host memory, and host views of them."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from bedplate_testing.simulation.device import SimulatedDevice

CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
"""Redispatch to these for ops that change only a tensor's layout: they suit any device."""

_set_storage = torch.ops.aten.set_.source_Storage_storage_offset
_new_device_tensor = torch._C._acc.create_empty_tensor
_serials = itertools.count()


def next_serial() -> int:
    """Return a number above that of every allocation so far."""
    return next(_serials)


class Layout(NamedTuple):
    """How a tensor lies in its allocation."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def over(self, storage: UntypedStorage) -> Tensor:
        """Return the host tensor that lies so in `storage`."""
        view: Any = torch.empty(0, dtype=self.dtype, device="cpu")
        view.set_(storage, self.offset, self.shape, self.strides)
        return view  # type: ignore[no-any-return]


class Allocation:
    """Host memory that counts against the device. It lives as long as the device's storage."""

    def __init__(self, device: SimulatedDevice, host: UntypedStorage, reservation: object) -> None:
        self.host = host
        self.serial = next_serial()
        self._device = device
        self._reservation = reservation

    def clone(self) -> UntypedStorage:
        """Return a device storage that holds a copy."""
        as_bytes = Layout(torch.uint8, 0, (self.host.nbytes(),), (1,)).over(self.host)
        return place(self._device, as_bytes.clone()).untyped_storage()


def allocation_of(tensor: Tensor) -> Allocation:
    storage: Any = tensor.untyped_storage()
    return storage.allocation  # type: ignore[no-any-return]


def host_view(tensor: Tensor) -> Tensor:
    """Return a host tensor that shares a device tensor's memory."""
    return Layout.of(tensor).over(allocation_of(tensor).host)


def garbage(size_bytes: int, dtype: torch.dtype) -> UntypedStorage:
    """Return memory that reads as NaN in every float type, and as -1 in signed integers."""
    byte = 1 if dtype == torch.bool else 0xFF
    return torch.full((size_bytes,), byte, dtype=torch.uint8, device="cpu").untyped_storage()


def zeros(size_bytes: int) -> UntypedStorage:
    # numpy leaves the pages untouched, so a large cache costs the host only what is written.
    return torch.from_numpy(np.zeros(size_bytes, np.uint8)).untyped_storage()


def place(
    device: SimulatedDevice, source: Tensor, *, into: Tensor | None = None, zeroed: bool = False
) -> Tensor:
    """Return a device tensor that takes over a host tensor's memory.

    A meta tensor has none, so it gets garbage, or zeros. `into` is re-pointed and returned.
    """
    if source.dtype in device.missing_dtypes:
        raise RuntimeError(f"This {device.name} device does not support {source.dtype}.")
    host = source.untyped_storage()
    size_bytes = host.nbytes()
    reservation = device.reserve(size_bytes)
    if source.is_meta:
        host = zeros(size_bytes) if zeroed and size_bytes else garbage(size_bytes, source.dtype)
    tensor = _new_device_tensor((0,), source.dtype) if into is None else into
    storage: Any = torch._C._construct_storage_from_data_pointer(
        host.data_ptr(), tensor.device, size_bytes
    )
    # torch keeps a storage's attributes for as long as any tensor uses the storage.
    storage.allocation = Allocation(device, host, reservation)
    # `copy.deepcopy` calls this. torch's own would crash, for want of a C++ allocator.
    storage.clone = storage.allocation.clone
    offset = source.storage_offset()
    _set_storage.redispatch(CPU_KERNELS, tensor, storage, offset, source.shape, source.stride())
    return tensor
