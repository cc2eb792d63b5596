"""Records one forward pass as a graph of torch calls, and learns what its attention is."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bedplate.plugin import AttentionSpec
from bedplate_transformers.attention import AttentionCall, NotPlainError
from bedplate_transformers.network import Network
from bedplate_transformers.packed import function_name
from bedplate_transformers.program import RotaryTable

_READS_VALUES = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy"}


@dataclass(eq=False)
class Node:
    """One tensor of the pass, and the call that made it. Nodes replace tensors in the arguments.

    Besides torch's functions, `op` may be `given`, `weight`, `constant`, `cos`, `sin` or
    `attention`.
    """

    op: str
    tensor: Tensor
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    func: Callable[..., Any] | None = None
    part: int | None = None
    """Its place among the call's results, if there are several."""
    is_varying: bool = True
    """Whether it depends on the step."""


class Trace(TorchFunctionMode):
    """The graph of a pass over one text. Making it raises if attention is not plain."""

    def __init__(self, network: Network, text: Sequence[int], max_positions: int) -> None:
        super().__init__()
        self.layers: list[AttentionSpec] = []
        self.sinks: list[str] = []
        """The names of the weights that are attention sinks."""
        self.hidden_effect: str | None = None
        """Something that the pass did which the graph does not show."""
        self._network, self._length, self._max_positions = network, len(text), max_positions
        self._nodes: dict[int, Node] = {}
        self._all: list[Node] = []  # These keep their tensors alive, so that no id is reused.
        self._is_paused = False

        given = {
            "token_ids": torch.tensor([text]),
            "positions": torch.arange(len(text))[None],
            "rows": torch.arange(0, len(text), 2),
        }
        for name, tensor in given.items():
            self._add(Node("given", tensor, (name,)))
        with self._watching_rotary_modules(), self:
            logits = network.run_batch(**given, attend=self._attend)
        self.logits = self._node_of(logits)
        if not self.layers:
            raise NotPlainError("it does not use transformers' interface for attention")

    @property
    def attentions(self) -> list[Node]:
        """The results of attention, in the order of the layers."""
        return [node for node in self._all if node.op == "attention"]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result, name = func(*args, **kwargs or {}), function_name(func)
        if self._is_paused:
            return result
        if name == "arange" and len(result) == self._length:
            # In a batch, a token's index is not its position. The effect may show only far in.
            raise NotPlainError("it numbers its tokens by itself")

        inputs: list[Node] = []
        traced_args = self._with_nodes(args, inputs)
        traced_kwargs = {key: self._with_nodes(x, inputs) for key, x in (kwargs or {}).items()}
        is_varying = any(node.is_varying for node in inputs)
        is_in_place = (
            (name.endswith("_") and not name.endswith("__"))
            or name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
            or traced_kwargs.get("inplace")
            or traced_kwargs.get("out")
        )
        if is_varying and (is_in_place or name in _READS_VALUES):
            self.hidden_effect = name
        is_several = isinstance(result, tuple | list)
        for part, tensor in enumerate(result if is_several else [result]):
            # A cast that changes nothing returns its argument.
            if isinstance(tensor, Tensor) and id(tensor) not in self._nodes:
                place = part if is_several else None
                self._add(Node(name, tensor, traced_args, traced_kwargs, func, place, is_varying))
        return result

    def _attend(self, call: AttentionCall) -> Tensor:
        self._is_paused = True
        spec = call.describe(self._length, self._max_positions)
        if call.sinks is not None:
            if (sinks := self._network.weight_of(call.sinks)) is None or call.sinks.ndim != 1:
                raise NotPlainError("it computes its attention sinks")
            self.sinks.append(sinks.spec.name)
        # Only the shape matters here.
        values = call.value.repeat_interleave(spec.num_heads // spec.num_kv_heads, dim=1)
        mixed = values.transpose(1, 2).contiguous()
        inputs = [self._node_of(x) for x in (call.query, call.key, call.value)]
        self._add(Node("attention", mixed, (*inputs, len(self.layers), spec)))
        self.layers.append(spec)
        self._is_paused = False
        return mixed

    @contextmanager
    def _watching_rotary_modules(self) -> Iterator[None]:
        """Take each rotary module's work as one step, since a table will replace it."""
        with ExitStack() as hooks:
            for name, module in self._network.module.named_modules():
                has_weights = next(module.parameters(), None) is not None
                if type(module).__name__.endswith("RotaryEmbedding") and not has_weights:
                    before, after = self._before_rotary, partial(self._after_rotary, name)
                    hooks.enter_context(module.register_forward_pre_hook(before))
                    hooks.enter_context(module.register_forward_hook(after, with_kwargs=True))
            yield

    def _before_rotary(self, *_: object) -> None:
        self._is_paused = True

    def _after_rotary(self, name: str, module: Any, args: Any, kwargs: Any, result: Any) -> None:
        _, *others = inspect.signature(module.forward).bind(*args, **kwargs).arguments.items()
        match others, result:
            case [("position_ids", Tensor() as positions), *rest], (Tensor() as cos, Tensor()) if (
                self._node_of(positions).op == "given"
                and all(value is None or isinstance(value, str) for _, value in rest)
                and cos.shape[:-1] == (1, self._length)
                and all(torch.equal(*x.chunk(2, dim=-1)) for x in result)
            ):
                table = RotaryTable(name, cos.shape[-1], tuple(rest))
                for op, tensor in zip(("cos", "sin"), result, strict=True):
                    self._add(Node(op, tensor, (table,)))
            case _:
                self.hidden_effect = type(module).__name__
        self._is_paused = False

    def _add(self, node: Node) -> None:
        self._nodes[id(node.tensor)] = node
        self._all.append(node)

    def _node_of(self, tensor: Tensor) -> Node:
        if id(tensor) not in self._nodes:
            weight = self._network.weight_of(tensor)
            op, args = ("weight", (weight.spec,)) if weight else ("constant", ())
            self._add(Node(op, tensor, args, is_varying=False))
        return self._nodes[id(tensor)]

    def _with_nodes(self, value: Any, found: list[Node]) -> Any:
        """Replace the tensors in an argument by their nodes, which are also added to `found`."""
        if isinstance(value, Tensor):
            found.append(self._node_of(value))
            return found[-1]
        if isinstance(value, tuple | list):
            parts = [self._with_nodes(each, found) for each in value]
            return parts if isinstance(value, list) else tuple(parts)
        return value
