"""Llama, and the families that differ from it only in their config: Mistral, Qwen2 and Qwen3."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from bedplate.models.fields import Fields
from bedplate.models.llama_config import LLAMA, MISTRAL, QWEN2, QWEN3, Family, read_llama_spec
from bedplate.models.lookup import attention_spec, layer_weights, token_table
from bedplate.models.rotary_table import rotary_table_spec
from bedplate.models.weight_specs import STORED_HEAD, linear_specs, norm_specs, vocabulary_specs
from bedplate.plugin import (
    Activation,
    AttentionSpec,
    Batch,
    Config,
    Layer,
    Model,
    ModelSpec,
    Ops,
    Weight,
    WeightSpec,
)

if TYPE_CHECKING:
    from torch import Tensor

_STORED_EMBEDDING = "model.embed_tokens.weight"


@dataclass(frozen=True, kw_only=True, eq=False)
class LlamaLayer:
    """The weights' fields have their canonical names."""

    ops: Ops
    attention: AttentionSpec
    activation: Activation
    norm_eps: float
    rotary_table: Weight
    attention_norm: Weight
    qkv: Weight
    qkv_bias: Weight | None = None
    q_norm: Weight | None = None
    k_norm: Weight | None = None
    attention_output: Weight
    attention_output_bias: Weight | None = None
    mlp_norm: Weight
    gate_up: Weight
    gate_up_bias: Weight | None = None
    down: Weight
    down_bias: Weight | None = None

    def __call__(self, hidden: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        hidden = self.ops.add(hidden, self._attend(hidden, batch, layer_cache))
        return self.ops.add(hidden, self._mlp(hidden))

    def _attend(self, hidden: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        ops, head_size = self.ops, self.attention.head_size
        query_size = self.attention.num_heads * head_size
        kv_size = self.attention.num_kv_heads * head_size
        normed = ops.rms_norm(hidden, self.attention_norm, self.norm_eps)
        qkv = ops.linear(normed, self.qkv, self.qkv_bias)
        query, key, value = ops.split(qkv, (query_size, kv_size, kv_size))
        if self.q_norm is not None and self.k_norm is not None:
            query = ops.rms_norm(query, self.q_norm, self.norm_eps)
            key = ops.rms_norm(key, self.k_norm, self.norm_eps)
        query = ops.rotary(query, batch.positions, self.rotary_table, head_size)
        key = ops.rotary(key, batch.positions, self.rotary_table, head_size)
        attended = ops.attention(query, key, value, batch, layer_cache, self.attention)
        return ops.linear(attended, self.attention_output, self.attention_output_bias)

    def _mlp(self, hidden: Tensor) -> Tensor:
        ops = self.ops
        normed = ops.rms_norm(hidden, self.mlp_norm, self.norm_eps)
        gate_up = ops.linear(normed, self.gate_up, self.gate_up_bias)
        return ops.linear(ops.gated_activation(gate_up, self.activation), self.down, self.down_bias)


class Llama(Model):
    family: ClassVar[Family] = LLAMA

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        return read_llama_spec(Fields(raw), cls.family)

    @classmethod
    def weight_specs(cls, config: Config) -> Sequence[WeightSpec]:
        spec = config.model
        assert spec.rope is not None
        return [
            *vocabulary_specs(spec, _STORED_EMBEDDING),
            rotary_table_spec(spec.rope, config.max_model_len),
            *(weight for index in range(len(spec.layers)) for weight in _layer_specs(spec, index)),
            *norm_specs("final_norm", "model.norm", spec.hidden_size),
        ]

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        if stored_name.endswith(".rotary_emb.inv_freq"):
            return None
        if stored_name == STORED_HEAD and spec.tied_embeddings:
            return _STORED_EMBEDDING
        return stored_name

    def build_layer(self, index: int) -> Layer:
        spec = self.config.model
        return LlamaLayer(
            ops=self.ops,
            attention=attention_spec(spec, index),
            activation=spec.activation,
            norm_eps=spec.norm_eps,
            rotary_table=self.weights["rotary_table"],
            **layer_weights(self.weights, index),
        )

    def embed(self, batch: Batch) -> Tensor:
        return self.ops.embed(batch.token_ids, token_table(self.weights))

    def final_norm(self, hidden: Tensor) -> Tensor:
        return self.ops.rms_norm(hidden, self.weights["final_norm"], self.config.model.norm_eps)


class Mistral(Llama):
    family = MISTRAL


class Qwen2(Llama):
    family = QWEN2


class Qwen3(Llama):
    family = QWEN3


def _layer_specs(spec: ModelSpec, index: int) -> Iterator[WeightSpec]:
    ours, stored = f"layers.{index}.", f"model.layers.{index}."
    hidden, inner, has = spec.hidden_size, spec.intermediate_size, spec.details
    heads = attention_spec(spec, index)
    query_size, kv_size = heads.num_heads * heads.head_size, heads.num_kv_heads * heads.head_size

    def linear(name: str, modules: dict[str, int], inputs: int, bias: bool) -> Iterator[WeightSpec]:
        outputs = {f"{stored}{module}_proj": size for module, size in modules.items()}
        return linear_specs(ours + name, outputs, inputs, bias=bias)

    yield from norm_specs(ours + "attention_norm", stored + "input_layernorm", hidden)
    qkv = {"self_attn.q": query_size, "self_attn.k": kv_size, "self_attn.v": kv_size}
    yield from linear("qkv", qkv, hidden, has["qkv_bias"])
    if has["head_norms"]:
        yield from norm_specs(ours + "q_norm", stored + "self_attn.q_norm", heads.head_size)
        yield from norm_specs(ours + "k_norm", stored + "self_attn.k_norm", heads.head_size)
    yield from linear("attention_output", {"self_attn.o": hidden}, query_size, has["output_bias"])
    yield from norm_specs(ours + "mlp_norm", stored + "post_attention_layernorm", hidden)
    yield from linear("gate_up", {"mlp.gate": inner, "mlp.up": inner}, hidden, has["mlp_bias"])
    yield from linear("down", {"mlp.down": hidden}, inner, has["mlp_bias"])
