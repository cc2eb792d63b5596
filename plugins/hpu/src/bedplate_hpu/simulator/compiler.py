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
        _miscompile_l2_norms(graph)
        return _as_recipe(card, graph)

    backend: Any = hpu_backend
    torch._dynamo.register_backend(backend)


def _as_recipe(card: Card, graph: torch.fx.GraphModule) -> Callable[..., Any]:
    """One traced graph may serve many shapes, but the card compiles each."""
    device, copied = card.simulated, _copied_inputs(graph)
    compiled: set[Hashable] = set()

    def run(*inputs: Any) -> Any:
        shapes = tuple(getattr(value, "shape", value) for value in inputs)
        if shapes not in compiled:
            compiled.add(shapes)
            device.compiles += 1
        with device.one_launch(), card.using_workspace():
            size_bytes = sum(inputs[index].nbytes for index in copied)
            copies = device.reserve(size_bytes)
            # There and back.
            device.traffic.moved_bytes += 4 * size_bytes * device.launching
            results = graph.forward(*inputs)
            del copies
        return results

    return run


def _copied_inputs(graph: torch.fx.GraphModule) -> list[int]:
    """Return the inputs that are read and then written. The backend writes to a copy of those."""
    copied = []
    for index, node in enumerate(graph.graph.find_nodes(op="placeholder")):
        users = [user for user in sorted(node.users) if _name_of(user) not in ("size", "getattr")]
        if any(_name_of(user).endswith("_") and user.args[0] is node for user in users[1:]):
            copied.append(index)
    return copied


def _miscompile_l2_norms(graph: torch.fx.GraphModule) -> None:
    """The real backend gets `rsqrt(sum(...) + eps)` wrong in a prompt. This one, in any graph."""
    for node in graph.graph.nodes:
        chain = [node]
        while len(chain) < 3 and chain[-1].all_input_nodes:
            chain.append(chain[-1].all_input_nodes[0])
        if list(map(_name_of, chain)) == ["rsqrt", "add", "sum"]:
            node.op, node.target = "call_function", torch.ones_like
    graph.recompile()


def _name_of(node: torch.fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))
