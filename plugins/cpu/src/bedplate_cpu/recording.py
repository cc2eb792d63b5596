"""Running a model once on stand-ins for tensors, to learn its calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from bedplate.plugin import Batch, Cache, Model
from bedplate_cpu import _native
from bedplate_cpu.calls import Call, KernelOps
from bedplate_cpu.eager import CpuOps


class IndexList(IntEnum):
    """In the order of `index_lists`."""

    TOKEN_IDS = 0
    POSITIONS = 1
    ROWS = 2
    ROPE_ROWS = 3
    TOKEN_SLOTS = 4
    ROW_SLOTS = 5


@dataclass(frozen=True, eq=False)
class Result:
    """What one call made."""

    width: int
    is_selected: bool
    """It has a row for each wanted row of the step, not for each token."""


@dataclass(frozen=True)
class Value:
    """Some of a result's features."""

    result: Result
    first: int
    width: int

    @property
    def shape(self) -> tuple[object, int]:
        return _AnyCount(), self.width

    @property
    def is_whole(self) -> bool:
        return self.width == self.result.width


@dataclass(frozen=True)
class Recording:
    calls: dict[Result, Call[Any]]
    """In the order in which they must run."""
    logits: Value


def record(
    model: Model,
    ops: CpuOps,
    exchange: _native.Exchange | None = None,
    *,
    has_adapters: bool = False,
) -> Recording:
    """A model that does anything to a value but hand it to an op makes this raise."""
    recorder = _Recorder(ops, exchange)
    lists: Any = IndexList
    batch = Batch(
        token_ids=lists.TOKEN_IDS,
        positions=lists.POSITIONS,
        rows=lists.ROWS,
        attention=None,
        rope_rows=lists.ROPE_ROWS,
        adapters=(lists.TOKEN_SLOTS, lists.ROW_SLOTS) if has_adapters else (),
    )
    cache = cast(Cache, SimpleNamespace(layers=range(len(model.layers))))
    logits: object = model.with_ops(recorder).forward(batch, cache)
    if not isinstance(logits, Value):
        raise TypeError("its logits do not come from an op")
    return Recording(recorder.calls, logits)


class _AnyCount:
    """A model that branches on the number of tokens has no single recording."""

    def _refuse(self, *_: object) -> bool:
        raise TypeError("it depends on the number of tokens")

    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


class _Recorder(KernelOps):
    def __init__(self, ops: CpuOps, exchange: _native.Exchange | None) -> None:
        super().__init__(ops.fallback)
        self._ops = ops
        self.num_ranks, self.exchange = ops.num_ranks, exchange
        self.calls: dict[Result, Call[Any]] = {}

    def call(self, call: Call[Any], sequences: Any = None) -> Value:
        if not (
            all(isinstance(x, Value) for x in call.inputs.values())
            and all(isinstance(x, IndexList) for x in call.indices.values())
        ):
            raise TypeError(f"it gives {call.kernel} a tensor that no op made")
        pacer = call.pacer
        of_rows = IndexList.ROWS, IndexList.ROW_SLOTS
        is_selected = pacer in of_rows if call.indices else pacer.result.is_selected
        result = Result(call.width, is_selected)
        self.calls[result] = call
        return Value(result, 0, call.width)

    def split(self, x: Any, sizes: Sequence[int]) -> list[Any]:
        if sum(sizes) != x.width:
            raise ValueError(f"it splits {x.width} features into {list(sizes)}")
        firsts = accumulate(sizes, initial=x.first)
        return [Value(x.result, first, size) for first, size in zip(firsts, sizes, strict=False)]

    def apply(self, name: str, function: Callable[..., Tensor], *inputs: Any) -> Any:
        samples = [torch.ones(1, x.width, dtype=torch.float32) for x in inputs]
        width = self._ops.apply(name, function, *samples).shape[1]
        return self._in_torch(function, width, {str(index): x for index, x in enumerate(inputs)})
