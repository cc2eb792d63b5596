"""Runs mixtures of plain gated MLPs in `Ops.experts`, through transformers' `ExpertsInterface`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from bedplate.plugin import Activation, ExpertsSpec

IMPLEMENTATION = "bedplate"

ACTIVATIONS: Mapping[str, Activation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "ReLU": "relu",
}


def is_plain_mixture(module: Any) -> bool:
    """Whether `Ops.experts` computes what this module of experts does."""
    gating = getattr(module, "_apply_gate", None)
    return (
        getattr(gating, "__name__", None) == "_default_apply_gate"
        and module.has_gate
        and module.is_concatenated
        and not (module.has_bias or module.is_transposed or module.has_post_expert_norm)
        and type(module.act_fn).__name__ in ACTIVATIONS
    )


def _mix(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    backend = module.gate_up_proj.backend
    (gate_up,), (down,) = module.gate_up_proj.weights, module.down_proj.weights
    count, _, inner = down.spec.shape
    spec = ExpertsSpec(num_experts=count, top_k=top_k_index.shape[1], intermediate_size=inner)
    activation = ACTIVATIONS[type(module.act_fn).__name__]

    def mix(shares: Tensor) -> Tensor:
        routing = shares.new_zeros(len(shares), count).scatter_add_(1, top_k_index.long(), shares)
        x, routing = backend.rows(hidden_states), backend.rows(routing)
        mixed: Tensor = backend.ops.experts(x, routing, gate_up, down, activation, spec)
        return mixed.float()

    # The op takes scores, which are never negative. A model may scale them by what it has learned.
    if (top_k_weights < 0).any():
        return mix(top_k_weights.relu()) - mix((-top_k_weights).relu())
    return mix(top_k_weights)


ExpertsInterface.register(IMPLEMENTATION, _mix)
