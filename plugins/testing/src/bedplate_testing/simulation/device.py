"""The state of the process's one simulated device."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

from bedplate.plugin import DeviceError, format_bytes
from bedplate_testing.simulation.traffic import Traffic

if TYPE_CHECKING:
    from torch import Generator, Tensor, dtype

    from bedplate_testing.simulation.graph import Graph


class Watcher(Protocol):
    """Sees the work that no graph captures, as a lazy runtime would."""

    def queued(self, work: Hashable) -> None:
        """An op was asked for. `work` is equal for equal ops on equal shapes and dtypes."""

    def awaited(self) -> None:
        """The host is about to read from the device."""


class SimulatedDevice:
    """A torch device whose tensors lie in host memory. Any op with a CPU kernel runs on it.

    That includes a `torch.library` op, which is how a stand-in supplies a vendor's kernels.
    One that has a Meta kernel too can be captured and compiled.
    """

    generator: Generator
    """Random ops on the device draw from it."""

    def __init__(self, name: str, capacity_bytes: int) -> None:
        self.name = name
        self.module = ModuleType(f"torch.{name}")
        """`torch.<name>`, with what torch needs of it. A stand-in may add the vendor's calls."""
        self.capacity_bytes = capacity_bytes
        self.allocated_bytes = 0
        """A tensor's memory counts until the last view of it dies."""
        self.peak_bytes = 0
        self.compiles = 0
        """A stand-in adds one for each graph that it compiles or captures."""
        self.out_of_memory: Callable[[int], Exception] = self._describe_shortage
        """Makes the error for an allocation of this many bytes. Replace it with the vendor's."""
        self.launching = True
        """While false, ops write nothing and return garbage. Copies to and from the host work."""
        self.missing_dtypes: Collection[dtype] = ()
        """Making a device tensor of one of these is an error."""
        self.missing_ops: Collection[str] = ()
        """Calling one of these, named as in `aten::index_fill_`, is an error."""
        self.widens_products = False
        """Whether a product of 16-bit matrices may be written to a float32 `out`."""
        self.traffic = Traffic()
        self.is_fusing = False
        """While true, ops are parts of a graph, whose launch the stand-in counts."""
        self.surcharge: Callable[[str, Sequence[Any]], int] = lambda name, arguments: 0
        """Returns the bytes that the vendor's kernel moves besides its operands."""
        self.num_ops = 0
        """How many ops have been asked for, whether they were launched or captured."""
        self.before_collective: Callable[[], None] = lambda: None
        """May refuse a collective."""
        self.watcher: Watcher | None = None
        self.capturing: Graph | None = None

    def reset_peak(self) -> None:
        self.peak_bytes = self.allocated_bytes

    def reserve(self, size_bytes: int) -> object:
        """Take memory, as for a workspace. It is given back when the result dies."""
        if self.allocated_bytes + size_bytes > self.capacity_bytes:
            raise self.out_of_memory(size_bytes)
        return _Reservation(self, size_bytes)

    @contextmanager
    def one_launch(self) -> Iterator[None]:
        """Count the ops of the block as one graph."""
        was_fusing, self.is_fusing = self.is_fusing, True
        self.traffic.launches += self.launching and not was_fusing
        try:
            yield
        finally:
            self.is_fusing = was_fusing

    def claim(self, resource: str) -> object | None:
        """Take a card or a port until the result dies. Return None if another rank has it."""
        import fcntl

        # The ranks of an engine are children of one process.
        path = Path(tempfile.gettempdir(), f"bedplate-simulated-{os.getppid()}-{resource}")
        claim = _Claim(path)
        try:
            fcntl.flock(claim.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        return claim

    def host_view(self, tensor: Tensor) -> Tensor:
        """Return a host tensor on a device tensor's memory, for a runtime that takes pointers."""
        from bedplate_testing.simulation.memory import host_view

        return host_view(tensor)

    def offer_collectives(self, backend: str) -> None:
        """Make this the name of a `torch.distributed` backend that sums and gathers on it."""
        from bedplate_testing.simulation.collectives import register_backend

        register_backend(backend, self.name)

    def _describe_shortage(self, size_bytes: int) -> Exception:
        import torch

        return torch.OutOfMemoryError(
            f"{self.name} is out of memory: cannot allocate {format_bytes(size_bytes)} with "
            f"{format_bytes(self.allocated_bytes)} of {format_bytes(self.capacity_bytes)} in use."
        )


class _Reservation:
    def __init__(self, device: SimulatedDevice, size_bytes: int) -> None:
        self._device = device
        self._size_bytes = size_bytes
        device.allocated_bytes += size_bytes
        device.peak_bytes = max(device.peak_bytes, device.allocated_bytes)

    def __del__(self) -> None:
        self._device.allocated_bytes -= self._size_bytes


class _Claim:
    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_CREAT | os.O_NOFOLLOW, 0o600)

    def __del__(self) -> None:
        os.close(self.descriptor)


_installed: SimulatedDevice | None = None


def active_device() -> SimulatedDevice | None:
    """Return this process's simulated device, if it has one."""
    return _installed


def install_device(name: str, capacity_bytes: int) -> SimulatedDevice:
    """Make `name` a torch device type for the rest of the process. A repeat sets the capacity."""
    global _installed
    if _installed is None:
        from bedplate_testing.simulation.backend import register

        device = SimulatedDevice(name, capacity_bytes)
        register(device)
        _installed = device
    elif _installed.name != name:
        raise DeviceError(
            f"This process already simulates {_installed.name!r}, and torch has room for only one "
            f"such device. Simulate {name!r} in another process."
        )
    _installed.capacity_bytes = capacity_bytes
    return _installed
