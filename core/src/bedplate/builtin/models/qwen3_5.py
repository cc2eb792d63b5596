"""Qwen3.5's text model: gated delta nets, and gated attention in every few layers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from bedplate.builtin.models.balancing import Balanced
from bedplate.builtin.models.llama import (
    read_spec_without_window,
    with_attention_bias,
    with_defaults,
)
from bedplate.builtin.models.qwen3_vl import read_rope_sections
from bedplate.builtin.models.recurrent import (
    list_rates,
    list_taps,
    read_recurrent_layers,
    recurrent_sections,
)
from bedplate.builtin.models.stored import as_part_of, text_fields, text_name, with_one_added
from bedplate.modeling import (
    Attention,
    Decoder,
    DecoderLayer,
    Fields,
    GatedMlp,
    LayerContext,
    Linear,
    RmsNorm,
    WeightList,
)
from bedplate.plugin import (
    AttentionSpec,
    Batch,
    Config,
    GatedDeltaSpec,
    ImageSpec,
    Layer,
    ModelSpec,
    Section,
    Split,
    WeightSpec,
)

if TYPE_CHECKING:
    from torch import Tensor

# transformers' values for the keys that a config leaves out.
_DEFAULTS = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
}


class Qwen35(Balanced, Decoder):
    """The text model, alone or from within the multimodal checkpoint."""

    transformers_classes: ClassVar[tuple[str, ...]] = (
        "Qwen3_5ForCausalLM",
        "Qwen3_5ForConditionalGeneration",
    )
    defaults: ClassVar[Mapping[str, Any]] = _DEFAULTS

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        whole = Fields(raw)
        text = text_fields(whole)
        all_attention = with_defaults(text.changed({**text.raw, "layer_types": None}), cls.defaults)
        spec = read_spec_without_window(all_attention, rotary_share=0.25)
        interval, count = text.count("full_attention_interval", 4), len(spec.layers)
        by_interval = [(index + 1) % interval > 0 for index in range(count)]
        delta_net = _read_delta_net(text)
        kinds = zip(spec.layers, read_recurrent_layers(text, by_interval), strict=True)
        images = None
        if "vision_config" in whole:
            sections = read_rope_sections(text, [11, 11, 10])
            images = ImageSpec(
                token_id=whole.count("image_token_id", 248056), rope_sections=sections
            )
        return replace(
            as_part_of(with_attention_bias(spec, text), whole),
            layers=tuple(delta_net if is_recurrent else layer for layer, is_recurrent in kinds),
            head_norms=True,
            images=images,
        )

    @classmethod
    def weight_specs(cls, config: Config) -> Sequence[WeightSpec]:
        return with_one_added(super().weight_specs(config), ".recurrent_norm")

    @classmethod
    def list_layer_weights(cls, weights: WeightList, model: ModelSpec, index: int) -> None:
        DecoderLayer.list_weights(weights, model)
        if isinstance(spec := model.layers[index], GatedDeltaSpec):
            _list_delta_net(weights, spec, model.hidden_size)
        else:
            assert isinstance(spec, AttentionSpec)
            _list_attention(weights, spec, model.hidden_size, model.qkv_bias)
        cls.list_mlp(weights, model)

    @classmethod
    def list_mlp(cls, weights: WeightList, model: ModelSpec) -> None:
        GatedMlp.list_weights(weights, model)

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        return super().source_name(text_name(stored_name), spec)

    def make_layer(self, layer: LayerContext) -> Layer:
        if isinstance(layer.spec, GatedDeltaSpec):
            return DecoderLayer(layer, GatedDeltaNet(layer, layer.spec), self.make_mlp(layer))
        return DecoderLayer(layer, GatedAttention(layer), self.make_mlp(layer))

    def make_mlp(self, layer: LayerContext) -> Callable[[Tensor], Tensor]:
        return GatedMlp(layer)


class GatedAttention(Attention):
    """Attention whose result is multiplied by a sigmoid gate, which follows the values in `qkv`."""

    def __call__(self, x: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        query, key, value, gate = self.ops.split(self.qkv(x), (*self.sizes, self.sizes[0]))
        attended = self.attend(query, key, value, batch, layer_cache)
        return self.output(self.ops.gate(attended, gate, "sigmoid"))


class GatedDeltaNet:
    """The recurrent block: a short convolution, the gated delta rule, and a gated norm."""

    def __init__(self, layer: LayerContext, spec: GatedDeltaSpec) -> None:
        self.ops, self.spec, self.activation = layer.ops, spec, layer.config.model.activation
        self.input = Linear(layer, "recurrent_input")
        self.taps, self.rates = layer.weight("taps"), layer.weight("rates")
        self.norm = RmsNorm(layer, "recurrent_norm")
        self.output = Linear(layer, "recurrent_output")

    def __call__(self, x: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        ops, spec, heads = self.ops, self.spec, self.spec.num_heads
        keys_size, values_size = spec.num_groups * spec.key_size, heads * spec.value_size
        sizes = (values_size, spec.conv_size, heads, heads)
        gate, raw, interval, strength = ops.split(self.input(x), sizes)
        convolved = ops.causal_conv(raw, self.taps, self.activation, batch, layer_cache, spec)
        query, key, value = ops.split(convolved, (keys_size, keys_size, values_size))
        y = ops.gated_delta(
            query, key, value, interval, strength, self.rates, batch, layer_cache, spec
        )
        return self.output(ops.gate(self.norm(y), gate, "silu"))


def _read_delta_net(fields: Fields) -> GatedDeltaSpec:
    heads = fields.count("linear_num_value_heads", 32)
    return GatedDeltaSpec(
        num_heads=heads,
        num_groups=fields.divisor("linear_num_key_heads", 16, "linear_num_value_heads", heads),
        key_size=fields.count("linear_key_head_dim", 128),
        value_size=fields.count("linear_value_head_dim", 128),
        conv_width=fields.count("linear_conv_kernel_dim", 4, least=2),
    )


def _list_attention(weights: WeightList, spec: AttentionSpec, hidden: int, bias: bool) -> None:
    size = spec.head_size
    query, kv = spec.num_heads * size, spec.num_kv_heads * size
    heads = Section(spec.num_heads, size, noun="attention heads")
    kv_heads = Section(spec.num_kv_heads, size, noun="KV heads", may_repeat=True)
    # In the checkpoint each query head is followed by its gate. Here the gates come last.
    queries = [start + row for start in range(0, 2 * query, 2 * size) for row in range(size)]
    order = (*queries, *range(2 * query, 2 * query + 2 * kv), *(row + size for row in queries))
    qkv = {"self_attn.q_proj": 2 * query, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
    split = Split(0, (heads, kv_heads, kv_heads, heads))
    weights.linear("qkv", qkv, hidden, bias=bias, row_order=order, sharding=split)
    weights.norm("q_norm", "self_attn.q_norm", size)
    weights.norm("k_norm", "self_attn.k_norm", size)
    output = {"self_attn.o_proj": hidden}
    weights.linear("attention_output", output, query, bias=bias, sharding=Split(1, (heads,)))


def _list_delta_net(weights: WeightList, spec: GatedDeltaSpec, hidden: int) -> None:
    keys, values, heads = recurrent_sections(spec)
    inner = spec.num_heads * spec.value_size
    sizes = {"z": inner, "qkv": spec.conv_size, "a": spec.num_heads, "b": spec.num_heads}
    inputs = {f"linear_attn.in_proj_{name}": size for name, size in sizes.items()}
    split = Split(0, (values, keys, keys, values, heads, heads))
    weights.linear("recurrent_input", inputs, hidden, sharding=split)
    list_taps(weights, spec, "linear_attn.conv1d", keys, keys, values, bias=False)
    list_rates(weights, heads, "linear_attn.A_log", "linear_attn.dt_bias")
    weights.norm("recurrent_norm", "linear_attn.norm", spec.value_size)
    output = {"linear_attn.out_proj": hidden}
    weights.linear("recurrent_output", output, inner, sharding=Split(1, (values,)))
