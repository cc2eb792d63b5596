"""The pre-norm decoder that most families are variants of."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bedplate.modeling.images import ImageRowsAdder
from bedplate.modeling.layers import LayerContext, RmsNorm, rms_norm
from bedplate.modeling.rope import rotary_table_specs
from bedplate.modeling.weights import STORED_HEAD, WeightList, added_bias
from bedplate.plugin import Batch, Config, Layer, Model, ModelSpec, Ops, WeightSpec

if TYPE_CHECKING:
    from torch import Tensor

_STORED_EMBEDDING = "model.embed_tokens.weight"


class DecoderLayer:
    """Attention and then an MLP, each after an RMS norm and added to the residual stream.

    `attention` may be any block that mixes tokens, such as a recurrent one. Both blocks' outputs
    are summed over the tensor ranks, and multiplied by the model's `residual_scale`.
    """

    @staticmethod
    def list_weights(weights: WeightList, model: ModelSpec) -> None:
        """List the two norms."""
        weights.norm("attention_norm", "input_layernorm", model.hidden_size)
        weights.norm("mlp_norm", "post_attention_layernorm", model.hidden_size)

    def __init__(
        self,
        layer: LayerContext,
        attention: Layer,
        mlp: Callable[[Tensor], Tensor],
    ) -> None:
        self._ops, self._residual_scale = layer.ops, layer.config.model.residual_scale
        self._attention_norm, self._attention = RmsNorm(layer, "attention_norm"), attention
        self._mlp_norm, self._mlp = RmsNorm(layer, "mlp_norm"), mlp

    def __call__(self, hidden: Tensor, batch: Batch, layer_cache: Any) -> Tensor:
        attended = self._attention(self._attention_norm(hidden), batch, layer_cache)
        hidden = self._add(hidden, attended)
        return self._add(hidden, self._mlp(self._mlp_norm(hidden)))

    def _add(self, hidden: Tensor, output: Tensor) -> Tensor:
        ops = self._ops
        return ops.add(hidden, _scaled(ops, ops.all_reduce(output), self._residual_scale))


class Decoder(Model):
    """A model with an embedding, layers, a final RMS norm and a head, stored under Llama's names.

    A family supplies `read_spec`, `list_layer_weights` and `make_layer`.
    """

    is_divisible = True

    @classmethod
    @abstractmethod
    def list_layer_weights(cls, weights: WeightList, model: ModelSpec, index: int) -> None:
        """Add one layer's weights. Names in the checkpoint are relative to `model.layers.N.`."""

    @abstractmethod
    def make_layer(self, layer: LayerContext) -> Layer:
        """Build one layer. It must take every weight that `list_layer_weights` listed."""

    @classmethod
    def weight_specs(cls, config: Config) -> Sequence[WeightSpec]:
        model, outer, inner = config.model, WeightList(), WeightList()
        outer.vocabulary(model, _STORED_EMBEDDING)
        for index in range(len(model.layers)):
            cls.list_layer_weights(inner.layer(index, f"model.layers.{index}."), model, index)
        inner.norm("final_norm", "model.norm", model.hidden_size)
        if model.labels:
            outputs = {"score": len(model.labels)}
            inner.linear("classifier", outputs, model.hidden_size, sharding="replicated")
        added = [added_bias(spec) for spec in inner.specs if spec.name in model.added_biases]
        return [*outer.specs, *rotary_table_specs(config), *inner.specs, *added]

    @classmethod
    def without_head(cls, spec: ModelSpec, labels: tuple[str, ...]) -> ModelSpec:
        of_head: dict[str, Any] = {"tied_embeddings": False, "logits_soft_cap": None}
        return replace(
            spec, task="embed", labels=labels, logits_scale=1, is_standard=False, **of_head
        )

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        if stored_name.endswith(".rotary_emb.inv_freq"):
            return None
        if stored_name == STORED_HEAD and spec.task == "embed":
            return None
        if stored_name == "score.weight" and spec.labels:
            return stored_name
        if stored_name == STORED_HEAD and spec.tied_embeddings:
            return _STORED_EMBEDDING
        if stored_name.startswith(("embed_tokens.", "layers.", "norm.")):  # saved without its head
            return f"model.{stored_name}"
        # Anything else is a head for another task, such as a value head left by training.
        return stored_name if stored_name.startswith(("model.", "lm_head.")) else None

    def build_layer(self, index: int) -> Layer:
        layer = LayerContext(self, index).build(self.make_layer)
        return ImageRowsAdder(self, 1 + index).after(layer)

    def embed(self, batch: Batch) -> Tensor:
        tokens = _scaled(self.ops, self.embed_tokens(batch), self.config.model.embedding_scale)
        return ImageRowsAdder(self, 0)(tokens, batch)

    def final_norm(self, hidden: Tensor) -> Tensor:
        model, bias = self.config.model, self.weights.get("final_norm_bias")
        normed = rms_norm(self.ops, hidden, self.weights["final_norm"], bias, model.norm_eps)
        # The head has no bias, so scaling its input scales the logits, and is far less work.
        return _scaled(self.ops, normed, model.logits_scale)

    def logits(self, normed: Tensor) -> Tensor:
        model = self.config.model
        if model.task == "embed":
            return self.ops.linear(normed, self.weights["classifier"]) if model.labels else normed
        logits, bound = super().logits(normed), model.logits_soft_cap
        return logits if bound is None else self.ops.soft_cap(logits, bound)


def _scaled(ops: Ops, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else ops.scale(x, factor)
