"""GPT-2: learned positions, layer norms, and a bias on everything but the head."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from bedplate.builtin.models.balancing import Balanced
from bedplate.modeling import (
    MAX_LAYERS,
    Attention,
    Fields,
    LayerContext,
    LayerNorm,
    Linear,
    WeightList,
    read_activation,
    read_architecture,
    read_dtype,
    refuse_unimplemented,
)
from bedplate.plugin import (
    AttentionSpec,
    Batch,
    Config,
    Layer,
    ModelSpec,
    Section,
    Split,
    WeightSpec,
)

if TYPE_CHECKING:
    from torch import Tensor

_STORED_EMBEDDING = "transformer.wte.weight"
_STORED_MASK = re.compile(r"\.attn\.(masked_)?bias$")
# Anything else is a head for another task.
_OWN_MODULES = ("transformer.", "lm_head.", "wte.", "wpe.", "h.", "ln_f.")


class GPT2(Balanced):
    """A decoder with learned positions in place of RoPE, and an MLP with no gate."""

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
        model, weights = config.model, WeightList()
        weights.vocabulary(model, _STORED_EMBEDDING)
        stored, shape = "transformer.wpe.weight", (model.max_positions, model.hidden_size)
        weights.tensor("position_embedding", "embedding", stored, shape, sharding="replicated")
        for index in range(len(model.layers)):
            _list_layer(weights.layer(index, f"transformer.h.{index}."), model, index)
        weights.norm("final_norm", "transformer.ln_f", model.hidden_size, bias=True)
        return weights.specs

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        if _STORED_MASK.search(stored_name) or not stored_name.startswith(_OWN_MODULES):
            return None
        if stored_name == "lm_head.weight":
            return _STORED_EMBEDDING if spec.tied_embeddings else stored_name
        # The original checkpoints were saved from the model without its head.
        return "transformer." + stored_name.removeprefix("transformer.")

    def build_layer(self, index: int) -> Layer:
        return LayerContext(self, index).build(GPT2Layer)

    def embed(self, batch: Batch) -> Tensor:
        tokens = self.embed_tokens(batch)
        positions = self.ops.embed(batch.positions, self.weights["position_embedding"])
        return self.ops.add(tokens, positions)

    def final_norm(self, hidden: Tensor) -> Tensor:
        weight, bias = self.weights["final_norm"], self.weights["final_norm_bias"]
        return self.ops.layer_norm(hidden, weight, bias, self.config.model.norm_eps)


class GPT2Layer:
    """Attention and then an MLP, each after a layer norm and added to the residual stream."""

    def __init__(self, layer: LayerContext) -> None:
        self.ops, self.activation = layer.ops, layer.config.model.activation
        self.attention_norm = LayerNorm(layer, "attention_norm")
        self.attention = Attention(layer)
        self.mlp_norm = LayerNorm(layer, "mlp_norm")
        self.up, self.down = Linear(layer, "up"), Linear(layer, "down")

    def __call__(self, hidden: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        ops = self.ops
        attended = self.attention(self.attention_norm(hidden), batch, layer_cache)
        hidden = ops.add(hidden, ops.all_reduce(attended))
        inner = ops.activation(self.up(self.mlp_norm(hidden)), self.activation)
        return ops.add(hidden, ops.all_reduce(self.down(inner)))


def _read_layers(fields: Fields, hidden_size: int) -> tuple[AttentionSpec, ...]:
    heads_key = fields.spelling("num_attention_heads", "n_head")
    num_heads = fields.count(heads_key, 12)
    if hidden_size % num_heads:
        raise fields.invalid(heads_key, f"must divide n_embd ({hidden_size})")
    head_size = hidden_size // num_heads
    scale = head_size**-0.5 if fields.flag("scale_attn_weights", True) else 1.0
    shrinks_with_depth = fields.flag("scale_attn_by_inverse_layer_idx", False)
    num_layers = fields.count(fields.spelling("num_hidden_layers", "n_layer"), 12, most=MAX_LAYERS)
    return tuple(
        AttentionSpec(
            num_heads=num_heads,
            num_kv_heads=num_heads,
            head_size=head_size,
            scale=scale / (index + 1) if shrinks_with_depth else scale,
        )
        for index in range(num_layers)
    )


def _list_layer(weights: WeightList, model: ModelSpec, index: int) -> None:
    spec, hidden, inner = model.layers[index], model.hidden_size, model.intermediate_size
    assert isinstance(spec, AttentionSpec)
    heads = Section(spec.num_heads, spec.head_size, noun="attention heads")
    kv = Section(spec.num_kv_heads, spec.head_size, noun="KV heads", may_repeat=True)
    features = Section(inner, noun="features in an MLP")

    def linear(name: str, outputs: Mapping[str, int], inputs: int, split: Split) -> None:
        weights.linear(name, outputs, inputs, bias=True, transposed=True, sharding=split)

    weights.norm("attention_norm", "ln_1", hidden, bias=True)
    linear("qkv", {"attn.c_attn": 3 * hidden}, hidden, Split(0, (heads, kv, kv)))
    linear("attention_output", {"attn.c_proj": hidden}, hidden, Split(1, (heads,)))
    weights.norm("mlp_norm", "ln_2", hidden, bias=True)
    linear("up", {"mlp.c_fc": inner}, hidden, Split(0, (features,)))
    linear("down", {"mlp.c_proj": hidden}, inner, Split(1, (features,)))
