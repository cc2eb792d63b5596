"""Turns a stand-in's arithmetic into torch ops, which the device can launch and capture."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ParamSpec, TypeVar

from bedplate_testing.simulation.traffic import self_counting

P = ParamSpec("P")
R = TypeVar("R")


def define_kernel(
    namespace: str,
    compute: Callable[P, R],
    *,
    predict: Callable[P, R] | None = None,
    writes: Sequence[str] = (),
    name: str | None = None,
    counts_bytes: bool = False,
) -> Callable[P, R]:
    """Return an op that runs `compute` on host views of its arguments, which must be annotated.

    `writes` names the arguments that it changes. If it returns tensors, `predict` returns empty
    ones like them, for when nothing is launched. `name`, with any overload after a dot, is for an
    op that callers find in `torch.ops`. With `counts_bytes`, `compute` adds to `moved_bytes`.
    """
    import torch

    name = name or f"stand_in_{compute.__name__.lstrip('_')}"
    library = _library(namespace)
    library.define(name + torch.library.infer_schema(compute, mutates_args=writes))
    library.impl(name, predict or (lambda *args, **kwargs: None), "Meta")
    library.impl(name, compute, "CPU")
    packet, _, overload = name.partition(".")
    if counts_bytes:
        self_counting.add(f"{namespace}::{packet}")
    op: Callable[P, R] = getattr(
        getattr(getattr(torch.ops, namespace), packet), overload or "default"
    )
    return op


def require(condition: bool, problem: str) -> None:
    """Refuse a call as a vendor's kernel does."""
    if not condition:
        raise RuntimeError(problem)


@cache
def _library(namespace: str) -> Any:
    """A library takes its kernels back when it dies, so each is kept."""
    import torch

    return torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]
