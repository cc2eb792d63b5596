"""Each op as a call of a kernel. Running op by op and recording share this, and so their bits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from bedplate.plugin import Activation, AttentionSpec, Batch, Ops, Weight
from bedplate_cpu import _native

ValueT = TypeVar("ValueT")


@dataclass(frozen=True, eq=False)
class Call(Generic[ValueT]):
    """A method of `_native.Program`, and its arguments by name, but for `out`."""

    kernel: str
    width: int
    """The features of the result."""
    inputs: Mapping[str, ValueT]
    indices: Mapping[str, ValueT] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)

    @property
    def pacer(self) -> ValueT:
        """The argument that has an entry for each row of the result."""
        return next(iter((self.indices or self.inputs).values()))


class KernelOps(Ops, ABC):
    """Values are tensors or stand-ins for them; here, all that they need is a `shape`."""

    @abstractmethod
    def call(self, call: Call[Any], sequences: Any = None) -> Any:
        """Return the result of the call."""

    def embed(self, ids: Any, table: Weight) -> Any:
        width = table.spec.shape[1]
        return self.call(Call("embed", width, {}, {"ids": ids}, {"table": table.data}))

    def linear(self, x: Any, weight: Weight, bias: Weight | None = None) -> Any:
        constants = {"matrix": weight.data, "bias": None if bias is None else bias.data}
        return self.call(Call("linear", weight.spec.shape[0], {"x": x}, constants=constants))

    def logits(self, x: Any, head: Weight) -> Any:
        return self.linear(x, head)

    def rms_norm(self, x: Any, weight: Weight, eps: float) -> Any:
        return self._normalize(x, (weight.data, None, eps))

    def layer_norm(self, x: Any, weight: Weight, bias: Weight, eps: float) -> Any:
        return self._normalize(x, (weight.data, bias.data, eps))

    def rotary(self, x: Any, positions: Any, table: Weight, head_size: int) -> Any:
        constants = {"table": table.data, "head_size": head_size}
        return self.call(Call("rotary", x.shape[1], {"x": x}, {"positions": positions}, constants))

    def attention(
        self, query: Any, key: Any, value: Any, batch: Batch, layer_cache: int, spec: AttentionSpec
    ) -> Any:
        inputs = {"query": query, "key": key, "value": value}
        constants = {"layer": layer_cache, "scale": spec.scale, "window": spec.sliding_window}
        call = Call("attention", query.shape[1], inputs, constants=constants)
        return self.call(call, batch.attention)

    def activation(self, x: Any, kind: Activation) -> Any:
        return self._activate(x, kind, gated=False)

    def gated_activation(self, x: Any, kind: Activation) -> Any:
        return self._activate(x, kind, gated=True)

    def add(self, x: Any, y: Any) -> Any:
        return self.call(Call("add", x.shape[1], {"x": x, "y": y}))

    def select_rows(self, x: Any, rows: Any) -> Any:
        return self.call(Call("select_rows", x.shape[1], {"x": x}, {"rows": rows}))

    def _normalize(self, x: Any, norm: tuple[Any, Any, float]) -> Any:
        return self.call(Call("normalize", x.shape[1], {"x": x}, constants={"norm": norm}))

    def _activate(self, x: Any, kind: Activation, *, gated: bool) -> Any:
        if kind not in _native.Activation.__members__:
            reference = self.fallback.gated_activation if gated else self.fallback.activation
            return self.apply(kind, lambda part: reference(part, kind), x)
        width = x.shape[1] // 2 if gated else x.shape[1]
        constants = {"activation": _native.Activation[kind], "gated": gated}
        return self.call(Call("activate", width, {"x": x}, constants=constants))
