"""Weights on their way into the kernels' formats, and out again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bedplate.plugin import Config, PortableWeight, Weight, WeightSpec
from bedplate_cpu import _native
from bedplate_cpu.device import CpuDevice
from bedplate_cpu.formats import choose_formats
from bedplate_cpu.pages import Slabs
from bedplate_cpu.portable import (
    SCHEMES,
    SCHEMES_WITHOUT_INPUT_SCALES,
    export_matrix,
    import_matrix,
)


class Stack(NamedTuple):
    native: _native.Stack
    matrices: Sequence[_native.Matrix]
    """They share its storage."""


class Packer:
    def __init__(self, config: Config, device: CpuDevice) -> None:
        self.formats = choose_formats(config, device.level)
        self._dtype = config.dtype
        self._executor = device.executor
        self._slabs = Slabs(device)

    def pack(self, spec: WeightSpec, tensor: Tensor) -> Any:
        dtype = self._dtype_of(spec)
        tensor = tensor.to(getattr(torch, dtype))
        if spec.role not in self.formats:
            return tensor.float().contiguous().numpy().copy()
        data = self._allocate(spec)
        for matrix, values in zip(
            _matrices(data), tensor.reshape(-1, *spec.shape[-2:]), strict=True
        ):
            source = values.reshape(-1).view(torch.uint8).numpy()
            self._executor.pack(matrix, source, _native.Element[dtype])
        return data

    def unpack(self, weight: Weight, read: Callable[[_native.Matrix], Tensor]) -> Tensor:
        if weight.spec.role not in self.formats:
            return torch.from_numpy(weight.data.copy())
        return _joined(weight.spec, [read(matrix) for matrix in _matrices(weight.data)])

    def export(self, weight: Weight, unpack: Callable[[Weight], Tensor]) -> PortableWeight:
        spec, stored = weight.spec, self.formats.get(weight.spec.role)
        if stored not in SCHEMES:
            values = unpack(weight).to(getattr(torch, self._dtype_of(spec)))
            return PortableWeight(scheme="plain", tensors={"weight": values})
        parts = [
            export_matrix(stored, matrix.storage, *spec.shape[-2:]).tensors
            for matrix in _matrices(weight.data)
        ]
        tensors = {name: _joined(spec, [part[name] for part in parts]) for name in parts[0]}
        return PortableWeight(scheme=SCHEMES[stored], tensors=tensors)

    def adopt(self, spec: WeightSpec, portable: PortableWeight) -> _native.Matrix | Stack | None:
        stored = self.formats.get(spec.role)
        if stored not in SCHEMES:
            return None
        if portable.scheme not in (SCHEMES[stored], SCHEMES_WITHOUT_INPUT_SCALES.get(stored)):
            return None
        values = portable.tensors.get("weight")
        if stored is _native.Format.int16 and (values is None or values.dtype != torch.int16):
            return None
        data = self._allocate(spec)
        for matrix, part in zip(_matrices(data), _parts(spec, portable), strict=True):
            import_matrix(part, stored, matrix.storage, *spec.shape[-2:])
        return data

    def _dtype_of(self, spec: WeightSpec) -> str:
        return "float32" if spec.is_float32 else self._dtype

    def _allocate(self, spec: WeightSpec) -> _native.Matrix | Stack:
        stored, (*counts, outputs, inputs) = self.formats[spec.role], spec.shape
        size = _native.matrix_bytes(stored, outputs, inputs)
        if not counts:
            return _native.Matrix(stored, outputs, inputs, self._slabs.take(size))
        storage = self._slabs.take(_native.stack_bytes(stored, counts[0], outputs, inputs))
        return Stack(
            _native.Stack(stored, counts[0], outputs, inputs, storage),
            [
                _native.Matrix(stored, outputs, inputs, part[:size])
                for part in storage.reshape(counts[0], -1)
            ],
        )


def _matrices(data: _native.Matrix | Stack) -> Sequence[_native.Matrix]:
    return data.matrices if isinstance(data, Stack) else [data]


def _joined(spec: WeightSpec, parts: list[Tensor]) -> Tensor:
    return torch.stack(parts) if spec.role == "stack" else parts[0]


def _parts(spec: WeightSpec, portable: PortableWeight) -> list[PortableWeight]:
    """In a stack, each of a scheme's tensors has one more axis."""
    if spec.role != "stack":
        return [portable]
    count = spec.shape[0]
    whole = {name: x for name, x in portable.tensors.items() if x.shape[:1] == (count,)}
    return [
        PortableWeight(scheme=portable.scheme, tensors={name: x[n] for name, x in whole.items()})
        for n in range(count)
    ]
