"""The device's ops: packed weights, and kernels that run as they are called."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bedplate.plugin import Batch, Cache, Config, Ops, PortableWeight, Step, Weight, WeightSpec
from bedplate_cpu import _native
from bedplate_cpu.cache import CpuCache
from bedplate_cpu.calls import TORCH, Call, KernelOps
from bedplate_cpu.device import CpuDevice
from bedplate_cpu.packing import Packer


class CpuOps(KernelOps):
    """Activations are float32, whatever the weights are."""

    def __init__(self, fallback: Ops, config: Config, device: CpuDevice) -> None:
        super().__init__(fallback)
        self.executor = device.executor
        self.num_ranks = config.settings.tensor_parallel_size
        self._level = device.level
        self._packer = Packer(config, device)
        self._torch_ops: set[str] = set()

    def describe(self) -> Mapping[str, str]:
        weights = self._packer.formats.describe()
        if self._packer.has_published:
            weights = f"packed as published; any others {weights}"
        facts = {"kernels": self._level, "weights": weights}
        if self._torch_ops:
            facts["fallback to torch"] = ", ".join(sorted(self._torch_ops))
        return facts

    def pack(self, spec: WeightSpec, tensor: Tensor) -> Any:
        if spec.role == "tensor":
            return self.fallback.pack(spec, tensor)
        return self._packer.pack(spec, tensor)

    def unpack(self, weight: Weight) -> Tensor:
        if weight.spec.role == "tensor":
            return self.fallback.unpack(weight)
        return self._packer.unpack(weight, partial(self._read, weight.spec))

    def export(self, weight: Weight) -> PortableWeight | None:
        if weight.spec.role == "tensor":
            return self.fallback.export(weight)
        return self._packer.export(weight, partial(self._read, weight.spec))

    def _read(self, spec: WeightSpec, matrix: _native.Matrix) -> Tensor:
        ids = {"ids": torch.arange(matrix.outputs)}
        return self.call(Call("embed", spec.shape[-1], {}, ids, {"table": matrix}))

    def adopt(self, spec: WeightSpec, portable: PortableWeight) -> Any:
        return self._packer.adopt(spec, portable)

    def prepare(self, step: Step, cache: Cache) -> Batch:
        token_ids, positions, rows = map(torch.from_numpy, index_lists(step))
        sequences = locate_sequences(step, cache)
        return Batch(token_ids=token_ids, positions=positions, rows=rows, attention=sequences)

    def fill(self, inflow: Weight, rows: Tensor) -> None:
        inflow.data[: len(rows)] = rows.numpy()

    def call(self, call: Call[Tensor], sequences: _native.Sequences | None = None) -> Tensor:
        if call.kernel == TORCH:
            result: Tensor = call.constants["function"](
                *call.inputs.values(), *call.indices.values()
            )
            return result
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


def index_lists(step: Step) -> list[NDArray[np.int64]]:
    """Return the token ids, the positions and the wanted rows."""
    lists: list[Sequence[int]] = [step.token_ids, step.positions(), step.rows]
    return [np.array(values, np.int64) for values in lists]


def locate_sequences(step: Step, cache: Cache) -> _native.Sequences:
    if not isinstance(cache, CpuCache):
        raise TypeError(f"the cpu kernels cannot use a {type(cache).__qualname__} as their cache")
    lengths, tables = (step.query_lens, step.cached_lens), step.block_tables
    return _native.Sequences(cache.native, *lengths, tables, step.state_slots, step.group_tables)


def _with_adjacent_features(x: Tensor) -> Tensor:
    return (x if x.stride(1) == 1 else x.contiguous()).float()
