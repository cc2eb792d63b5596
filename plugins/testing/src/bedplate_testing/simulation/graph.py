"""Record and replay: what CUDA, HPU and NPU graphs have in common."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor, UntypedStorage

from bedplate_testing.simulation.calls import Call, tensors_in
from bedplate_testing.simulation.device import SimulatedDevice
from bedplate_testing.simulation.memory import (
    Allocation,
    Layout,
    allocation_of,
    garbage,
    next_serial,
)


@dataclass(eq=False)
class _Address:
    """An allocation as the graph knows it, which may since have been freed."""

    allocation: weakref.ref[Allocation]
    size_bytes: int
    is_operand: bool
    """It was there before the capture. Otherwise it is a result or a temporary."""
    last_step: int = -1


@dataclass(frozen=True)
class _Place:
    address: _Address
    layout: Layout


@dataclass(frozen=True)
class _Step:
    call: Call
    results: list[_Place]
    last_uses: list[_Address] = field(default_factory=list)


class Graph:
    """A replay runs the captured ops on the captured memory. No Python of the caller's runs again.

    As with CUDA by default, a graph does not keep its operands alive, and a capture refuses to copy
    from the host. `keeps_operands` and `freezes_uploads` change that. Reading from the device
    during a capture is always an error.
    """

    def __init__(
        self,
        device: SimulatedDevice,
        *,
        keeps_operands: bool = False,
        freezes_uploads: bool = False,
    ) -> None:
        self.workspace_bytes = 0
        """The most that temporaries took at once. A replay does not count them: `reserve` this
        much for as long as the vendor would."""
        self._device = device
        self._keeps_operands = keeps_operands
        self._freezes_uploads = freezes_uploads
        self._steps: list[_Step] = []
        self._addresses: dict[int, _Address] = {}
        """By the allocation's serial."""
        self._inputs: list[_Place] = []
        self._kept: list[Allocation] = []
        self._first_serial: int | None = None
        self._peak_bytes = self._moved_bytes = 0
        self._complete = False

    @contextmanager
    def capture(self, inputs: Sequence[Tensor] = ()) -> Iterator[None]:
        """Record the ops of the block. None is launched, so results are garbage until a replay.

        Each replay is given other tensors in place of `inputs`.
        """
        if self._device.capturing or self._first_serial is not None:
            raise RuntimeError("A graph is captured once, and not during another capture.")
        self._first_serial = next_serial()
        self._inputs = [self._place_of(tensor) for tensor in inputs]
        self._kept.clear()
        self._device.capturing = self
        try:
            yield
        finally:
            self._device.capturing = None
        self.workspace_bytes = max(0, self._peak_bytes - self._device.allocated_bytes)
        for address in self._addresses.values():
            if address.last_step >= 0:
                self._steps[address.last_step].last_uses.append(address)
        self._complete = True

    def replay(self, inputs: Sequence[Tensor] = ()) -> None:
        """Run the ops again. What the capture made, and is still alive, is overwritten."""
        if not self._complete or self._device.capturing:
            raise RuntimeError("A graph is replayed after its capture, and not during another.")
        memory = self._resolve(inputs)
        if not self._device.launching:
            return
        self._device.traffic.launches += 1
        self._device.traffic.moved_bytes += self._moved_bytes

        def view(place: _Place) -> Tensor:
            if place.address not in memory:
                memory[place.address] = garbage(place.address.size_bytes, place.layout.dtype)
            return place.layout.over(memory[place.address])

        for step in self._steps:
            outcome = step.call.replacing(_Place, view).run_on("cpu", self._device.generator)
            for place, result in zip(step.results, tensors_in(outcome), strict=False):
                if place.address not in memory and Layout.of(result) == place.layout:
                    memory[place.address] = result.untyped_storage()
                else:
                    view(place).copy_(result)
            for address in step.last_uses:
                del memory[address]

    def _resolve(self, inputs: Sequence[Tensor]) -> dict[_Address, UntypedStorage]:
        if [Layout.of(tensor) for tensor in inputs] != [place.layout for place in self._inputs]:
            raise RuntimeError("A graph's inputs must keep their number, dtypes and layouts.")
        memory = {
            place.address: allocation_of(tensor).host
            for place, tensor in zip(self._inputs, inputs, strict=True)
        }
        for address in self._addresses.values():
            if allocation := address.allocation():
                memory.setdefault(address, allocation.host)
            elif address.is_operand and address not in memory:
                raise RuntimeError(
                    f"The graph uses {address.size_bytes:,} bytes that were freed after its "
                    "capture. On a card it would now read and write another tensor's memory."
                )
        return memory

    def _record(
        self, call: Call, results: Sequence[Tensor], *, uploads: bool, moved_bytes: int
    ) -> None:
        """The device calls this for each op during the capture."""
        self._moved_bytes += moved_bytes
        if uploads and not self._freezes_uploads:
            raise RuntimeError(
                f"{call.op} copies from the host, which is not permitted during a capture."
            )

        def use(tensor: Tensor) -> _Place:
            place = self._place_of(tensor)
            place.address.last_step = len(self._steps)
            return place

        frozen = call.replacing(Tensor, lambda given: given.clone() if given.is_cpu else use(given))
        self._steps.append(_Step(frozen, [use(result) for result in results]))
        self._peak_bytes = max(self._peak_bytes, self._device.allocated_bytes)

    def _place_of(self, tensor: Tensor) -> _Place:
        assert self._first_serial is not None
        allocation = allocation_of(tensor)
        if allocation.serial not in self._addresses:
            is_operand = allocation.serial < self._first_serial
            address = _Address(weakref.ref(allocation), allocation.host.nbytes(), is_operand)
            self._addresses[allocation.serial] = address
            if is_operand and self._keeps_operands:
                self._kept.append(allocation)
        return _Place(self._addresses[allocation.serial], Layout.of(tensor))
