"""The blocks that layers are made of.

A block takes its weights from a `LayerContext` when it is built, and is called with activations.
Those with several weights have a `list_weights`, for checkpoints that use Llama's names.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from bedplate.modeling.canonical import attention_output_split, mlp_split, qkv_split
from bedplate.modeling.rope import rotary_table_name
from bedplate.modeling.weights import WeightList
from bedplate.plugin import (
    AttentionSpec,
    Batch,
    Layer,
    Model,
    ModelError,
    ModelSpec,
    Ops,
    Section,
    Split,
    Weight,
)
from bedplate.plugin.errors import suggest

if TYPE_CHECKING:
    from torch import Tensor


class LayerContext:
    """What one layer is built from: the ops, its spec and its loaded weights.

    A block should keep what it needs, and not the context: a compiler can then use one graph for
    all layers.
    """

    def __init__(self, model: Model, index: int) -> None:
        self.ops: Ops = model.ops
        self.config = model.config
        """On one of several ranks, it describes only that rank's shard."""
        self.spec = model.config.model.layers[index]
        self.index = model.config.layer_range[index]
        """The layer's number in the whole model, also on a pipeline's later stages."""
        table = rotary_table_name(model.config.model, self.spec)
        self.rotary_table = model.weights.get(table) if table else None
        """The table for `Ops.rotary`, which layers share. None in a layer without RoPE."""
        self._owner = type(model).__name__
        prefix = f"layers.{index}."
        self._weights = {
            name.removeprefix(prefix): weight
            for name, weight in model.weights.items()
            if name.startswith(prefix)
        }
        self._taken: set[str] = set()

    def weight(self, name: str) -> Weight:
        """Return a weight by its name within the layer. Raise `ModelError` if it is not listed."""
        if name not in self._weights:
            raise ModelError(
                f"{self._owner} builds layer {self.index} with the weight {name!r}, which it does "
                f"not list. {suggest(name, self._weights.keys() - self._taken)}"
            )
        self._taken.add(name)
        return self._weights[name]

    def bias(self, name: str) -> Weight | None:
        """Return the bias of the weight of this name, if it has one."""
        return self.weight(f"{name}_bias") if f"{name}_bias" in self._weights else None

    def build(self, make_layer: Callable[[LayerContext], Layer]) -> Layer:
        """Return `make_layer(self)`. Raise `ModelError` if that leaves a weight unused."""
        layer = make_layer(self)
        if unused := [name for name in self._weights if name not in self._taken]:
            raise ModelError(
                f"{self._owner} lists the weight {unused[0]!r} for layer {self.index}, but no "
                "block takes it. Correct its name, use it, or leave it out."
            )
        return layer


class Linear:
    """A matrix, and its bias if one is listed."""

    def __init__(self, layer: LayerContext, name: str) -> None:
        self._ops, self._weight, self._bias = layer.ops, layer.weight(name), layer.bias(name)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.linear(x, self._weight, self._bias)


class RmsNorm:
    """An RMS norm. Its `eps` defaults to the model's."""

    def __init__(self, layer: LayerContext, name: str, *, eps: float | None = None) -> None:
        self._ops, self._weight, self._bias = layer.ops, layer.weight(name), layer.bias(name)
        self._eps = layer.config.model.norm_eps if eps is None else eps

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(self._ops, x, self._weight, self._bias, self._eps)


def rms_norm(ops: Ops, x: Tensor, weight: Weight, bias: Weight | None, eps: float) -> Tensor:
    # A norm that is stored less 1 is a parameter, so that the sum stays in float32.
    if weight.spec.role == "parameter":
        normed = ops.grouped_rms_norm(x, weight, eps, 1)
    else:
        normed = ops.rms_norm(x, weight, eps)
    return normed if bias is None else ops.add_bias(normed, bias)


class LayerNorm:
    """A layer norm, with its bias."""

    def __init__(self, layer: LayerContext, name: str) -> None:
        self._ops, self._eps = layer.ops, layer.config.model.norm_eps
        self._weight, self._bias = layer.weight(name), layer.weight(f"{name}_bias")

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.layer_norm(x, self._weight, self._bias, self._eps)


class Attention:
    """Causal grouped-query attention, with RoPE if the layer has it.

    The model's spec says whether it has biases, and norms on its heads.
    """

    @staticmethod
    def list_weights(weights: WeightList, model: ModelSpec, index: int) -> None:
        """List `qkv`, `attention_output`, and any `q_norm`, `k_norm` and `sinks`."""
        spec, hidden = model.layers[index], model.hidden_size
        assert isinstance(spec, AttentionSpec)
        query, kv = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size
        qkv = {"self_attn.q_proj": query, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        weights.linear("qkv", qkv, hidden, bias=model.qkv_bias, sharding=qkv_split(spec))
        if model.head_norms:
            weights.norm("q_norm", "self_attn.q_norm", spec.head_size)
            weights.norm("k_norm", "self_attn.k_norm", spec.head_size)
        if spec.has_sinks:
            by_heads = Split(0, (Section(spec.num_heads, noun="attention heads"),))
            shape = (spec.num_heads,)
            weights.tensor("sinks", "parameter", "self_attn.sinks", shape, sharding=by_heads)
        output, split = {"self_attn.o_proj": hidden}, attention_output_split(spec.num_heads, query)
        weights.linear("attention_output", output, query, bias=model.output_bias, sharding=split)

    def __init__(self, layer: LayerContext) -> None:
        spec, head_norms = layer.spec, layer.config.model.head_norms
        assert isinstance(spec, AttentionSpec)
        self.ops, self.spec, self.rotary_table = layer.ops, spec, layer.rotary_table
        heads = spec.num_heads, spec.num_kv_heads, spec.num_kv_heads
        self.sizes = tuple(count * spec.head_size for count in heads)
        """How many features the query, the key and the value have."""
        self.qkv = Linear(layer, "qkv")
        self.q_norm = RmsNorm(layer, "q_norm") if head_norms else None
        self.k_norm = RmsNorm(layer, "k_norm") if head_norms else None
        self.sinks = layer.weight("sinks") if spec.has_sinks else None
        self.output = Linear(layer, "attention_output")

    def __call__(self, x: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        query, key, value = self.ops.split(self.qkv(x), self.sizes)
        return self.output(self.attend(query, key, value, batch, layer_cache))

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, batch: Batch, layer_cache: Any
    ) -> Tensor:
        """Do all that lies between the two projections: the norms, RoPE and attention itself."""
        ops, spec = self.ops, self.spec
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
        if self.rotary_table is not None:
            query, key = ops.rotate_heads((query, key), batch, self.rotary_table, spec.head_size)
        if self.sinks is not None:
            return ops.sink_attention(query, key, value, self.sinks, batch, layer_cache, spec)
        return ops.attention(query, key, value, batch, layer_cache, spec)


class GatedMlp:
    """`down(activation(gate(x)) * up(x))`, with the gate and up matrices fused."""

    @staticmethod
    def list_weights(
        weights: WeightList,
        model: ModelSpec,
        *,
        module: str = "mlp",
        size: int | None = None,
    ) -> None:
        """List `gate_up` and `down`. `size` defaults to the model's `intermediate_size`."""
        hidden, size, bias = model.hidden_size, size or model.intermediate_size, model.mlp_bias
        gate_up = {f"{module}.gate_proj": size, f"{module}.up_proj": size}
        down = {f"{module}.down_proj": hidden}
        weights.linear("gate_up", gate_up, hidden, bias=bias, sharding=mlp_split(0, size, size))
        weights.linear("down", down, size, bias=bias, sharding=mlp_split(1, size))

    def __init__(self, layer: LayerContext) -> None:
        self._ops, self._activation = layer.ops, layer.config.model.activation
        self._gate_up, self._down = Linear(layer, "gate_up"), Linear(layer, "down")

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._ops.gated_activation(self._gate_up(x), self._activation))


class Experts:
    """A mixture of gated MLPs, as `ModelSpec.experts` describes. Every token also uses `shared`."""

    @staticmethod
    def list_weights(weights: WeightList, model: ModelSpec) -> None:
        """List `router`, `experts_gate_up` and `experts_down`, for experts stored one by one."""
        assert model.experts
        count, size = model.experts.num_experts, model.experts.intermediate_size
        hidden = model.hidden_size

        def stored(parts: Sequence[str], *shape: int) -> dict[str, tuple[int, ...]]:
            names = (f"mlp.experts.{n}.{part}.weight" for n in range(count) for part in parts)
            return dict.fromkeys(names, shape)

        gate_up = stored(["gate_proj", "up_proj"], size, hidden)
        down = stored(["down_proj"], hidden, size)
        by_outputs, by_inputs = mlp_split(1, size, size), mlp_split(2, size)
        weights.tensor(
            "router", "router", "mlp.gate.weight", (count, hidden), sharding="replicated"
        )
        weights.fused(
            "experts_gate_up", "stack", gate_up, (count, 2 * size, hidden), sharding=by_outputs
        )
        weights.fused("experts_down", "stack", down, (count, hidden, size), sharding=by_inputs)

    def __init__(
        self, layer: LayerContext, *, shared: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        model = layer.config.model
        assert model.experts
        self._ops, self._spec, self._activation = layer.ops, model.experts, model.activation
        self._router, self._router_bias = layer.weight("router"), layer.bias("router")
        self._gate_up, self._down = layer.weight("experts_gate_up"), layer.weight("experts_down")
        self._shared = shared

    def __call__(self, x: Tensor) -> Tensor:
        ops, spec = self._ops, self._spec
        routing = ops.route(x, self._router, self._router_bias, spec)
        y = ops.experts(x, routing, self._gate_up, self._down, self._activation, spec)
        return y if self._shared is None else ops.add(y, self._shared(x))
