"""Gemma 4's text model, dense or with experts, and with or without per-layer embeddings."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from bedplate.builtin.models.gemma import (
    GEMMA_DEFAULTS,
    GemmaLayer,
    NormedMlp,
    attention_of,
    read_gemma_spec,
    read_layer_rope,
    with_rope,
)
from bedplate.builtin.models.llama import with_defaults, with_window_pattern
from bedplate.builtin.models.stored import (
    as_part_of,
    experts_name,
    layer_number,
    text_fields,
    text_name,
)
from bedplate.modeling import (
    Decoder,
    Experts,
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
    ExpertsSpec,
    Layer,
    ModelSpec,
    Section,
    Split,
    UnsupportedError,
    WeightSpec,
)

if TYPE_CHECKING:
    from torch import Tensor

_FULL, _SLIDING = "full_attention", "sliding_attention"
_DEFAULTS = GEMMA_DEFAULTS | {
    "architectures": ["Gemma4ForCausalLM"],
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "rope_parameters": {
        _SLIDING: {"rope_theta": 1e4},
        _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_KEYS_AND_VALUES = re.compile(r"\.self_attn\.[kv]_(proj|norm)\.")
_EXPERT_NORMS = {
    "dense_output_norm": "post_feedforward_layernorm_1",
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts_output_norm": "post_feedforward_layernorm_2",
}


class Gemma4(Decoder):
    """Layers without the window have larger heads. The last layers may reuse earlier caches."""

    transformers_classes: ClassVar[tuple[str, ...]] = (
        "Gemma4ForCausalLM",
        "Gemma4ForConditionalGeneration",
    )
    defaults: ClassVar[Mapping[str, Any]] = _DEFAULTS

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        whole = Fields(raw)
        text = with_window_pattern(with_defaults(text_fields(whole), cls.defaults), 6)
        kinds = [*text.texts("layer_types")[:-1], _FULL]  # as transformers insists
        plain = text.changed({**text.raw, "layer_types": kinds, "per_layer_config": None})
        spec = read_gemma_spec(with_rope(plain, {}))
        layer_size = text.count("hidden_size_per_layer_input", 256, least=0)
        if layer_size and text.count("vocab_size_per_layer_input", 262144) < spec.vocab_size:
            raise text.unsupported("vocab_size_per_layer_input")
        return replace(
            as_part_of(spec, whole, is_tied=True),
            layers=_share_caches(text, list(_read_layers(text, spec))),
            rope=None,
            head_norms=True,
            learned_scales=True,
            experts=_read_experts(text) if text.flag("enable_moe_block", False) else None,
            details={
                "keys_are_values": text.flag("attention_k_eq_v", False),
                "widens_mlp": text.flag("use_double_wide_mlp", False),
                "layer_embedding": (text.count("vocab_size_per_layer_input", 262144), layer_size),
            },
        )

    @classmethod
    def weight_specs(cls, config: Config) -> Sequence[WeightSpec]:
        model = config.model
        reaches_back = any(layer.kv_source is not None for layer in attention_of(model))
        if config.settings.pipeline_parallel_size > 1 and (reaches_back or _has_embeddings(model)):
            raise UnsupportedError(
                f"This {model.architecture} has layers that read the tokens or an earlier layer's "
                "cache, which a later stage lacks. Leave out pipeline_parallel_size."
            )
        return super().weight_specs(config)

    @classmethod
    def list_layer_weights(cls, weights: WeightList, model: ModelSpec, index: int) -> None:
        spec, hidden = attention_of(model)[index], model.hidden_size
        GemmaLayer.list_weights(weights, model)
        Gemma4Attention.list_weights(weights, model, spec)
        is_wide = model.details["widens_mlp"] and spec.kv_source is not None
        GatedMlp.list_weights(weights, model, size=model.intermediate_size * (1 + is_wide))
        if model.experts:
            MlpAndExperts.list_weights(weights, model)
        if _has_embeddings(model):
            LayerEmbedding.list_weights(weights, model, index)
        weights.fused(
            "output_scale",
            "parameter",
            {"layer_scalar": (1,)},
            (hidden,),
            arrange=lambda stored: stored.repeat(hidden),
            sharding="replicated",
        )

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        name = super().source_name(text_name(stored_name), spec) or ""
        index, layers = layer_number(name), attention_of(spec)
        is_shared = index is not None and index < len(layers) and not layers[index].token_shapes
        if not name or (is_shared and _KEYS_AND_VALUES.search(name)):  # Published ones have them.
            return None
        name = name.replace(".router.proj.", ".mlp.gate.")
        return experts_name(re.sub(r"(\.layers\.\d+)\.experts\.", r"\1.mlp.experts.", name))

    def make_layer(self, layer: LayerContext) -> Layer:
        model = self.config.model
        mlp = MlpAndExperts(layer) if model.experts else NormedMlp(layer)
        body = GemmaLayer(layer, Gemma4Attention(layer), mlp)
        embedding = LayerEmbedding(layer, self.embed) if _has_embeddings(model) else None
        ops, scale = layer.ops, layer.weight("output_scale")

        def run(hidden: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
            hidden = body(hidden, batch, layer_cache)
            if embedding is not None:
                hidden = ops.add(hidden, embedding(hidden, batch))
            return ops.scale_features(hidden, scale)

        return run


class Gemma4Unified(Gemma4):
    """The text model of the checkpoints that have no towers for images and audio."""

    transformers_classes = ("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration")
    defaults: ClassVar[Mapping[str, Any]] = _DEFAULTS | {
        "architectures": ["Gemma4UnifiedForCausalLM"],
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }


class Gemma4Attention:
    """Attention with norms on all three kinds of head. `qkv` may lack the values, or all but Q."""

    @staticmethod
    def list_weights(weights: WeightList, model: ModelSpec, spec: AttentionSpec) -> None:
        size, hidden = spec.head_size, model.hidden_size
        heads = Section(spec.num_heads, size, noun="attention heads")
        kv_heads = Section(spec.num_kv_heads, size, noun="KV heads", may_repeat=True)
        parts = dict(zip(_projected(model, spec), (heads, kv_heads, kv_heads), strict=False))
        qkv = {f"self_attn.{part}_proj": each.count * size for part, each in parts.items()}
        split = Split(0, tuple(parts.values()))
        weights.linear("qkv", qkv, hidden, bias=model.qkv_bias, sharding=split)
        weights.norm("q_norm", "self_attn.q_norm", size)
        if spec.kv_source is None:
            weights.norm("k_norm", "self_attn.k_norm", size)
            ones = partial(_ones, size)
            weights.add(WeightSpec(name="v_norm", role="norm", shape=(size,), compute=ones))
        output, inputs, split = {"self_attn.o_proj": hidden}, heads.count * size, Split(1, (heads,))
        weights.linear("attention_output", output, inputs, bias=model.output_bias, sharding=split)

    def __init__(self, layer: LayerContext) -> None:
        spec = layer.spec
        assert isinstance(spec, AttentionSpec)
        assert layer.rotary_table
        self.ops, self.spec, self.rotary_table = layer.ops, spec, layer.rotary_table
        parts = _projected(layer.config.model, spec)
        counts = (spec.num_heads if part == "q" else spec.num_kv_heads for part in parts)
        self.sizes = [count * spec.head_size for count in counts]
        self.qkv, self.output = Linear(layer, "qkv"), Linear(layer, "attention_output")
        self.q_norm = RmsNorm(layer, "q_norm")
        if spec.kv_source is None:
            self.k_norm, self.v_norm = RmsNorm(layer, "k_norm"), RmsNorm(layer, "v_norm")

    def __call__(self, x: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        ops, spec, table = self.ops, self.spec, self.rotary_table
        query, *rest = ops.split(self.qkv(x), self.sizes)
        query = ops.rotary(self.q_norm(query), batch.positions, table, spec.head_size)
        if not rest:
            return self.output(ops.shared_attention(query, batch, layer_cache, spec))
        key = ops.rotary(self.k_norm(rest[0]), batch.positions, table, spec.head_size)
        value = self.v_norm(rest[-1])
        return self.output(ops.attention(query, key, value, batch, layer_cache, spec))


class MlpAndExperts:
    """The sum of a gated MLP and a mixture of experts, each between norms of its own."""

    @staticmethod
    def list_weights(weights: WeightList, model: ModelSpec) -> None:
        assert model.experts
        Experts.list_weights(weights, model)
        for name, module in _EXPERT_NORMS.items():
            weights.norm(name, module, model.hidden_size)
        shape = (model.hidden_size,)
        weights.tensor("router_norm", "norm", "router.scale", shape, sharding="replicated")
        stored, shape = "router.per_expert_scale", (model.experts.num_experts,)
        weights.tensor("expert_scales", "parameter", stored, shape, sharding="replicated")

    def __init__(self, layer: LayerContext) -> None:
        model = layer.config.model
        assert model.experts
        self.ops, self.spec, self.activation = layer.ops, model.experts, model.activation
        self.dense, self.router_norm = NormedMlp(layer), RmsNorm(layer, "router_norm")
        self.router, self.router_scale = layer.weight("router"), model.hidden_size**-0.5
        self.expert_scales = layer.weight("expert_scales")
        self.stacks = layer.weight("experts_gate_up"), layer.weight("experts_down")
        self.dense_output_norm, self.norm, self.output_norm = (
            RmsNorm(layer, name) for name in _EXPERT_NORMS
        )

    def __call__(self, hidden: Tensor) -> Tensor:
        ops, spec = self.ops, self.spec
        routed = ops.scale(self.router_norm(hidden), self.router_scale)
        routing = ops.scale_features(ops.route(routed, self.router, None, spec), self.expert_scales)
        mixed = ops.experts(self.norm(hidden), routing, *self.stacks, self.activation, spec)
        mixed = self.output_norm(ops.all_reduce(mixed))
        return ops.add(self.dense_output_norm(self.dense(hidden)), mixed)


class LayerEmbedding:
    """A layer's own small embedding of each token, which the residual stream gates.

    The checkpoint has one table and one projection for all layers. Each layer takes its part, so
    that nothing but the stream passes from layer to layer.
    """

    @staticmethod
    def list_weights(weights: WeightList, model: ModelSpec, index: int) -> None:
        (entries, size), hidden = model.details["layer_embedding"], model.hidden_size
        total, own = len(model.layers) * size, slice(index * size, (index + 1) * size)
        shared = weights.layer(index, "model.")
        shared.fused(
            "token_embedding",
            "embedding",
            {"embed_tokens_per_layer.weight": (entries, total)},
            (entries, size),
            arrange=lambda stored: stored[:, own],
            sharding="replicated",
        )
        shared.fused(
            "token_projection",
            "linear",
            {"per_layer_model_projection.weight": (total, hidden)},
            (size, hidden),
            row_order=tuple(range(total)[own]),
            sharding="replicated",
        )
        shared.norm("token_norm", "per_layer_projection_norm", size)
        weights.linear("token_gate", {"per_layer_input_gate": size}, hidden, sharding="replicated")
        output = {"per_layer_projection": hidden}
        weights.linear("token_output", output, size, sharding="replicated")
        weights.norm("token_output_norm", "post_per_layer_input_norm", hidden)

    def __init__(self, layer: LayerContext, embed: Callable[[Batch], Tensor]) -> None:
        self.ops, self.model, self.embed = layer.ops, layer.config.model, embed
        self.table = layer.weight("token_embedding")
        self.projection, self.norm = Linear(layer, "token_projection"), RmsNorm(layer, "token_norm")
        self.gate, self.output = Linear(layer, "token_gate"), Linear(layer, "token_output")
        self.output_norm = RmsNorm(layer, "token_output_norm")

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        ops, model = self.ops, self.model
        projected = ops.scale(self.projection(self.embed(batch)), model.hidden_size**-0.5)
        own = ops.scale(ops.embed(batch.token_ids, self.table), self.table.spec.shape[1] ** 0.5)
        both = ops.scale(ops.add(self.norm(projected), own), 2**-0.5)
        return self.output_norm(self.output(ops.gate(both, self.gate(hidden), model.activation)))


def _has_embeddings(model: ModelSpec) -> bool:
    return bool(model.details["layer_embedding"][1])


def _projected(model: ModelSpec, spec: AttentionSpec) -> str:
    """Return which of the query, the key and the value a layer has a matrix for."""
    if spec.kv_source is not None:
        return "q"
    return "qk" if model.details["keys_are_values"] and not spec.sliding_window else "qkv"


def _ones(size: int) -> Tensor:
    import torch

    return torch.ones(size, dtype=torch.float32, device="cpu")


def _read_layers(fields: Fields, spec: ModelSpec) -> Iterator[AttentionSpec]:
    ropes, changes = fields.section("rope_parameters"), fields.section("per_layer_config")
    keys = {key.lstrip("0") or "0": key for key in changes.raw}
    for index, layer in enumerate(attention_of(spec)):
        own = changes.section(keys.get(str(index), ""))
        if others := own.raw.keys() - {"head_dim", "num_key_value_heads"}:
            raise own.unsupported(min(others))
        size, kv_heads = layer.head_size, layer.num_kv_heads
        if "per_layer_config" not in fields.raw and not layer.sliding_window:
            size = fields.count("global_head_dim", 512)
            if fields.flag("attention_k_eq_v", False):
                key = "num_global_key_value_heads"
                kv_heads = fields.divisor(key, kv_heads, "num_attention_heads", layer.num_heads)
        size = own.count("head_dim", size)
        kv_heads = own.divisor("num_key_value_heads", kv_heads, "the heads", layer.num_heads)
        parameters = ropes.section(_SLIDING if layer.sliding_window else _FULL).raw
        rope = read_layer_rope(fields, parameters, size)
        yield replace(layer, head_size=size, num_kv_heads=kv_heads, scale=1, rope=rope)


def _share_caches(fields: Fields, layers: list[AttentionSpec]) -> tuple[AttentionSpec, ...]:
    """Point each of the last layers at the latest layer of its kind that has a cache."""
    first = len(layers) - fields.count("num_kv_shared_layers", 0, least=0, most=len(layers))
    for index, layer in enumerate(layers[first:], first):
        sources = [n for n in range(first) if layers[n].sliding_window == layer.sliding_window]
        if not sources or layers[sources[-1]] != layer:
            raise fields.invalid("num_kv_shared_layers", f"leaves layer {index} no cache to read")
        layers[index] = replace(layer, kv_source=sources[-1])
    return tuple(layers)


def _read_experts(fields: Fields) -> ExpertsSpec:
    count = fields.count("num_experts")
    return ExpertsSpec(
        num_experts=count,
        top_k=fields.count("top_k_experts", most=count),
        intermediate_size=fields.count("moe_intermediate_size"),
        normalises=True,
    )
