"""Weight specs for the kinds of module that checkpoints are made of."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from bedplate.plugin import (
    AttentionSpec,
    LayerSpec,
    ModelSpec,
    RecurrentSpec,
    Weight,
    WeightRole,
    WeightSource,
    WeightSpec,
)

if TYPE_CHECKING:
    from torch import Tensor

STORED_HEAD = "lm_head.weight"


def copied(name: str, role: WeightRole, stored_name: str, *shape: int) -> WeightSpec:
    """A weight that is one tensor of the checkpoint, as it is."""
    source = WeightSource(name=stored_name, shape=shape)
    return WeightSpec(name=name, role=role, shape=shape, sources=(source,))


def linear_specs(
    name: str, outputs: Mapping[str, int], inputs: int, *, bias: bool, transposed: bool = False
) -> Iterator[WeightSpec]:
    """One linear layer, fused from the stored modules that `outputs` names and sizes."""
    total = sum(outputs.values())
    matrices = tuple(
        WeightSource(
            name=f"{module}.weight",
            shape=(inputs, size) if transposed else (size, inputs),
            transposed=transposed,
        )
        for module, size in outputs.items()
    )
    yield WeightSpec(name=name, role="linear", shape=(total, inputs), sources=matrices)
    if bias:
        biases = tuple(
            WeightSource(name=f"{module}.bias", shape=(size,)) for module, size in outputs.items()
        )
        yield WeightSpec(name=f"{name}_bias", role="bias", shape=(total,), sources=biases)


def norm_specs(name: str, module: str, size: int, *, bias: bool = False) -> Iterator[WeightSpec]:
    yield copied(name, "norm", f"{module}.weight", size)
    if bias:
        yield copied(f"{name}_bias", "bias", f"{module}.bias", size)


def vocabulary_specs(spec: ModelSpec, stored_embedding: str) -> Iterator[WeightSpec]:
    """The head and, unless the head serves as both, the embedding."""
    shape = (spec.vocab_size, spec.hidden_size)
    if spec.tied_embeddings:
        yield copied("head", "head", stored_embedding, *shape)
    else:
        yield copied("embedding", "embedding", stored_embedding, *shape)
        yield copied("head", "head", STORED_HEAD, *shape)


SpecT = TypeVar("SpecT", bound=LayerSpec)


class LayerWeights:
    """Its methods take names within the layer: first ours, then the checkpoint's.

    They read `qkv_bias`, `output_bias`, `mlp_bias` and `head_norms` in the model's `details`.
    """

    def __init__(self, model: ModelSpec, index: int) -> None:
        self.model, self.index = model, index
        self.spec = model.layers[index]
        self._ours, self._stored = f"layers.{index}.", f"model.layers.{index}."

    def has(self, detail: str) -> bool:
        return bool(self.model.details.get(detail))

    def spec_as(self, kind: type[SpecT]) -> SpecT:
        assert isinstance(self.spec, kind)
        return self.spec

    def copied(self, name: str, role: WeightRole, tensor: str, *shape: int) -> WeightSpec:
        return copied(self._ours + name, role, self._stored + tensor, *shape)

    def made(
        self,
        name: str,
        role: WeightRole,
        shape: tuple[int, ...],
        tensors: Mapping[str, tuple[int, ...]],
        arrange: Callable[[Tensor], Tensor] | None = None,
    ) -> WeightSpec:
        sources = tuple(WeightSource(name=self._stored + n, shape=s) for n, s in tensors.items())
        return WeightSpec(
            name=self._ours + name, role=role, shape=shape, sources=sources, arrange=arrange
        )

    def norm(self, name: str, module: str, size: int) -> Iterator[WeightSpec]:
        return norm_specs(self._ours + name, self._stored + module, size)

    def linear(
        self, name: str, modules: Mapping[str, int], inputs: int, *, bias: bool = False
    ) -> Iterator[WeightSpec]:
        outputs = {self._stored + module: size for module, size in modules.items()}
        return linear_specs(self._ours + name, outputs, inputs, bias=bias)

    def attention(self, *, is_gated: bool = False) -> Iterator[WeightSpec]:
        spec, hidden = self.spec_as(AttentionSpec), self.model.hidden_size
        query, kv = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size
        sizes = {"q": query * (1 + is_gated), "k": kv, "v": kv}
        modules = {f"self_attn.{letter}_proj": size for letter, size in sizes.items()}
        yield from self.linear("qkv", modules, hidden, bias=self.has("qkv_bias"))
        if self.has("head_norms"):
            yield from self.norm("q_norm", "self_attn.q_norm", spec.head_size)
            yield from self.norm("k_norm", "self_attn.k_norm", spec.head_size)
        yield from self.attention_output(query)

    def attention_output(self, inputs: int) -> Iterator[WeightSpec]:
        modules = {"self_attn.o_proj": self.model.hidden_size}
        return self.linear("attention_output", modules, inputs, bias=self.has("output_bias"))

    def mlp(self, module: str, inner: int) -> Iterator[WeightSpec]:
        hidden, bias = self.model.hidden_size, self.has("mlp_bias")
        gate_up = {f"{module}.gate_proj": inner, f"{module}.up_proj": inner}
        yield from self.linear("gate_up", gate_up, hidden, bias=bias)
        yield from self.linear("down", {f"{module}.down_proj": hidden}, inner, bias=bias)

    def experts(self) -> Iterator[WeightSpec]:
        """Those that are stored one by one."""
        assert self.model.experts
        count, inner = self.model.experts.num_experts, self.model.experts.intermediate_size
        hidden = self.model.hidden_size

        def stack(name: str, parts: Sequence[str], outputs: int, inputs: int) -> WeightSpec:
            names = (f"mlp.experts.{n}.{part}_proj.weight" for n in range(count) for part in parts)
            shape = (count, len(parts) * outputs, inputs)
            return self.made(name, "stack", shape, dict.fromkeys(names, (outputs, inputs)))

        yield self.copied("router", "router", "mlp.gate.weight", count, hidden)
        yield stack("experts_gate_up", ("gate", "up"), inner, hidden)
        yield stack("experts_down", ("down",), hidden, inner)

    def recurrence(
        self, module: str, rates: Sequence[str], *, conv_bias: bool
    ) -> Iterator[WeightSpec]:
        spec = self.spec_as(RecurrentSpec)
        size, width = spec.conv_size, spec.conv_width
        conv: dict[str, tuple[int, ...]] = {f"{module}.conv1d.weight": (size, 1, width)}
        if conv_bias:
            conv[f"{module}.conv1d.bias"] = (size,)

        def as_taps(values: Tensor) -> Tensor:
            values = values.flatten()
            taps = values.new_zeros(width + 1, size)
            taps[:width] = values[: size * width].view(size, width).T
            if conv_bias:
                taps[width] = values[size * width :]
            return taps

        yield self.made("taps", "parameter", (width + 1, size), conv, as_taps)
        rows = dict.fromkeys((f"{module}.{name}" for name in rates), (spec.num_heads,))
        yield self.made("rates", "parameter", (len(rates), spec.num_heads), rows)


def attention_spec(spec: ModelSpec, index: int) -> AttentionSpec:
    layer = spec.layers[index]
    assert isinstance(layer, AttentionSpec)
    return layer


def layer_weights(weights: Mapping[str, Weight], index: int) -> dict[str, Weight]:
    """Return one layer's weights, by their names within it."""
    prefix = f"layers.{index}."
    return {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}
