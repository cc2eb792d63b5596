"""`torch.compile` for the parts of a pass: one trace serves many shapes, and each has a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from bedplate_hpu.options import HpuOptions

P = ParamSpec("P")
R = TypeVar("R")


class Eager:
    """Runs functions as they are."""

    def __call__(self, function: Callable[P, R], *, may_break: bool = False) -> Callable[P, R]:
        return function

    def mark(self, tensors: Iterable[Tensor | None], axes: int = 1) -> None:
        """Say that the first axes of these tensors differ from bucket to bucket."""


class Compiler(Eager):
    """Its graphs take weights and caches as inputs, so they outlast both."""

    def __init__(self, options: HpuOptions) -> None:
        self._full_graph = options.full_graph
        self._compiled: dict[object, Any] = {}
        self._codes: list[CodeType] = []

    def __call__(self, function: Callable[P, R], *, may_break: bool = False) -> Callable[P, R]:
        if function not in self._compiled:
            # Dynamo keeps and counts graphs by code object, so a copy keeps ours apart.
            self._codes.append(function.__code__.replace())
            self._compiled[function] = torch.compile(
                FunctionType(self._codes[-1], function.__globals__),
                backend="hpu_backend",
                # Left to find the varying axes by itself, it would trace again while serving.
                dynamic=False,
                fullgraph=self._full_graph and not may_break,
                options={"force_static_compile": True},
            )
        compiled: Callable[P, R] = self._compiled[function]
        return compiled

    def mark(self, tensors: Iterable[Tensor | None], axes: int = 1) -> None:
        for tensor in tensors:
            if tensor is not None:
                torch._dynamo.maybe_mark_dynamic(tensor, list(range(axes)))

    def expect(self, num_buckets: int) -> None:
        # A recurrent layer has a trace for each length of prompt. Dynamo's default is 8 in all.
        limit, dynamo = 1 + 5 * num_buckets, torch._dynamo.config
        dynamo.cache_size_limit = max(dynamo.cache_size_limit, limit)
        dynamo.accumulated_cache_size_limit = max(dynamo.accumulated_cache_size_limit, 8 * limit)

    def close(self) -> None:
        for code in self._codes:
            torch._dynamo.eval_frame.remove_from_cache(code)
