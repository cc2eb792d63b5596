"""BERT and RoBERTa as encoders. Their rows of "logits" are the hidden states, for pooling."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from bedplate.modeling.config import (
    MOST_LAYERS,
    read_activation,
    read_architecture,
    read_dtype,
    refuse_unimplemented,
)
from bedplate.modeling.fields import Fields
from bedplate.modeling.layers import Block
from bedplate.modeling.weights import copied, layer_weights, linear_specs, norm_specs
from bedplate.plugin import (
    Batch,
    Config,
    EncoderAttentionSpec,
    Layer,
    Model,
    ModelSpec,
    Weight,
    WeightSource,
    WeightSpec,
)

if TYPE_CHECKING:
    from torch import Tensor

_PREFIX = re.compile(r"^(bert|roberta)\.")
# The encoder's weights. The rest are buffers, and heads for other tasks.
_USED = re.compile(r"encoder\..*|embeddings\.(?!(position|token_type)_ids$).*")


@dataclass(frozen=True, kw_only=True, eq=False)
class BertLayer(Block):
    """Each norm follows the part that it is named for."""

    spec: EncoderAttentionSpec
    qkv: Weight
    qkv_bias: Weight
    attention_output: Weight
    attention_output_bias: Weight
    attention_norm: Weight
    attention_norm_bias: Weight
    up: Weight
    up_bias: Weight
    down: Weight
    down_bias: Weight
    mlp_norm: Weight
    mlp_norm_bias: Weight

    def __call__(self, hidden: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        ops, size = self.ops, self.spec.num_heads * self.spec.head_size
        query, key, value = ops.split(ops.linear(hidden, self.qkv, self.qkv_bias), [size] * 3)
        attended = ops.encoder_attention(query, key, value, batch, self.spec)
        output = ops.linear(attended, self.attention_output, self.attention_output_bias)
        hidden = ops.add(hidden, ops.all_reduce(output))
        hidden = ops.layer_norm(
            hidden, self.attention_norm, self.attention_norm_bias, self.norm_eps
        )
        inner = ops.activation(ops.linear(hidden, self.up, self.up_bias), self.activation)
        hidden = ops.add(hidden, ops.all_reduce(ops.linear(inner, self.down, self.down_bias)))
        return ops.layer_norm(hidden, self.mlp_norm, self.mlp_norm_bias, self.norm_eps)


class Bert(Model):
    transformers_classes: ClassVar[tuple[str, ...]] = (
        "BertModel",
        "BertForMaskedLM",
        "BertForPreTraining",
    )
    is_divisible = True

    @classmethod
    def first_position(cls, fields: Fields) -> int:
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
        return ModelSpec(
            architecture=read_architecture(fields, "BertModel"),
            dtype=read_dtype(fields) or "float32",
            vocab_size=fields.count("vocab_size", 30522),
            hidden_size=hidden_size,
            intermediate_size=fields.count("intermediate_size", 3072),
            max_positions=fields.count("max_position_embeddings", 512, least=first + 1) - first,
            layers=(attention,) * fields.count("num_hidden_layers", 12, most=MOST_LAYERS),
            norm_eps=fields.number("layer_norm_eps", 1e-12),
            activation=read_activation(fields, "hidden_act", "gelu"),
            task="embed",
            details={"first_position": first, "token_types": fields.count("type_vocab_size", 2)},
        )

    @classmethod
    def weight_specs(cls, config: Config) -> Sequence[WeightSpec]:
        spec, tokens = config.model, "embeddings.word_embeddings.weight"
        return [
            copied("embedding", "embedding", tokens, spec.vocab_size, spec.hidden_size),
            _positions_spec(spec),
            *norm_specs("embedding_norm", "embeddings.LayerNorm", spec.hidden_size, bias=True),
            *(weight for index in range(len(spec.layers)) for weight in _layer_specs(spec, index)),
        ]

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        name = _PREFIX.sub("", stored_name)
        if not _USED.fullmatch(name):
            return None
        # The first checkpoints have TensorFlow's names.
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    def build_layer(self, index: int) -> Layer:
        spec = self.config.model
        common = {"ops": self.ops, "activation": spec.activation, "norm_eps": spec.norm_eps}
        weights = layer_weights(self.weights, index)
        return BertLayer.pick({**common, "spec": spec.layers[index], **weights})

    def embed(self, batch: Batch) -> Tensor:
        ops, weights = self.ops, self.weights
        tokens = self.embed_tokens(batch)
        summed = ops.add(tokens, ops.embed(batch.positions, weights["position_embedding"]))
        norm = weights["embedding_norm"], weights["embedding_norm_bias"]
        return ops.layer_norm(summed, *norm, self.config.model.norm_eps)

    def final_norm(self, hidden: Tensor) -> Tensor:
        return hidden

    def logits(self, normed: Tensor) -> Tensor:
        return normed


class Roberta(Bert):
    transformers_classes = (
        "RobertaModel",
        "RobertaForMaskedLM",
        "XLMRobertaModel",
        "XLMRobertaForMaskedLM",
    )

    @classmethod
    def first_position(cls, fields: Fields) -> int:
        return fields.count("pad_token_id", 1, least=0) + 1


def _positions_spec(spec: ModelSpec) -> WeightSpec:
    """Every token is of the first type, so that type's vector is added to each position's."""
    first, size = spec.details["first_position"], spec.hidden_size
    end = first + spec.max_positions
    rows = {"position": end, "token_type": spec.details["token_types"]}
    return WeightSpec(
        name="position_embedding",
        role="embedding",
        shape=(spec.max_positions, size),
        sources=tuple(
            WeightSource(name=f"embeddings.{kind}_embeddings.weight", shape=(count, size))
            for kind, count in rows.items()
        ),
        arrange=lambda stored: stored[first:end].float() + stored[end],
    )


def _layer_specs(spec: ModelSpec, index: int) -> Iterator[WeightSpec]:
    ours, stored = f"layers.{index}.", f"encoder.layer.{index}."
    hidden, inner = spec.hidden_size, spec.intermediate_size

    def linear(
        name: str, modules: Sequence[str], outputs: int, inputs: int
    ) -> Iterator[WeightSpec]:
        sizes = dict.fromkeys((stored + module for module in modules), outputs)
        return linear_specs(ours + name, sizes, inputs, bias=True)

    qkv = [f"attention.self.{part}" for part in ("query", "key", "value")]
    yield from linear("qkv", qkv, hidden, hidden)
    yield from linear("attention_output", ["attention.output.dense"], hidden, hidden)
    yield from linear("up", ["intermediate.dense"], inner, hidden)
    yield from linear("down", ["output.dense"], hidden, inner)
    for name, module in (("attention_norm", "attention.output"), ("mlp_norm", "output")):
        yield from norm_specs(ours + name, f"{stored}{module}.LayerNorm", hidden, bias=True)
