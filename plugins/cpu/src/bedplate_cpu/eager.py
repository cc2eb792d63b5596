"""The device's ops: packed weights, and kernels that run as they are called."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bedplate.plugin import (
    Batch,
    Cache,
    Config,
    EncoderAttentionSpec,
    Ops,
    PortableWeight,
    Step,
    Weight,
    WeightSpec,
)
from bedplate_cpu import _native
from bedplate_cpu.adapters import SLOT_ROLES, allocate_slots, write_slot
from bedplate_cpu.cache import CpuCache, locate_patches
from bedplate_cpu.calls import TORCH, Call, KernelOps
from bedplate_cpu.device import CpuDevice
from bedplate_cpu.packing import Packer


class CpuOps(KernelOps):
    """Activations are float32, whatever the weights are."""

    def __init__(self, fallback: Ops, config: Config, device: CpuDevice) -> None:
        super().__init__(fallback)
        self.executor = device.executor
        self.num_ranks = config.settings.tensor_parallel_size
        self._level, self._dtype = device.level, config.dtype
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
        if spec.role == "inflow" and not any(tensor.stride()):
            return np.zeros(spec.shape, np.float32)  # It takes no memory until an image comes.
        if spec.role in SLOT_ROLES:  # They start empty.
            return allocate_slots(spec, self._dtype)
        return self._packer.pack(spec, tensor)

    def unpack(self, weight: Weight) -> Tensor:
        if weight.spec.role == "tensor":
            return self.fallback.unpack(weight)
        if weight.spec.role in SLOT_ROLES:
            return torch.stack([self._read_slot(weight, n) for n in range(weight.spec.shape[0])])
        return self._packer.unpack(weight, partial(self._read, weight.spec))

    def export(self, weight: Weight) -> PortableWeight | None:
        if weight.spec.role == "tensor":
            return self.fallback.export(weight)
        return self._packer.export(weight, partial(self._read, weight.spec))

    def _read(self, spec: WeightSpec, matrix: _native.Matrix) -> Tensor:
        ids = {"ids": torch.arange(matrix.outputs)}
        return self.call(Call("embed", spec.shape[-1], {}, ids, {"table": matrix}))

    def _read_slot(self, weight: Weight, slot: int) -> Tensor:
        is_down = weight.spec.role == "adapter_down"
        ids = torch.arange(weight.spec.shape[2 if is_down else 1])
        slots = torch.full_like(ids, slot + 1)
        columns: Tensor = self._slotted(weight, {}, {"slots": slots, "ids": ids})
        return columns.T if is_down else columns

    def write_slot(self, weight: Weight, slot: int, matrix: Tensor) -> None:
        write_slot(weight.data, weight.spec, slot, matrix)

    def adopt(self, spec: WeightSpec, portable: PortableWeight) -> Any:
        return self._packer.adopt(spec, portable)

    def prepare(self, step: Step, cache: Cache) -> Batch:
        token_ids, positions, rows, rope_rows, *adapters = map(torch.from_numpy, index_lists(step))
        return Batch(
            token_ids=token_ids,
            positions=positions,
            rows=rows,
            attention=locate_sequences(step, cache),
            adapters=tuple(adapters),
            rope_rows=rope_rows,
        )

    def prepare_adapters(self, slots: Sequence[int], rows: Sequence[int]) -> tuple[Tensor, ...]:
        return tuple(map(torch.from_numpy, _slot_lists(slots, rows)))

    def fill(self, inflow: Weight, rows: Tensor) -> None:
        inflow.data[: len(rows)] = rows.numpy()

    def fill_end(self, table: Weight, rows: Tensor) -> None:
        table.data[-len(rows) :] = rows.numpy()

    def patch_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        is_real: Tensor | None,
        spec: EncoderAttentionSpec,
    ) -> Tensor:
        if is_real is not None:
            return self.fallback.patch_attention(query, key, value, is_real, spec)
        inputs = {"query": query, "key": key, "value": value}
        call = Call(
            "attention", query.shape[1], inputs, constants={"layer": 0, "scale": spec.scale}
        )
        return self.call(call, locate_patches(len(query), spec, is_exact=self._dtype == "float32"))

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
    """Return those that `IndexList` names. The last two are there only with adapters."""
    lists = [np.array(values, np.int64) for values in (step.token_ids, step.positions(), step.rows)]
    rope_rows = np.array(step.rope_rows, np.int64) if step.rope_rows else lists[1]
    slots = _slot_lists(step.token_adapters(), step.rows) if step.adapter_slots else ()
    return [*lists, rope_rows, *slots]


def _slot_lists(slots: Sequence[int], rows: Sequence[int]) -> list[NDArray[np.int64]]:
    """The kernels count slots from 1, and 0 is the base model."""
    of_tokens = np.array(slots, np.int64) + 1
    return [of_tokens, of_tokens[list(rows)]]


def locate_sequences(step: Step, cache: Cache) -> _native.Sequences:
    if not isinstance(cache, CpuCache):
        raise TypeError(f"the cpu kernels cannot use a {type(cache).__qualname__} as their cache")
    lengths, tables = (step.query_lens, step.cached_lens), step.block_tables
    return _native.Sequences(
        cache.native, *lengths, tables, step.state_slots, step.group_tables, step.last_visible
    )


def _with_adjacent_features(x: Tensor) -> Tensor:
    return (x if x.stride(1) == 1 else x.contiguous()).float()
