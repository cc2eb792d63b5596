"""Translates a traced pass into a `Program`, if every part of it is one of the device's ops.

Ops take `[tokens, features]`, while a model reshapes its tensors freely. So each tensor is followed
with a map of where its elements lie in some op's result. A view moves that map as it would move the
values, and each op checks that its inputs lie as it needs.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bedplate.plugin import Activation, WeightRole
from bedplate_transformers.program import Given, Instruction, Program, Result, RotaryTable
from bedplate_transformers.tracing import Node, Trace

_VIEWS = {
    *("view", "reshape", "transpose", "permute", "contiguous", "clone", "flatten", "unflatten"),
    *("squeeze", "unsqueeze", "chunk", "split", "unbind", "narrow", "__getitem__"),
}
_PRODUCTS = ("mul", "__mul__", "__rmul__")
_SUMS = ("add", "__add__", "__radd__")


class NoOpError(Exception):
    """A part of the pass has no counterpart among the ops. The message names it."""


@dataclass(frozen=True)
class _Placed:
    """Where a tensor's elements are, in a value of `[rows, width]`."""

    value: Result | tuple[str, RotaryTable]
    rows: int
    width: int
    places: Tensor
    """Shaped as the tensor: `row * width + feature`."""


def lower(trace: Trace) -> tuple[Program, dict[str, WeightRole]]:
    """Return the program, and the roles of the vectors that it reads. Raise `NoOpError`."""
    if trace.hidden_effect or trace.sinks:
        raise NoOpError(trace.hidden_effect or "attention sinks")
    lowering = _Lowering()
    # Taking the layers in order keeps the recursion shallow.
    for node in trace.attentions:
        lowering.place(node)
    logits = lowering.in_order(trace.logits)
    is_last = logits.value == Result(len(lowering.instructions) - 1)
    _require(is_last and lowering.has_selected, trace.logits)
    return Program(tuple(lowering.instructions), tuple(lowering.tables)), lowering.roles


def _require(condition: object, node: Node) -> None:
    if not condition:
        raise NoOpError(node.op)


def _operands(node: Any, *ops: str) -> list[tuple[Any, Any]]:
    """Return both orders of a commutative call's operands, or none if it is another call."""
    if isinstance(node, Node) and node.op in ops and len(node.args) == 2 and not node.kwargs:
        return [(node.args[0], node.args[1]), (node.args[1], node.args[0])]
    return []


def _joined(node: Node) -> list[Node]:
    """Return what a call joins along the last axis, if it does."""
    if node.op != "cat":
        return []
    axis = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
    return list(node.args[0]) if axis in (-1, node.tensor.ndim - 1) else []


def _activation_of(node: Any) -> Activation | None:
    match node:
        case Node(op="silu" | "relu" as op):
            return "silu" if op == "silu" else "relu"
        case Node(op="gelu", args=[_]):
            return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu"
    return None


def _rms_normed(node: Any) -> tuple[Node, float] | None:
    """Return `x` and `eps`, if this is `x * rsqrt(mean(x ** 2) + eps)` over the last axis."""
    for x, factor in _operands(node, *_PRODUCTS):
        is_root = isinstance(factor, Node) and factor.op == "rsqrt"
        for mean, eps in _operands(factor.args[0], *_SUMS) if is_root else ():
            match mean, eps:
                case Node(op="mean", args=[Node(op="pow", args=[base, 2]), *axis]), float():
                    is_last = (axis[0] if axis else mean.kwargs.get("dim")) == -1
                    if base is x and is_last and mean.tensor.ndim == x.tensor.ndim:
                        return x, eps
    return None


class _Lowering:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.tables: dict[RotaryTable, None] = {}
        self.roles: dict[str, WeightRole] = {}
        self.has_selected = False
        self._placed: dict[Node, _Placed] = {}

    def place(self, node: Any) -> _Placed:
        """Emit what computes a tensor, unless that is done, and say where its elements are."""
        if not isinstance(node, Node):
            raise NoOpError("arithmetic with a constant")
        if node not in self._placed:
            _require(node.tensor.dtype == torch.float32, node)
            self._placed[node] = self._translate(node)
        return self._placed[node]

    def in_order(self, node: Node) -> _Placed:
        """Return a tensor as a whole value, whose rows are its last axis."""
        x = self._whole(self.place(node), node)
        _require(x.places.shape[-1] == x.width and _is_counting(x.places), node)
        return x

    def _translate(self, node: Node) -> _Placed:
        match node.op, node.args:
            case "cos" | "sin", [table]:
                return _fresh((node.op, table), node.tensor.shape[1], node)
            case "embedding", [Node(op="given", args=[ids]), Node(op="weight", args=[spec])]:
                _require(spec.role != "tensor" and node.kwargs.get("max_norm") is None, node)
                result = self._emit("embed", Given("batch", ids), Given("weight", spec.name))
                return _fresh(result, node.tensor.shape[1], node)
            case "linear", [x, Node(op="weight", args=[spec]), *bias] if not node.kwargs:
                return self._linear(node, self.in_order(x), spec, bias[0] if bias else None)
            case "attention", [*inputs, layer, spec]:
                return self._attention(node, inputs, layer, spec)
            case "layer_norm", [x, [size]]:
                normed, eps = self._in_runs(self.place(x), node), node.kwargs["eps"]
                _require(normed.width == size, node)
                weight = self._vector(node.kwargs["weight"], "norm", node)
                shift = self._vector(node.kwargs["bias"], "bias", node)
                return self._apply("layer_norm", normed, weight, shift, eps)
            case "__getitem__", [x, [first, Node(op="given", args=["rows"]), *rest]]:
                _require(all(each == slice(None) for each in (first, *rest)), node)
                result = self._emit("select_rows", self.in_order(x).value, Given("batch", "rows"))
                self.has_selected = True
                return _fresh(result, node.tensor.shape[1], node)
            case "div" | "__truediv__", [x, int() | float() as divisor] if not node.kwargs:
                return self._apply("scale", self._whole(self.place(x), node), 1 / divisor)
            case op, [x, *rest] if op in _VIEWS and node.func:
                _require(not _has_node([*rest, *node.kwargs.values()]), node)
                viewed = self.place(x)
                places = node.func(viewed.places, *rest, **node.kwargs)
                return replace(viewed, places=places if node.part is None else places[node.part])
        if kind := _activation_of(node):
            return self._apply("activation", self._whole(self.place(node.args[0]), node), kind)
        if rotated := self._rotary(node):
            return rotated
        if _operands(node, *_SUMS):
            x, y = self._alike(node, *node.args)
            return self._apply("add", x, y.value)
        return self._product(node)

    def _product(self, node: Node) -> _Placed:
        for first, second in _operands(node, *_PRODUCTS):
            if isinstance(second, int | float):
                return self._apply("scale", self._whole(self.place(first), node), second)
            if normed := _rms_normed(first):
                x = self._in_runs(self.place(normed[0]), node)
                return self._apply("rms_norm", x, self._vector(second, "norm", node), normed[1])
            if kind := _activation_of(first):
                gate, x = self._alike(node, first.args[0], second)
                return self._apply("gate", x, gate.value, kind)
        raise NoOpError(node.op)

    def _linear(self, node: Node, x: _Placed, spec: Any, bias: Node | None) -> _Placed:
        weight = Given("weight", spec.name)
        if spec.role == "head" and bias is None:
            return _fresh(self._emit("logits", x.value, weight), x.rows, node)
        _require(spec.role == "linear", node)
        added = None if bias is None else self._vector(bias, "bias", node)
        return _fresh(self._emit("linear", x.value, weight, added), x.rows, node)

    def _attention(self, node: Node, inputs: list[Node], layer: int, spec: Any) -> _Placed:
        parts = [self._whole(self.place(each), node) for each in inputs]
        for x in parts:
            is_full = x.places.shape[2:] == (x.rows, spec.head_size)
            _require(is_full and _is_counting(x.places.transpose(1, 2)), node)
        context = Given("batch"), Given("cache", layer), spec
        result = self._emit("attention", *(x.value for x in parts), *context)
        return _fresh(result, parts[0].rows, node)

    def _rotary(self, node: Node) -> _Placed | None:
        """Emit `x * cos + rotate_half(x) * sin`, perhaps joined to the rest of each head."""
        total, *kept = _joined(node) or [node]
        matches = (
            (x, cos, sin, halves)
            for straight, crossed in _operands(total, *_SUMS)
            for x, cos in _operands(straight, *_PRODUCTS)
            for swapped, sin in _operands(crossed, *_PRODUCTS)
            if isinstance(swapped, Node) and len(halves := _joined(swapped)) == 2
            if halves[0].op in ("neg", "__neg__") and _is_view_of(cos, "cos")
        )
        if (match := next(matches, None)) is None:
            return None
        x, cos, sin = map(self.place, match[:3])
        upper, lower = self.place(match[3][0].args[0]), self.place(match[3][1])
        rest = [self.place(each) for each in kept]
        assert isinstance(cos.value, tuple)
        table = cos.value[1]

        angles = x.places // x.width * table.size + torch.arange(x.places.shape[-1])
        _require(
            sin.value == ("sin", table)
            and x.places.shape[-1] == table.size
            and all(torch.equal(each.places.expand_as(angles), angles) for each in (cos, sin))
            and all(each.value == x.value for each in (upper, lower, *rest))
            and lower.places.shape == upper.places.shape
            and torch.equal(torch.cat([lower.places, upper.places], dim=-1), x.places),
            node,
        )
        places = torch.cat([each.places for each in (x, *rest)], dim=-1)
        heads = self._in_runs(replace(x, places=places), node)
        self.tables[table] = None
        given = Given("batch", "positions"), Given("weight", table.name)
        return self._apply("rotary", heads, *given, places.shape[-1])

    def _whole(self, x: _Placed, node: Node) -> _Placed:
        """Return a tensor as all of a value, splitting off its features if it has only some."""
        features = x.places % x.width
        first, end = int(features.min()), int(features.max()) + 1
        places = x.places // x.width * (end - first) + features - first
        is_complete = places.numel() == x.rows * (end - first)
        is_each_once = is_complete and _is_counting(places.flatten().sort().values)
        _require(isinstance(x.value, Result) and is_each_once, node)
        if end - first == x.width:
            return x
        sizes = tuple(filter(None, (first, end - first, x.width - end)))
        parts = self._emit("split", x.value, sizes)
        return _Placed(replace(parts, part=1 if first else 0), x.rows, end - first, places)

    def _in_runs(self, x: _Placed, node: Node) -> _Placed:
        """Return a tensor as a whole value, of whose features its last axis has aligned runs."""
        x, size = self._whole(x, node), x.places.shape[-1]
        runs = x.places[..., :1] // size * size + torch.arange(size)
        _require(x.width % size == 0 and torch.equal(x.places, runs), node)
        return x

    def _alike(self, node: Node, first: Any, second: Any) -> tuple[_Placed, _Placed]:
        """Return two tensors as whole values, whose elements lie in the same places."""
        x, y = self._whole(self.place(first), node), self._whole(self.place(second), node)
        _require((x.rows, x.width) == (y.rows, y.width) and torch.equal(x.places, y.places), node)
        return x, y

    def _vector(self, vector: Any, role: WeightRole, node: Node) -> Given:
        """Return the weight that has an entry for each feature of `node`, and give it a role."""
        _require(isinstance(vector, Node) and vector.op == "weight", node)
        (spec,) = vector.args
        is_free = self.roles.setdefault(spec.name, role) == role
        _require(is_free and spec.shape == node.tensor.shape[-1:], node)
        return Given("weight", spec.name)

    def _apply(self, op: str, x: _Placed, *arguments: Any) -> _Placed:
        """Emit an op whose result lies as its first argument does."""
        return replace(x, value=self._emit(op, x.value, *arguments))

    def _emit(self, op: str, *arguments: Any) -> Result:
        self.instructions.append(Instruction(op, arguments))
        return Result(len(self.instructions) - 1)


def _fresh(value: Result | tuple[str, RotaryTable], rows: int, node: Node) -> _Placed:
    """Return the places of a tensor that is a whole value, in order."""
    count = node.tensor.numel()
    return _Placed(value, rows, count // rows, torch.arange(count).view(node.tensor.shape))


def _is_counting(places: Tensor) -> bool:
    return torch.equal(places.flatten(), torch.arange(places.numel()))


def _is_view_of(node: Any, op: str) -> bool:
    while isinstance(node, Node) and node.op in _VIEWS:
        node = node.args[0]
    return isinstance(node, Node) and node.op == op


def _has_node(value: Any) -> bool:
    return (
        any(map(_has_node, value)) if isinstance(value, tuple | list) else isinstance(value, Node)
    )
