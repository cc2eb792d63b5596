"""ModernBERT: a pre-norm encoder with RoPE, a gated MLP, and a window in most layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from bedplate.modeling import (
    MAX_LAYERS,
    Fields,
    GatedMlp,
    LayerContext,
    LayerNorm,
    Linear,
    WeightList,
    read_activation,
    read_architecture,
    read_dtype,
    read_labels,
    read_rope,
    rotary_table_specs,
)
from bedplate.plugin import (
    Batch,
    Config,
    EncoderAttentionSpec,
    Layer,
    Model,
    ModelSpec,
    RopeSpec,
    Section,
    Split,
    WeightSpec,
)

if TYPE_CHECKING:
    from torch import Tensor

_FULL, _SLIDING = "full_attention", "sliding_attention"


class ModernBert(Model):
    """Its rows are hidden states, or a classifier's logits."""

    transformers_classes = (
        "ModernBertModel",
        "ModernBertForMaskedLM",
        "ModernBertForSequenceClassification",
    )
    is_divisible = True

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        fields = Fields({"max_position_embeddings": 8192, **raw})
        hidden_size, bias = fields.count("hidden_size", 768), fields.flag("attention_bias", False)
        if (pooling := fields.text("classifier_pooling", "cls")) not in ("cls", "mean"):
            raise fields.unsupported("classifier_pooling")
        return ModelSpec(
            architecture=read_architecture(fields, "ModernBertModel"),
            dtype=read_dtype(fields) or "float32",
            vocab_size=fields.count("vocab_size", 50368),
            hidden_size=hidden_size,
            intermediate_size=fields.count("intermediate_size", 1152),
            max_positions=fields.count("max_position_embeddings"),
            layers=_read_layers(fields, hidden_size),
            norm_eps=fields.number("norm_eps", 1e-5),
            activation=read_activation(fields, "hidden_activation", "gelu"),
            qkv_bias=bias,
            output_bias=bias,
            mlp_bias=fields.flag("mlp_bias", False),
            task="embed",
            labels=read_labels(fields),
            details={
                "norm_bias": fields.flag("norm_bias", False),
                "head_bias": fields.flag("classifier_bias", False),
                "head_activation": read_activation(fields, "classifier_activation", "gelu"),
                "pooling": pooling,
            },
        )

    @classmethod
    def weight_specs(cls, config: Config) -> Sequence[WeightSpec]:
        model, weights = config.model, WeightList()
        weights.vocabulary(model, "embeddings.tok_embeddings.weight")
        _list_norm(weights, model, "embedding_norm", "embeddings.norm")
        for index in range(len(model.layers)):
            _list_layer(weights.layer(index, f"layers.{index}."), model, index)
        _list_norm(weights, model, "final_norm", "final_norm")
        if model.labels:
            hidden = model.hidden_size
            linear = partial(weights.linear, inputs=hidden, sharding="replicated")
            linear("classifier_dense", {"head.dense": hidden}, bias=model.details["head_bias"])
            _list_norm(weights, model, "classifier_norm", "head.norm")
            linear("classifier", {"classifier": len(model.labels)}, bias=True)
        return [*weights.specs, *rotary_table_specs(config)]

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        unused = ("decoder.",) if spec.labels else ("decoder.", "head.", "classifier.")
        return None if stored_name.startswith(unused) else stored_name.removeprefix("model.")

    def build_layer(self, index: int) -> Layer:
        layer, model = LayerContext(self, index).build(ModernBertLayer), self.config.model
        if model.feeds_stage or index < len(model.layers) - 1:
            return layer

        def last_layer(hidden: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
            return self._finish(layer(hidden, batch, layer_cache), batch)

        return last_layer

    def embed(self, batch: Batch) -> Tensor:
        return self._norm(self.embed_tokens(batch), "embedding_norm")

    def final_norm(self, hidden: Tensor) -> Tensor:
        """Do nothing: the last layer has applied it, since a classifier's mean comes after."""
        return hidden

    def logits(self, normed: Tensor) -> Tensor:
        ops, weights, model = self.ops, self.weights, self.config.model
        if not model.labels:
            return normed
        x = ops.linear(normed, weights["classifier_dense"], weights.get("classifier_dense_bias"))
        x = self._norm(ops.activation(x, model.details["head_activation"]), "classifier_norm")
        return ops.linear(x, weights["classifier"], weights["classifier_bias"])

    def _finish(self, hidden: Tensor, batch: Batch) -> Tensor:
        model, normed = self.config.model.whole, self._norm(hidden, "final_norm")
        if not (model.labels and model.details["pooling"] == "mean"):
            return normed
        # With equal scores, attention gives every token the mean of its sequence.
        even = replace(cast(EncoderAttentionSpec, model.layers[0]), scale=0, radius=None)
        return self.ops.encoder_attention(normed, normed, normed, batch, even)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        weight, bias = self.weights[name], self.weights[f"{name}_bias"]
        return self.ops.layer_norm(x, weight, bias, self.config.model.norm_eps)


class ModernBertLayer:
    """Attention and then a gated MLP, each after a norm. The embedding's serves the first."""

    def __init__(self, layer: LayerContext) -> None:
        assert isinstance(layer.spec, EncoderAttentionSpec)
        assert layer.rotary_table
        self.ops, self.spec, self.rotary_table = layer.ops, layer.spec, layer.rotary_table
        self.attention_norm = LayerNorm(layer, "attention_norm") if layer.index else None
        self.qkv, self.output = Linear(layer, "qkv"), Linear(layer, "attention_output")
        self.mlp_norm, self.mlp = LayerNorm(layer, "mlp_norm"), GatedMlp(layer)

    def __call__(self, hidden: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        ops, spec = self.ops, self.spec
        x = hidden if self.attention_norm is None else self.attention_norm(hidden)
        query, key, value = ops.split(self.qkv(x), [spec.num_heads * spec.head_size] * 3)
        query = ops.rotary(query, batch.positions, self.rotary_table, spec.head_size)
        key = ops.rotary(key, batch.positions, self.rotary_table, spec.head_size)
        attended = self.output(ops.encoder_attention(query, key, value, batch, spec))
        hidden = ops.add(hidden, ops.all_reduce(attended))
        return ops.add(hidden, ops.all_reduce(self.mlp(self.mlp_norm(hidden))))


def _read_layers(fields: Fields, hidden_size: int) -> tuple[EncoderAttentionSpec, ...]:
    heads = fields.divisor("num_attention_heads", 12, "hidden_size", hidden_size)
    size, count = hidden_size // heads, fields.count("num_hidden_layers", 22, most=MAX_LAYERS)
    period = fields.count("global_attn_every_n_layers", 3)
    kinds = fields.texts("layer_types") or [_SLIDING if n % period else _FULL for n in range(count)]
    if len(kinds) != count or not set(kinds) <= {_FULL, _SLIDING}:
        raise fields.invalid("layer_types", f"must have {count} of {_FULL} and {_SLIDING}")

    def rope_of(kind: str, older_key: str, default: float) -> RopeSpec:
        parameters = {"rope_theta": fields.number(older_key, default)}
        parameters |= fields.section("rope_parameters").section(kind).raw
        parameters |= fields.section("rope_scaling").raw
        own = {**fields.raw, "rope_scaling": None, "rope_parameters": parameters}
        return read_rope(fields.changed(own), size)[0]

    far, near = (
        rope_of(_FULL, "global_rope_theta", 16e4),
        rope_of(_SLIDING, "local_rope_theta", 1e4),
    )
    full = EncoderAttentionSpec(num_heads=heads, head_size=size, scale=size**-0.5, rope=far)
    sliding = replace(full, rope=near, radius=fields.count("local_attention", 128) // 2)
    return tuple(full if kind == _FULL else sliding for kind in kinds)


def _list_layer(weights: WeightList, model: ModelSpec, index: int) -> None:
    spec, hidden, inner = model.layers[index], model.hidden_size, model.intermediate_size
    assert isinstance(spec, EncoderAttentionSpec)
    heads = Section(spec.num_heads, spec.head_size, noun="attention heads")
    features = Section(inner, noun="features in an MLP")
    attention = partial(weights.linear, inputs=hidden, bias=model.qkv_bias)
    attention("qkv", {"attn.Wqkv": 3 * hidden}, sharding=Split(0, (heads,) * 3))
    attention("attention_output", {"attn.Wo": hidden}, sharding=Split(1, (heads,)))
    mlp = partial(weights.linear, bias=model.mlp_bias)
    mlp("gate_up", {"mlp.Wi": 2 * inner}, hidden, sharding=Split(0, (features,) * 2))
    mlp("down", {"mlp.Wo": hidden}, inner, sharding=Split(1, (features,)))
    if index:
        _list_norm(weights, model, "attention_norm", "attn_norm")
    _list_norm(weights, model, "mlp_norm", "mlp_norm")


def _list_norm(weights: WeightList, model: ModelSpec, name: str, module: str) -> None:
    """List a layer norm, with a bias of zeros if the checkpoint has none."""
    size = model.hidden_size
    weights.norm(name, module, size, bias=model.details["norm_bias"])
    if not model.details["norm_bias"]:
        spec = WeightSpec(name=f"{name}_bias", role="bias", shape=(size,), sharding="replicated")
        weights.add(replace(spec, compute=partial(_zeros, size)))


def _zeros(size: int) -> Tensor:
    import torch

    return torch.zeros(size, dtype=torch.float32, device="cpu")
