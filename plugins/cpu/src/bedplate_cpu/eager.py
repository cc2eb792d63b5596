"""The device's ops: packed weights, and kernels that run as they are called."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bedplate.plugin import Batch, Cache, Config, Ops, PortableWeight, Step, Weight, WeightSpec
from bedplate_cpu import _native
from bedplate_cpu.cache import CpuCache
from bedplate_cpu.calls import Call, KernelOps
from bedplate_cpu.device import CpuDevice
from bedplate_cpu.formats import choose_formats, describe_formats
from bedplate_cpu.pages import Slabs
from bedplate_cpu.portable import SCHEMES, export_matrix, import_matrix


class CpuOps(KernelOps):
    """Activations are float32, whatever the weights are."""

    def __init__(self, fallback: Ops, config: Config, device: CpuDevice) -> None:
        super().__init__(fallback)
        self.executor = device.executor
        self._level = device.level
        self._dtype = config.dtype
        self._formats = choose_formats(config, device.level)
        self._slabs = Slabs(device)
        self._torch_ops: set[str] = set()

    def describe(self) -> Mapping[str, str]:
        facts = {"kernels": self._level, "weights": describe_formats(self._formats)}
        if self._torch_ops:
            facts["fallback to torch"] = ", ".join(sorted(self._torch_ops))
        return facts

    def pack(self, spec: WeightSpec, tensor: Tensor) -> Any:
        if spec.role != "rotary_table":
            tensor = tensor.to(getattr(torch, self._dtype))
        if spec.role not in self._formats:
            return tensor.float().contiguous().numpy().copy()
        matrix = self._new_matrix(spec)
        source = tensor.reshape(-1).view(torch.uint8).numpy()
        self.executor.pack(matrix, source, _native.Element[self._dtype])
        return matrix

    def unpack(self, weight: Weight) -> Tensor:
        if weight.spec.role not in self._formats:
            return torch.from_numpy(weight.data.copy())
        rows: Tensor = self.embed(torch.arange(weight.spec.shape[0]), weight)
        return rows

    def export(self, weight: Weight) -> PortableWeight:
        stored = self._formats.get(weight.spec.role)
        if stored in SCHEMES:
            return export_matrix(stored, weight.data.storage, *weight.spec.shape)
        values = self.unpack(weight).to(getattr(torch, self._dtype))
        return PortableWeight(scheme="plain", tensors={"weight": values})

    def adopt(self, spec: WeightSpec, portable: PortableWeight) -> _native.Matrix | None:
        stored = self._formats.get(spec.role)
        if stored not in SCHEMES or SCHEMES[stored] != portable.scheme:
            return None
        values = portable.tensors.get("weight")
        if stored is _native.Format.int16 and (values is None or values.dtype != torch.int16):
            return None
        matrix = self._new_matrix(spec)
        import_matrix(portable, stored, matrix.storage, *spec.shape)
        return matrix

    def prepare(self, step: Step, cache: Cache) -> Batch:
        token_ids, positions, rows = map(torch.from_numpy, index_lists(step))
        sequences = locate_sequences(step, cache)
        return Batch(token_ids=token_ids, positions=positions, rows=rows, attention=sequences)

    def call(self, call: Call[Tensor], sequences: _native.Sequences | None = None) -> Tensor:
        out = np.empty((len(call.pacer), call.width), np.float32)
        buffers = [out, *(_with_adjacent_features(x).numpy() for x in call.inputs.values())]
        operands = {
            name: (number, 0, buffers[number].shape[1])
            for number, name in enumerate(["out", *call.inputs])
        }
        lists = {name: number for number, name in enumerate(call.indices)}
        program = _native.Program()
        getattr(program, call.kernel)(**operands, **lists, **call.constants)
        program.run(self.executor, buffers, [x.numpy() for x in call.indices.values()], sequences)
        return torch.from_numpy(out)

    def apply(self, name: str, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        self._torch_ops.add(name)
        return self.fallback.apply(name, function, *inputs)

    def _new_matrix(self, spec: WeightSpec) -> _native.Matrix:
        stored, (outputs, inputs) = self._formats[spec.role], spec.shape
        storage = self._slabs.take(_native.matrix_bytes(stored, outputs, inputs))
        return _native.Matrix(stored, outputs, inputs, storage)


def index_lists(step: Step) -> list[NDArray[np.int64]]:
    """Return the token ids, the positions and the wanted rows."""
    lists: list[Sequence[int]] = [step.token_ids, step.positions(), step.rows]
    return [np.array(values, np.int64) for values in lists]


def locate_sequences(step: Step, cache: Cache) -> _native.Sequences:
    if not isinstance(cache, CpuCache):
        raise TypeError(f"the cpu kernels cannot use a {type(cache).__qualname__} as their cache")
    return _native.Sequences(cache.native, step.query_lens, step.cached_lens, step.block_tables)


def _with_adjacent_features(x: Tensor) -> Tensor:
    return (x if x.stride(1) == 1 else x.contiguous()).float()
