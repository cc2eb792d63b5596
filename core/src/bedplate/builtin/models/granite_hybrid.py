"""Granite 4 H: Mamba2, attention in a few layers, and perhaps experts beside a shared MLP."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bedplate.builtin.models.balancing import Balanced
from bedplate.builtin.models.llama import (
    LLAMA_DEFAULTS,
    read_spec_without_window,
    with_attention_bias,
    with_defaults,
)
from bedplate.builtin.models.recurrent import (
    list_rates,
    list_taps,
    read_recurrent_layers,
    recurrent_sections,
)
from bedplate.modeling import (
    Attention,
    Decoder,
    DecoderLayer,
    Experts,
    Fields,
    GatedMlp,
    LayerContext,
    Linear,
    WeightList,
)
from bedplate.plugin import (
    AttentionSpec,
    Batch,
    ExpertsSpec,
    Layer,
    Mamba2Spec,
    ModelSpec,
    Section,
    Split,
)

if TYPE_CHECKING:
    from torch import Tensor

_DEFAULTS = LLAMA_DEFAULTS | {"architectures": ["GraniteMoeHybridForCausalLM"]}
# The last is how transformers writes infinity.
_NO_STEP_LIMIT = (None, [0, math.inf], [0, {"__float__": "Infinity"}])


class GraniteHybrid(Balanced, Decoder):
    """A hybrid that also scales its embeddings, its blocks' outputs and its logits."""

    transformers_classes = ("GraniteMoeHybridForCausalLM",)

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        fields = Fields(raw)
        if raw.get("time_step_limit") not in _NO_STEP_LIMIT:
            raise fields.unsupported("time_step_limit")
        spec = read_spec_without_window(
            with_defaults(Fields({**raw, "layer_types": None}), _DEFAULTS)
        )
        first = spec.layers[0]
        assert isinstance(first, AttentionSpec)
        attention = replace(first, scale=fields.number("attention_multiplier", 1))
        kinds = read_recurrent_layers(fields, [True] * len(spec.layers))
        mamba = _read_mamba(fields, spec.hidden_size) if any(kinds) else attention
        rope = spec.rope if fields.text("position_embedding_type", "") == "rope" else None
        experts = _read_experts(fields, spec.intermediate_size)
        return replace(
            with_attention_bias(spec, fields),
            is_standard=cls is GraniteHybrid and bool(rope) and not (experts or any(kinds)),
            intermediate_size=fields.count("shared_intermediate_size", 1024),
            layers=tuple(mamba if is_recurrent else attention for is_recurrent in kinds),
            rope=rope,
            experts=experts,
            embedding_scale=fields.number("embedding_multiplier", 1),
            residual_scale=fields.number("residual_multiplier", 1),
            logits_scale=1 / fields.number("logits_scaling", 1),
            details={
                "conv_bias": fields.flag("mamba_conv_bias", True),
                "mamba_bias": fields.flag("mamba_proj_bias", False),
            },
        )

    @classmethod
    def list_layer_weights(cls, weights: WeightList, model: ModelSpec, index: int) -> None:
        DecoderLayer.list_weights(weights, model)
        if isinstance(spec := model.layers[index], Mamba2Spec):
            _list_mamba(weights, spec, model)
        else:
            Attention.list_weights(weights, model, index)
        _list_shared_mlp(weights, model.hidden_size, model.intermediate_size)
        if model.experts:
            _list_experts(weights, model.experts, model.hidden_size)

    def make_layer(self, layer: LayerContext) -> Layer:
        model, spec = self.config.model, layer.spec
        mixer = Mamba2(layer, spec) if isinstance(spec, Mamba2Spec) else Attention(layer)
        mlp = Experts(layer, shared=GatedMlp(layer)) if model.experts else GatedMlp(layer)
        return DecoderLayer(layer, mixer, mlp)


class Mamba2:
    """The recurrent block: a short convolution, the selective scan, and a gated norm."""

    def __init__(self, layer: LayerContext, spec: Mamba2Spec) -> None:
        model = layer.config.model
        whole = model.whole.layers[layer.index]
        assert isinstance(whole, Mamba2Spec)
        self.ops, self.spec, self.whole_spec = layer.ops, spec, whole
        self.activation, self.norm_eps = model.activation, model.norm_eps
        self.tensor_rank = layer.config.placement.tensor_rank
        self.input = Linear(layer, "recurrent_input")
        self.taps, self.rates = layer.weight("taps"), layer.weight("rates")
        self.norm = layer.weight("recurrent_norm")
        self.output = Linear(layer, "recurrent_output")

    def __call__(self, x: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        ops, spec, heads = self.ops, self.spec, self.spec.num_heads
        keys_size, values_size = spec.num_groups * spec.key_size, heads * spec.value_size
        gate, raw, interval = ops.split(self.input(x), (values_size, spec.conv_size, heads))
        convolved = ops.causal_conv(raw, self.taps, self.activation, batch, layer_cache, spec)
        value, key, query = ops.split(convolved, (values_size, keys_size, keys_size))
        y = ops.selective_scan(query, key, value, interval, self.rates, batch, layer_cache, spec)
        # The norm's mean runs over a whole group of heads, which other ranks may have a part of.
        y = ops.all_gather(ops.gate(y, gate, "silu"))
        y = ops.grouped_rms_norm(y, self.norm, self.norm_eps, self.whole_spec.num_groups)
        y = ops.split(y, [values_size] * (self.whole_spec.num_heads // heads))[self.tensor_rank]
        return self.output(y)


def _read_mamba(fields: Fields, hidden_size: int) -> Mamba2Spec:
    inner = fields.count("mamba_expand", 2) * hidden_size
    heads = fields.divisor("mamba_n_heads", 128, "mamba_expand × hidden_size", inner)
    if fields.raw.get("mamba_d_head") not in (None, "auto", inner // heads):
        raise fields.invalid("mamba_d_head", f"must be {inner // heads} for these sizes")
    return Mamba2Spec(
        num_heads=heads,
        num_groups=fields.divisor("mamba_n_groups", 1, "mamba_n_heads", heads),
        key_size=fields.count("mamba_d_state", 256),
        value_size=inner // heads,
        conv_width=fields.count("mamba_d_conv", 4, least=2),
    )


def _read_experts(fields: Fields, size: int) -> ExpertsSpec | None:
    if not (count := fields.count("num_local_experts", 8, least=0)):
        return None
    top_k = fields.count("num_experts_per_tok", 2, most=count)
    return ExpertsSpec(num_experts=count, top_k=top_k, intermediate_size=size, normalises=True)


def _list_mamba(weights: WeightList, spec: Mamba2Spec, model: ModelSpec) -> None:
    keys, values, heads = recurrent_sections(spec)
    hidden, inner = model.hidden_size, spec.num_heads * spec.value_size
    bias, conv_bias = model.details["mamba_bias"], model.details["conv_bias"]
    inputs = {"mamba.in_proj": inner + spec.conv_size + spec.num_heads}
    split = Split(0, (values, values, keys, keys, heads))
    weights.linear("recurrent_input", inputs, hidden, bias=bias, sharding=split)
    list_taps(weights, spec, "mamba.conv1d", values, keys, keys, bias=conv_bias)
    list_rates(weights, heads, "mamba.A_log", "mamba.dt_bias", "mamba.D")
    weights.tensor(
        "recurrent_norm", "parameter", "mamba.norm.weight", (inner,), sharding="replicated"
    )
    output = {"mamba.out_proj": hidden}
    weights.linear("recurrent_output", output, inner, bias=bias, sharding=Split(1, (values,)))


def _list_shared_mlp(weights: WeightList, hidden: int, size: int) -> None:
    """List an MLP whose gate and up matrices are stored as one."""
    inner = Section(size, noun="features in an MLP")
    gate_up, down = {"shared_mlp.input_linear": 2 * size}, {"shared_mlp.output_linear": hidden}
    weights.linear("gate_up", gate_up, hidden, sharding=Split(0, (inner, inner)))
    weights.linear("down", down, size, sharding=Split(1, (inner,)))


def _list_experts(weights: WeightList, spec: ExpertsSpec, hidden: int) -> None:
    """List experts that are stored already stacked."""
    count, size = spec.num_experts, spec.intermediate_size
    inner = Section(size, noun="features in an MLP")
    stored = "block_sparse_moe.{}.weight".format
    weights.tensor(
        "router", "router", stored("router.layer"), (count, hidden), sharding="replicated"
    )
    shape, split = (count, 2 * size, hidden), Split(1, (inner, inner))
    weights.tensor("experts_gate_up", "stack", stored("input_linear"), shape, sharding=split)
    shape, split = (count, hidden, size), Split(2, (inner,))
    weights.tensor("experts_down", "stack", stored("output_linear"), shape, sharding=split)
