"""Runs ops for the device: on the host or, when nothing is to be launched, for their shapes."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bedplate_testing.simulation.calls import Call, replaced, tensors_in, traits_of
from bedplate_testing.simulation.device import SimulatedDevice
from bedplate_testing.simulation.memory import CPU_KERNELS, host_view, place
from bedplate_testing.simulation.traffic import bytes_of, moved_by

aten = torch.ops.aten

_INDEXING = (aten.index.Tensor, aten._index_put_impl_.default)
_TRANSFERS = (aten.copy_.default, aten._to_copy.default)
_MOST_PREDICTIONS = 16384


class _Outcome(NamedTuple):
    """Host or meta tensors."""

    results: Any
    written: list[Tensor]


class Executor:
    """Each public method is the kernel of one kind of op."""

    def __init__(self, device: SimulatedDevice) -> None:
        self._device = device
        self._predictions: dict[Hashable, _Outcome] = {}

    def compute(self, call: Call) -> Any:
        if call.op._schema.name in self._device.missing_ops:
            raise RuntimeError(f"This {self._device.name} device has no kernel for {call.op}.")
        if call.is_widening() and not self._device.widens_products:
            raise RuntimeError(f"This {self._device.name} device needs one dtype in {call.op}.")
        uploads = self._check_devices(call)
        self._device.num_ops += 1
        if call.needs_values():
            self._await_values(call)
            results = self._deliver(call, self._launch(call))
            self._count(call, list(tensors_in(results)))
            return results
        self._announce(call)
        return self._run(call, uploads=uploads, launch=self._device.launching)

    def transfer(self, call: Call) -> Any:
        """Copy: these are the only ops that may cross between the host and the device."""
        if call.op is aten.copy_.default:
            target, source = call.args[0].device, call.args[1]
        else:
            source = call.args[0]
            target = call.kwargs.get("device") or source.device
        if target.type != self._device.name:
            self._await_values(call)
            self._device.traffic.host_bytes += bytes_of([source])
            return _to_host(call).run_on(target.type)
        if isinstance(source, Tensor) and source.is_cpu:
            return self._run(call, uploads=True, launch=True)
        return self.compute(call)

    def allocate(self, call: Call) -> Tensor:
        # By shape first, so that what is too large for the device never reaches the host.
        if call.op is not aten.zeros.default:
            return place(self._device, call.run_on("meta"))
        self._announce(call)
        if self._device.launching and not self._device.capturing:
            zeros = place(self._device, call.run_on("meta"), zeroed=True)
            self._count(call, [zeros])
            return zeros
        return self._run(call, uploads=False, launch=False)  # type: ignore[no-any-return]

    def view(self, call: Call) -> Any:
        result = call.op.redispatch(CPU_KERNELS, *call.args, **call.kwargs)
        self._announce(Call(call.op, (call.args[0], result), {}))
        return result

    def _run(self, call: Call, *, uploads: bool, launch: bool) -> Any:
        graph = self._device.capturing
        is_launched = launch and graph is None
        results = self._deliver(call, self._launch(call) if is_launched else self._predict(call))
        fresh = [] if traits_of(call.op).returns_written else list(tensors_in(results))
        if graph:
            graph._record(call, fresh, uploads=uploads, moved_bytes=self._moved(call, fresh))
        elif is_launched and not (uploads and call.op in _TRANSFERS):
            self._count(call, fresh)
        return results

    def _count(self, call: Call, results: list[Tensor]) -> None:
        self._device.traffic.launches += not self._device.is_fusing
        self._device.traffic.moved_bytes += self._moved(call, results)

    def _moved(self, call: Call, results: list[Tensor]) -> int:
        return moved_by(call, results) + self._device.surcharge(call.op._schema.name, call.args)

    def _launch(self, call: Call) -> _Outcome:
        on_host = _to_host(call)
        return _Outcome(on_host.run_on("cpu", self._device.generator), on_host.written())

    def _predict(self, call: Call) -> _Outcome:
        # Most meta kernels are slow Python, and every layer of a model repeats the same calls.
        signature = call.signature()
        if signature not in self._predictions:
            if len(self._predictions) >= _MOST_PREDICTIONS:
                self._predictions.clear()
            on_meta = call.replacing(Tensor, _meta_twin)
            self._predictions[signature] = _Outcome(on_meta.run_on("meta"), on_meta.written())
        return self._predictions[signature]

    def _deliver(self, call: Call, outcome: _Outcome) -> Any:
        written = call.written() if outcome.written else []
        for tensor, twin in zip(written, outcome.written, strict=True):
            # torch's composite ops pass empty tensors as `out`, for the kernel to resize.
            if tensor.shape != twin.shape:
                place(self._device, twin, into=tensor)
        if traits_of(call.op).returns_written:
            return written[0] if len(written) == 1 else tuple(written)
        return replaced(outcome.results, Tensor, lambda result: place(self._device, result))

    def _check_devices(self, call: Call) -> bool:
        """Refuse host tensors, but for scalars and indices. Return whether there are indices."""
        strays = [tensor for tensor in call.tensors() if tensor.is_cpu]
        if not strays:
            return False
        indices = list(tensors_in(call.args[1])) if call.op in _INDEXING else []
        arrays = [tensor for tensor in strays if tensor.ndim]
        if len(arrays) > sum(index.is_cpu and index.ndim > 0 for index in indices) or any(
            tensor.is_cpu for tensor in call.written()
        ):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{self._device.name}:0 and cpu, in {call.op}."
            )
        return bool(arrays)

    def _announce(self, call: Call) -> None:
        if self._device.watcher and not self._device.capturing:
            shapes = tuple((tensor.dtype, tensor.shape) for tensor in call.tensors())
            self._device.watcher.queued((call.op, shapes))

    def _await_values(self, call: Call) -> None:
        if self._device.capturing:
            raise RuntimeError(
                f"{call.op} reads values from the device, which is not permitted during a capture."
            )
        if self._device.watcher:
            self._device.watcher.awaited()


def _to_host(call: Call) -> Call:
    return call.replacing(Tensor, lambda tensor: tensor if tensor.is_cpu else host_view(tensor))


def _meta_twin(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
