"""What vllm-gaudi calls each part of a model, since users' lists and measurements name those."""

from __future__ import annotations

import re
from typing import NamedTuple

from bedplate.plugin import Config, WeightSpec

FUSED_ACTIVATIONS = ("silu", "gelu")
"""Those that `mixture_of_experts` has."""

_FUSED = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj"}
_OTHER_NAMES = {
    "in_proj_z": ("in_proj_qkvz", "in_proj_ba"),
    "q_a_proj": ("fused_qkv_a_proj",),
    "kv_a_proj_with_mqa": ("fused_qkv_a_proj",),
    "mlp": ("block_sparse_moe",),
}
"""vLLM fuses or names these parts otherwise in some families. Their inputs are the same."""
_CLASSES = {
    "qkv": "QKVParallelLinear",
    "gate_up": "MergedColumnParallelLinear",
    **dict.fromkeys(("attention_output", "recurrent_output", "down"), "RowParallelLinear"),
}


class Module(NamedTuple):
    name: str
    kind: str
    """The name of its class."""

    @property
    def names(self) -> list[str]:
        """Its own name, and then the others that it may have in a list or a measurement."""
        others = (
            re.sub(rf"\b{ours}\b", theirs, self.name)
            for ours, each in _OTHER_NAMES.items()
            for theirs in each
            if ours != "mlp" or self.name.endswith(".moe_op")
        )
        return list(dict.fromkeys([self.name, *others]))


def module_of(spec: WeightSpec, config: Config) -> Module | None:
    """Return None for a weight that stays in bfloat16, whatever the recipe."""
    if spec.role == "head":
        return None if config.model.tied_embeddings else Module("lm_head", "ParallelLMHead")
    own_name = spec.name.rpartition(".")[2]
    stored = spec.sources[0].name.removesuffix(".weight") if spec.sources else spec.name
    if spec.role == "stack" and own_name in ("experts_gate_up", "experts_down"):
        if config.model.activation not in FUSED_ACTIVATIONS:
            return None
        block = ".".join(stored.split(".")[:4])
        return Module(f"{block}.experts.moe_op", "VllmMixtureOfExpertsOp")
    if not (spec.role == "linear" and spec.is_quantizable and spec.name.startswith("layers.")):
        return None
    parent, _, last = stored.rpartition(".")
    name = f"{parent}.{_FUSED.get(last, last)}" if len(spec.sources) > 1 else stored
    return Module(name, _CLASSES.get(own_name, "ColumnParallelLinear"))


def cache_modules(layer: int, config: Config) -> list[Module]:
    """Return those of the keys and the values, in one of this rank's layers."""
    parent = f"model.layers.{config.layer_range[layer]}.self_attn.attn.impl"
    return [Module(f"{parent}.{name}", "VLLMKVCache") for name in ("k_cache", "v_cache")]
