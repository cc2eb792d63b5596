"""A recording made ready to run: its buffers, and native programs over them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bedplate.plugin import Cache, Config, Step
from bedplate_cpu import _native
from bedplate_cpu.calls import TORCH
from bedplate_cpu.eager import index_lists, locate_sequences
from bedplate_cpu.pages import map_pages
from bedplate_cpu.recording import Recording, Result, Value

_Floats: TypeAlias = NDArray[np.float32]
_Operand: TypeAlias = tuple[int, int, int]


@dataclass(frozen=True)
class _TorchStage:
    function: Callable[..., Tensor]
    out: _Operand
    inputs: Sequence[_Operand]
    lists: Sequence[int]

    def run(self, buffers: Sequence[_Floats], indices: Sequence[NDArray[np.int64]]) -> None:
        inputs = (_tensor(buffers, operand) for operand in self.inputs)
        result = self.function(*inputs, *(torch.from_numpy(indices[n]) for n in self.lists))
        _tensor(buffers, self.out).copy_(result)


class Graph:
    """It is one native call, unless collectives or other ops with no kernel cut it into stages."""

    def __init__(self, recording: Recording, config: Config, executor: _native.Executor) -> None:
        self._executor = executor
        self._most_tokens, self._most_rows = config.settings.max_num_batched_tokens, config.max_rows
        numbers, self._kinds = _assign_buffers(recording)
        self._buffers = [self._allocate(kind) for kind in self._kinds]

        def operand(value: Value) -> _Operand:
            return numbers[value.result], value.first, value.width

        self._stages: list[_native.Program | _TorchStage] = []
        for result, call in recording.calls.items():
            out = operand(Value(result, 0, result.width))
            inputs = {name: operand(x) for name, x in call.inputs.items()}
            lists = {name: int(number) for name, number in call.indices.items()}
            if call.kernel == TORCH:
                function = call.constants["function"]
                self._stages.append(
                    _TorchStage(function, out, [*inputs.values()], [*lists.values()])
                )
                continue
            if not (self._stages and isinstance(self._stages[-1], _native.Program)):
                self._stages.append(_native.Program())
            getattr(self._stages[-1], call.kernel)(out=out, **inputs, **lists, **call.constants)
        self._logits = operand(recording.logits)
        self.num_kernels = sum(call.kernel != TORCH for call in recording.calls.values())
        self.num_programs = sum(isinstance(stage, _native.Program) for stage in self._stages)
        self.size_bytes = sum(buffer.nbytes for buffer in self._buffers)

    def holds(self, step: Step) -> bool:
        return len(step.token_ids) <= self._most_tokens and len(step.rows) <= self._most_rows

    def run(self, step: Step, cache: Cache) -> Tensor:
        counts = len(step.token_ids), len(step.rows)
        buffers = [
            buffer[: counts[kind.is_selected]]
            for buffer, kind in zip(self._buffers, self._kinds, strict=True)
        ]
        indices, sequences = index_lists(step), locate_sequences(step, cache)
        for stage in self._stages:
            if isinstance(stage, _TorchStage):
                stage.run(buffers, indices)
            else:
                stage.run(self._executor, buffers, indices, sequences)
        return _tensor(buffers, self._logits)

    def _allocate(self, kind: Result) -> _Floats:
        rows = self._most_rows if kind.is_selected else self._most_tokens
        # Kernels go down columns, and rows of a round size would all share a few sets of the cache.
        is_round = not kind.is_selected and kind.width % (4 * _native.STRIP) == 0
        width = kind.width + is_round * _native.STRIP
        pages = map_pages(rows * width * np.float32().itemsize, "activations")
        return pages.view(np.float32).reshape(rows, width)


def _assign_buffers(recording: Recording) -> tuple[dict[Result, int], list[Result]]:
    """Return each result's buffer, and each buffer's first result. Later ones have its shape."""
    last_uses = {
        x.result: result for result, call in recording.calls.items() for x in call.inputs.values()
    }
    last_uses.pop(recording.logits.result, None)
    numbers: dict[Result, int] = {}
    kinds: list[Result] = []
    free: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
    for result, call in recording.calls.items():
        if reusable := free[result.width, result.is_selected]:
            numbers[result] = reusable.pop()
        else:
            numbers[result] = len(kinds)
            kinds.append(result)
        for used in dict.fromkeys(x.result for x in call.inputs.values()):
            if last_uses.get(used) is result:
                free[used.width, used.is_selected].append(numbers[used])
    return numbers, kinds


def _tensor(buffers: Sequence[_Floats], operand: _Operand) -> Tensor:
    number, first, width = operand
    return torch.from_numpy(buffers[number][:, first : first + width])
