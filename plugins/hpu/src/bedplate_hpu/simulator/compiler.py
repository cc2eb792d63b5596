"""`hpu_backend`, for `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from bedplate_hpu.simulator.card import Card


def register_backend(card: Card) -> None:
    def hpu_backend(
        graph: torch.fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None
    ) -> Callable[..., Any]:
        if card.is_lazy():
            raise RuntimeError("hpu_backend does not work in lazy mode. Set PT_HPU_LAZY_MODE=0.")
        if unknown := sorted(set(options or ()) - {"force_static_compile"}):
            raise AttributeError(f"The stand-in hpu_backend has no option {unknown[0]!r}.")
        if any(isinstance(value, torch.SymInt) for value in inputs):
            return _counting_shapes(card, graph.forward)
        card.simulated.compiles += 1
        return graph.forward

    backend: Any = hpu_backend
    torch._dynamo.register_backend(backend)


def _counting_shapes(card: Card, forward: Callable[..., Any]) -> Callable[..., Any]:
    """One traced graph may serve many shapes, but the card compiles each."""
    compiled: set[Hashable] = set()

    def run(*inputs: Any) -> Any:
        shapes = tuple(getattr(value, "shape", value) for value in inputs)
        if shapes not in compiled:
            compiled.add(shapes)
            card.simulated.compiles += 1
        return forward(*inputs)

    return run
