"""BERT and RoBERTa as encoders. Their rows are hidden states, or a classifier's logits."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from bedplate.modeling import (
    MAX_LAYERS,
    Fields,
    LayerContext,
    LayerNorm,
    Linear,
    WeightList,
    read_activation,
    read_architecture,
    read_dtype,
    read_labels,
    refuse_unimplemented,
)
from bedplate.plugin import (
    Batch,
    Config,
    EncoderAttentionSpec,
    Layer,
    Model,
    ModelSpec,
    Section,
    Split,
    WeightSpec,
)

if TYPE_CHECKING:
    from torch import Tensor

_PREFIX = re.compile(r"^(bert|roberta|mpnet)\.")
# The encoder's weights. The rest are buffers, and heads for other tasks.
_USED = re.compile(r"encoder\..*|embeddings\.(?!(position|token_type)_ids$).*")
_WORDS, _TYPES = "embeddings.word_embeddings.weight", "embeddings.token_type_embeddings.weight"


class Bert(Model):
    """An encoder with learned positions, and no head."""

    transformers_classes: ClassVar[tuple[str, ...]] = (
        "BertModel",
        "BertForMaskedLM",
        "BertForPreTraining",
        "BertForSequenceClassification",
    )
    is_divisible = True
    head_modules: ClassVar[tuple[str, str]] = ("pooler.dense", "classifier")
    """What the checkpoint of a classifier calls its two linear layers."""

    @classmethod
    def first_position(cls, fields: Fields) -> int:
        """Return the row of the position table that the first token uses."""
        return 0

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        fields = Fields({**raw, "is_causal": None})
        refuse_unimplemented(fields)
        if fields.flag("is_decoder", False):
            raise fields.unsupported("is_decoder", "Choose an encoder.")
        if fields.text("position_embedding_type", "absolute") != "absolute":
            raise fields.unsupported("position_embedding_type")
        hidden_size, first = fields.count("hidden_size", 768), cls.first_position(fields)
        heads = fields.divisor("num_attention_heads", 12, "hidden_size", hidden_size)
        size = hidden_size // heads
        attention = EncoderAttentionSpec(num_heads=heads, head_size=size, scale=size**-0.5)
        labels, token_types = read_labels(fields), fields.count("type_vocab_size", 2)
        return ModelSpec(
            architecture=read_architecture(fields, "BertModel"),
            dtype=read_dtype(fields) or "float32",
            vocab_size=fields.count("vocab_size", 30522),
            hidden_size=hidden_size,
            intermediate_size=fields.count("intermediate_size", 3072),
            max_positions=fields.count("max_position_embeddings", 512, least=first + 1) - first,
            layers=(attention,) * fields.count("num_hidden_layers", 12, most=MAX_LAYERS),
            norm_eps=fields.number("layer_norm_eps", 1e-12),
            activation=read_activation(fields, "hidden_act", "gelu"),
            task="embed",
            labels=labels,
            num_token_types=min(token_types, 2) if labels else 1,
            details={"first_position": first, "token_types": token_types},
        )

    @classmethod
    def weight_specs(cls, config: Config) -> Sequence[WeightSpec]:
        model, weights = config.model, WeightList()
        _list_embeddings(weights, model)
        weights.norm("embedding_norm", "embeddings.LayerNorm", model.hidden_size, bias=True)
        for index in range(len(model.layers)):
            _list_layer(weights.layer(index, f"encoder.layer.{index}."), model, index)
        if model.labels:
            hidden, (dense, output) = model.hidden_size, cls.head_modules
            linear = partial(weights.linear, inputs=hidden, bias=True, sharding="replicated")
            linear("classifier_dense", {dense: hidden})
            linear("classifier", {output: len(model.labels)})
        return weights.specs

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        name = _PREFIX.sub("", stored_name)
        if not (_USED.fullmatch(name) or (spec.labels and name.startswith(cls.head_modules))):
            return None
        # The first checkpoints have TensorFlow's names.
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    def build_layer(self, index: int) -> Layer:
        return LayerContext(self, index).build(BertLayer)

    def embed(self, batch: Batch) -> Tensor:
        ops, weights = self.ops, self.weights
        positions = ops.embed(batch.positions, weights["position_embedding"])
        if self.config.model.num_token_types > 1:
            summed = self._embed_pair(batch, positions)
        else:
            summed = ops.add(self.embed_tokens(batch), positions)
        norm = weights["embedding_norm"], weights["embedding_norm_bias"]
        return ops.layer_norm(summed, *norm, self.config.model.norm_eps)

    def _embed_pair(self, batch: Batch, first_positions: Tensor) -> Tensor:
        """Add tokens to positions, where ids of the second type come after the vocabulary."""
        ops, weights, ids = self.ops, self.weights, batch.token_ids
        words = weights["embedding"]
        count = words.spec.shape[0]
        tokens = ops.add(ops.embed_share(ids, words, 0), ops.embed_share(ids, words, count))
        is_second = ops.embed_share(ids, weights["ones"], count)
        second_positions = ops.embed(batch.positions, weights["second_position_embedding"])
        choices = is_second, second_positions, first_positions
        return ops.add(tokens, ops.apply("where", lambda x, y, z: y.where(x > 0, z), *choices))

    def final_norm(self, hidden: Tensor) -> Tensor:
        return hidden

    def logits(self, normed: Tensor) -> Tensor:
        if not self.config.model.labels:
            return normed
        ops, weights = self.ops, self.weights
        dense = ops.linear(normed, weights["classifier_dense"], weights["classifier_dense_bias"])
        pooled = ops.apply("tanh", lambda x: x.tanh(), dense)
        return ops.linear(pooled, weights["classifier"], weights["classifier_bias"])


class Roberta(Bert):
    """BERT with positions that start after the padding token's id."""

    transformers_classes: ClassVar[tuple[str, ...]] = (
        "RobertaModel",
        "RobertaForMaskedLM",
        "XLMRobertaModel",
        "XLMRobertaForMaskedLM",
        "RobertaForSequenceClassification",
        "XLMRobertaForSequenceClassification",
    )
    head_modules = ("classifier.dense", "classifier.out_proj")

    @classmethod
    def first_position(cls, fields: Fields) -> int:
        return fields.count("pad_token_id", 1, least=0) + 1


class BertLayer:
    """Attention and then an MLP, each added to its input and followed by a layer norm."""

    def __init__(self, layer: LayerContext) -> None:
        assert isinstance(layer.spec, EncoderAttentionSpec)
        self.ops, self.spec, self.activation = layer.ops, layer.spec, layer.config.model.activation
        self.qkv, self.output = Linear(layer, "qkv"), Linear(layer, "attention_output")
        self.bias = layer.weight("relative_bias") if layer.spec.has_bias else None
        self.attention_norm = LayerNorm(layer, "attention_norm")
        self.up, self.down = Linear(layer, "up"), Linear(layer, "down")
        self.mlp_norm = LayerNorm(layer, "mlp_norm")

    def __call__(self, hidden: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        ops, size = self.ops, self.spec.num_heads * self.spec.head_size
        query, key, value = ops.split(self.qkv(hidden), [size] * 3)
        if self.bias is None:
            attended = ops.encoder_attention(query, key, value, batch, self.spec)
        else:
            attended = ops.biased_attention(query, key, value, self.bias, batch, self.spec)
        hidden = self.attention_norm(ops.add(hidden, ops.all_reduce(self.output(attended))))
        inner = ops.activation(self.up(hidden), self.activation)
        return self.mlp_norm(ops.add(hidden, ops.all_reduce(self.down(inner))))


def _list_embeddings(weights: WeightList, model: ModelSpec) -> None:
    count, size = model.vocab_size, model.hidden_size
    _list_positions(weights, model, "position_embedding", token_type=0)
    if model.num_token_types == 1:
        weights.tensor("embedding", "embedding", _WORDS, (count, size), sharding="vocabulary")
        return
    weights.tensor("embedding", "embedding", _WORDS, (count, size), sharding="replicated")
    _list_positions(weights, model, "second_position_embedding", token_type=1)
    # Looking an id up in this tells its type.
    weights.fused(
        "ones",
        "embedding",
        {_TYPES: (model.details["token_types"], size)},
        (count, 1),
        arrange=lambda stored: stored.new_ones(count, 1),
        sharding="replicated",
    )


def _list_positions(weights: WeightList, model: ModelSpec, name: str, token_type: int) -> None:
    """List a table of positions, with the row of a token type added in."""
    first, size = model.details["first_position"], model.hidden_size
    end = first + model.max_positions
    tables = {"embeddings.position_embeddings.weight": (end, size)}
    if num_types := model.details["token_types"]:
        tables[_TYPES] = num_types, size

    def arrange(stored: Tensor) -> Tensor:
        return stored[first:end].float() + (stored[end + token_type] if num_types else 0)

    shape = model.max_positions, size
    weights.fused(name, "embedding", tables, shape, arrange=arrange, sharding="replicated")


def _list_layer(weights: WeightList, model: ModelSpec, index: int) -> None:
    spec, hidden, inner = model.layers[index], model.hidden_size, model.intermediate_size
    assert isinstance(spec, EncoderAttentionSpec)
    heads = Section(spec.num_heads, spec.head_size, noun="attention heads")
    features = Section(inner, noun="features in an MLP")

    def linear(name: str, outputs: Mapping[str, int], inputs: int, split: Split) -> None:
        weights.linear(name, outputs, inputs, bias=True, sharding=split)

    qkv = {f"attention.self.{part}": hidden for part in ("query", "key", "value")}
    linear("qkv", qkv, hidden, Split(0, (heads, heads, heads)))
    linear("attention_output", {"attention.output.dense": hidden}, hidden, Split(1, (heads,)))
    linear("up", {"intermediate.dense": inner}, hidden, Split(0, (features,)))
    linear("down", {"output.dense": hidden}, inner, Split(1, (features,)))
    weights.norm("attention_norm", "attention.output.LayerNorm", hidden, bias=True)
    weights.norm("mlp_norm", "output.LayerNorm", hidden, bias=True)
