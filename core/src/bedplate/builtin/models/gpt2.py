"""GPT-2: learned positions, layer norms, and a bias on everything but the head."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bedplate.builtin.models.balancing import Balanced
from bedplate.modeling.config import (
    MOST_LAYERS,
    read_activation,
    read_architecture,
    read_dtype,
    refuse_unimplemented,
)
from bedplate.modeling.fields import Fields
from bedplate.modeling.weights import (
    STORED_HEAD,
    attention_spec,
    copied,
    layer_weights,
    linear_specs,
    norm_specs,
    vocabulary_specs,
)
from bedplate.plugin import (
    Activation,
    AttentionSpec,
    Batch,
    Config,
    Layer,
    ModelSpec,
    Ops,
    Weight,
    WeightSpec,
)

if TYPE_CHECKING:
    from torch import Tensor

_STORED_EMBEDDING = "transformer.wte.weight"
_STORED_MASK = re.compile(r"\.attn\.(masked_)?bias$")
# Anything else is a head for another task.
_OWN_MODULES = ("transformer.", "lm_head.", "wte.", "wpe.", "h.", "ln_f.")


@dataclass(frozen=True, kw_only=True, eq=False)
class GPT2Layer:
    """The weights' fields have their canonical names."""

    ops: Ops
    attention: AttentionSpec
    activation: Activation
    norm_eps: float
    attention_norm: Weight
    attention_norm_bias: Weight
    qkv: Weight
    qkv_bias: Weight
    attention_output: Weight
    attention_output_bias: Weight
    mlp_norm: Weight
    mlp_norm_bias: Weight
    up: Weight
    up_bias: Weight
    down: Weight
    down_bias: Weight

    def __call__(self, hidden: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        ops = self.ops
        hidden = ops.add(hidden, ops.all_reduce(self._attend(hidden, batch, layer_cache)))
        return ops.add(hidden, ops.all_reduce(self._mlp(hidden)))

    def _attend(self, hidden: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        ops = self.ops
        size = self.attention.num_heads * self.attention.head_size
        normed = ops.layer_norm(
            hidden, self.attention_norm, self.attention_norm_bias, self.norm_eps
        )
        qkv = ops.linear(normed, self.qkv, self.qkv_bias)
        query, key, value = ops.split(qkv, (size, size, size))
        attended = ops.attention(query, key, value, batch, layer_cache, self.attention)
        return ops.linear(attended, self.attention_output, self.attention_output_bias)

    def _mlp(self, hidden: Tensor) -> Tensor:
        ops = self.ops
        normed = ops.layer_norm(hidden, self.mlp_norm, self.mlp_norm_bias, self.norm_eps)
        inner = ops.activation(ops.linear(normed, self.up, self.up_bias), self.activation)
        return ops.linear(inner, self.down, self.down_bias)


class GPT2(Balanced):
    transformers_classes = ("GPT2LMHeadModel",)
    is_divisible = True

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        fields = Fields(raw)
        refuse_unimplemented(fields)
        hidden_size = fields.count(fields.spelling("hidden_size", "n_embd"), 768)
        return ModelSpec(
            architecture=read_architecture(fields, "GPT2LMHeadModel"),
            dtype=read_dtype(fields) or "float32",
            vocab_size=fields.count("vocab_size", 50257),
            hidden_size=hidden_size,
            intermediate_size=fields.count("n_inner", 4 * hidden_size),
            max_positions=fields.count(
                fields.spelling("max_position_embeddings", "n_positions"), 1024
            ),
            layers=_read_layers(fields, hidden_size),
            norm_eps=fields.number("layer_norm_epsilon", 1e-5),
            activation=read_activation(fields, "activation_function", "gelu_new"),
            tied_embeddings=fields.flag("tie_word_embeddings", True),
        )

    @classmethod
    def weight_specs(cls, config: Config) -> Sequence[WeightSpec]:
        spec = config.model
        positions_shape = (spec.max_positions, spec.hidden_size)
        return [
            *vocabulary_specs(spec, _STORED_EMBEDDING),
            copied("position_embedding", "embedding", "transformer.wpe.weight", *positions_shape),
            *(weight for index in range(len(spec.layers)) for weight in _layer_specs(spec, index)),
            *norm_specs("final_norm", "transformer.ln_f", spec.hidden_size, bias=True),
        ]

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        if _STORED_MASK.search(stored_name) or not stored_name.startswith(_OWN_MODULES):
            return None
        if stored_name == STORED_HEAD:
            return _STORED_EMBEDDING if spec.tied_embeddings else stored_name
        # The original checkpoints were saved from the model without its head.
        return "transformer." + stored_name.removeprefix("transformer.")

    def build_layer(self, index: int) -> Layer:
        spec = self.config.model
        return GPT2Layer(
            ops=self.ops,
            attention=attention_spec(spec, index),
            activation=spec.activation,
            norm_eps=spec.norm_eps,
            **layer_weights(self.weights, index),
        )

    def embed(self, batch: Batch) -> Tensor:
        tokens = self.embed_tokens(batch)
        positions = self.ops.embed(batch.positions, self.weights["position_embedding"])
        return self.ops.add(tokens, positions)

    def final_norm(self, hidden: Tensor) -> Tensor:
        weight, bias = self.weights["final_norm"], self.weights["final_norm_bias"]
        return self.ops.layer_norm(hidden, weight, bias, self.config.model.norm_eps)


def _read_layers(fields: Fields, hidden_size: int) -> tuple[AttentionSpec, ...]:
    heads_key = fields.spelling("num_attention_heads", "n_head")
    num_heads = fields.count(heads_key, 12)
    if hidden_size % num_heads:
        raise fields.invalid(heads_key, f"must divide n_embd ({hidden_size})")
    head_size = hidden_size // num_heads
    scale = head_size**-0.5 if fields.flag("scale_attn_weights", True) else 1.0
    shrinks_with_depth = fields.flag("scale_attn_by_inverse_layer_idx", False)
    num_layers = fields.count(fields.spelling("num_hidden_layers", "n_layer"), 12, most=MOST_LAYERS)
    return tuple(
        AttentionSpec(
            num_heads=num_heads,
            num_kv_heads=num_heads,
            head_size=head_size,
            scale=scale / (index + 1) if shrinks_with_depth else scale,
        )
        for index in range(num_layers)
    )


def _layer_specs(spec: ModelSpec, index: int) -> Iterator[WeightSpec]:
    ours, stored = f"layers.{index}.", f"transformer.h.{index}."
    hidden, inner = spec.hidden_size, spec.intermediate_size

    def linear(name: str, module: str, outputs: int, inputs: int) -> Iterator[WeightSpec]:
        modules = {stored + module: outputs}
        return linear_specs(ours + name, modules, inputs, bias=True, transposed=True)

    yield from norm_specs(ours + "attention_norm", stored + "ln_1", hidden, bias=True)
    yield from linear("qkv", "attn.c_attn", 3 * hidden, hidden)
    yield from linear("attention_output", "attn.c_proj", hidden, hidden)
    yield from norm_specs(ours + "mlp_norm", stored + "ln_2", hidden, bias=True)
    yield from linear("up", "mlp.c_fc", inner, hidden)
    yield from linear("down", "mlp.c_proj", hidden, inner)
