"""The decoder that most families are. They differ in their configs and their weights' names."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bedplate.modeling.layers import (
    Attention,
    Block,
    GatedDeltaNet,
    LatentAttention,
    Mamba2,
    Mixture,
    Mlp,
    rms_norm,
)
from bedplate.modeling.rope import rotary_table_spec
from bedplate.modeling.sharding import layer_range
from bedplate.modeling.weights import (
    STORED_HEAD,
    LayerWeights,
    layer_weights,
    norm_specs,
    vocabulary_specs,
)
from bedplate.plugin import (
    AttentionSpec,
    Batch,
    Config,
    GatedDeltaSpec,
    LatentAttentionSpec,
    Layer,
    LayerSpec,
    Mamba2Spec,
    Model,
    ModelSpec,
    Ops,
    Weight,
    WeightSpec,
)

if TYPE_CHECKING:
    from torch import Tensor

_STORED_EMBEDDING = "model.embed_tokens.weight"
_MIXERS: Mapping[type[LayerSpec], type[Block]] = {
    AttentionSpec: Attention,
    LatentAttentionSpec: LatentAttention,
    GatedDeltaSpec: GatedDeltaNet,
    Mamba2Spec: Mamba2,
}


@dataclass(frozen=True, kw_only=True, eq=False)
class DecoderLayer(Block):
    attention_norm: Weight
    mix: Layer
    mlp_norm: Weight
    mlp: Callable[[Tensor], Tensor]
    residual_scale: float = 1

    def __call__(self, hidden: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        mixed = self.mix(self.normalise(hidden, self.attention_norm), batch, layer_cache)
        hidden = self._add(hidden, mixed)
        return self._add(hidden, self.mlp(self.normalise(hidden, self.mlp_norm)))

    def _add(self, hidden: Tensor, change: Tensor) -> Tensor:
        ops = self.ops
        return ops.add(hidden, _scaled(ops, ops.all_reduce(change), self.residual_scale))


class Decoder(Model):
    """It reads `embedding_scale`, `residual_scale` and `logits_scale` in `details`, if there."""

    is_divisible = True

    @classmethod
    @abstractmethod
    def block_weights(cls, layer: LayerWeights) -> Iterable[WeightSpec]:
        """List a layer's weights, but for the two norms that every layer has."""

    @classmethod
    def weight_specs(cls, config: Config) -> Sequence[WeightSpec]:
        spec = config.model
        found = list(vocabulary_specs(spec, _STORED_EMBEDDING))
        if spec.rope:
            found.append(rotary_table_spec(spec.rope, config.max_model_len))
        for index in range(len(spec.layers)):
            layer = LayerWeights(spec, index)
            found += layer.norm("attention_norm", "input_layernorm", spec.hidden_size)
            found += layer.norm("mlp_norm", "post_attention_layernorm", spec.hidden_size)
            found += cls.block_weights(layer)
        return [*found, *norm_specs("final_norm", "model.norm", spec.hidden_size)]

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        if stored_name.endswith(".rotary_emb.inv_freq"):
            return None
        if stored_name == STORED_HEAD and spec.tied_embeddings:
            return _STORED_EMBEDDING
        if stored_name.startswith(("embed_tokens.", "layers.", "norm.")):  # saved without its head
            return f"model.{stored_name}"
        # Anything else is a head for another task, such as a value head left by training.
        return stored_name if stored_name.startswith(("model.", "lm_head.")) else None

    def build_layer(self, index: int) -> Layer:
        spec = self.config.model
        parts: dict[str, Any] = {
            "ops": self.ops,
            "activation": spec.activation,
            "norm_eps": spec.norm_eps,
            "spec": spec.layers[index],
            "whole_spec": spec.whole.layers[layer_range(self.config)[index]],
            "tensor_rank": self.config.placement.tensor_rank,
            "experts": spec.experts,
            "residual_scale": spec.details.get("residual_scale", 1),
            "rotary_table": self.weights.get("rotary_table"),
            **layer_weights(self.weights, index),
        }
        dense = Mlp.pick(parts) if "gate_up" in parts else None
        parts["mlp"] = Mixture.pick({**parts, "shared": dense}) if "router" in parts else dense
        parts["mix"] = _MIXERS[type(spec.layers[index])].pick(parts)
        return DecoderLayer.pick(parts)

    def embed(self, batch: Batch) -> Tensor:
        scale = self.config.model.details.get("embedding_scale", 1)
        return _scaled(self.ops, self.embed_tokens(batch), scale)

    def final_norm(self, hidden: Tensor) -> Tensor:
        spec = self.config.model
        normed = rms_norm(self.ops, hidden, self.weights["final_norm"], spec.norm_eps)
        return _scaled(self.ops, normed, spec.details.get("logits_scale", 1))


def _scaled(ops: Ops, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else ops.scale(x, factor)
