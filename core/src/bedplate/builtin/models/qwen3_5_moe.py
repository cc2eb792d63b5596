"""Qwen3.5 with a mixture of experts in place of each MLP."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from bedplate.builtin.models.qwen3_5 import Qwen35
from bedplate.builtin.models.stored import experts_name, text_fields
from bedplate.modeling import Experts, Fields, LayerContext, WeightList
from bedplate.plugin import ExpertsSpec, ModelSpec, Section, Split

if TYPE_CHECKING:
    from torch import Tensor

_SHARED = "mlp.shared_expert"


class Qwen35Moe(Qwen35):
    """The text model, alone or from within the multimodal checkpoint."""

    transformers_classes = ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
    defaults: ClassVar[Mapping[str, Any]] = {
        **Qwen35.defaults,
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
    }

    @classmethod
    def read_spec(cls, raw: Mapping[str, Any]) -> ModelSpec:
        text = text_fields(Fields(raw))
        count = text.count("num_experts", 256)
        experts = ExpertsSpec(
            num_experts=count,
            top_k=text.count("num_experts_per_tok", 8, most=count),
            intermediate_size=text.count("moe_intermediate_size", 512),
            normalises=True,
        )
        shared_size = text.count("shared_expert_intermediate_size", 512)
        return replace(super().read_spec(raw), experts=experts, intermediate_size=shared_size)

    @classmethod
    def list_mlp(cls, weights: WeightList, model: ModelSpec) -> None:
        Experts.list_weights(weights, model)
        hidden, size = model.hidden_size, model.intermediate_size
        features = Section(size, noun="features in an MLP")
        router = f"{_SHARED}_gate.weight"
        weights.tensor("shared_router", "router", router, (1, hidden), sharding="replicated")
        gate_up = {f"{_SHARED}.{part}_proj.weight": (size, hidden) for part in ("gate", "up")}
        shape, split = (1, 2 * size, hidden), Split(1, (features, features))
        weights.fused("shared_gate_up", "stack", gate_up, shape, sharding=split)
        down, split = {f"{_SHARED}.down_proj.weight": (hidden, size)}, Split(2, (features,))
        weights.fused("shared_down", "stack", down, (1, hidden, size), sharding=split)

    @classmethod
    def source_name(cls, stored_name: str, spec: ModelSpec) -> str | None:
        return experts_name(super().source_name(stored_name, spec))

    def make_mlp(self, layer: LayerContext) -> Experts:
        return Experts(layer, shared=GatedSharedExpert(layer))


class GatedSharedExpert:
    """An MLP times a sigmoid of its input, which is a mixture of one expert."""

    def __init__(self, layer: LayerContext) -> None:
        model = layer.config.model
        self.ops, self.activation = layer.ops, model.activation
        self.spec = ExpertsSpec(
            num_experts=1, top_k=1, intermediate_size=model.intermediate_size, scoring="sigmoid"
        )
        self.router = layer.weight("shared_router")
        self.gate_up, self.down = layer.weight("shared_gate_up"), layer.weight("shared_down")

    def __call__(self, x: Tensor) -> Tensor:
        share = self.ops.route(x, self.router, None, self.spec)
        return self.ops.experts(x, share, self.gate_up, self.down, self.activation, self.spec)
