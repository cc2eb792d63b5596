"""What a model is, told without torch, so that a plugin can judge it before anything loads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from bedplate.plugin.settings import DType

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """What one layer keeps in the cache. Tell kinds apart by type; refuse a kind you don't know."""


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(LayerSpec):
    """Causal attention. Query head `h` reads KV head `h // (num_heads // num_kv_heads)`."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    """Multiplies the scores before the softmax."""
    sliding_window: int | None = None
    """How many positions a token sees, its own included. None means all before it."""


@dataclass(frozen=True, kw_only=True)
class RopeSpec:
    """Rotary positions. Compute with the model's rotary table, which has the scaling applied."""

    size: int
    """Features of each head that rotate."""
    theta: float
    scaling: str = "default"
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """The scaling's own numbers, named as in `config.json`."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The whole model's dimensions, whatever share of it one rank holds."""

    architecture: str
    """As in `config.json`, such as `LlamaForCausalLM`."""
    dtype: DType
    """The type that the checkpoint was saved in."""
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    activation: Activation
    tied_embeddings: bool = False
    rope: RopeSpec | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else the architecture's own code needs. Other plugins must not rely on it."""
