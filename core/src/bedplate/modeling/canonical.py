"""How a weight with a canonical name is sharded, where its `WeightSpec` does not say."""

from __future__ import annotations

from collections.abc import Sequence

from bedplate.plugin import (
    AttentionSpec,
    EncoderAttentionSpec,
    GatedDeltaSpec,
    LatentAttentionSpec,
    LayerSpec,
    RecurrentSpec,
    Section,
    Sharding,
    Split,
    WeightSpec,
)

_REPLICATED = {
    *("position_embedding", "embedding_norm", "rotary_table", "final_norm"),
    *("attention_norm", "mlp_norm", "q_norm", "k_norm", "latent_norm", "recurrent_norm"),
    *("router", "q_down", "kv_down"),
}
# The axis that holds an MLP's inner features, and how many matrices are fused along it.
_MLP_AXES = {
    "gate_up": (0, 2),
    "up": (0, 1),
    "down": (1, 1),
    "experts_gate_up": (1, 2),
    "experts_down": (2, 1),
}


def mlp_split(axis: int, *sizes: int) -> Split:
    return Split(axis, tuple(Section(size, noun="features in an MLP") for size in sizes))


def qkv_split(spec: AttentionSpec) -> Split:
    kv = Section(spec.num_kv_heads, spec.head_size, noun="KV heads", may_repeat=True)
    return Split(0, (_heads(spec.num_heads, spec.head_size), kv, kv))


def attention_output_split(num_heads: int, inputs: int) -> Split:
    return Split(1, (_heads(num_heads, inputs // num_heads),))


def canonical_sharding(name: str, weight: WeightSpec, layer: LayerSpec | None) -> Sharding | None:
    """Return None if `name`, which is the weight's name within its layer, is not canonical."""
    if layer is None and name in ("embedding", "head"):
        return "vocabulary"
    name, shape = name.removesuffix("_bias"), weight.shape
    if name in _REPLICATED or weight.role == "norm":
        return "replicated"
    if layer is None:
        return None
    if weight.role == "bias" and name in ("attention_output", "recurrent_output", "down"):
        return "first_rank"
    if name in _MLP_AXES:
        axis, parts = _MLP_AXES[name]
        return mlp_split(axis, *[shape[axis] // parts] * parts)
    if isinstance(layer, RecurrentSpec):
        return _recurrent_splits(layer).get(name)
    return _attention_split(name, shape, layer)


def _attention_split(name: str, shape: Sequence[int], layer: LayerSpec) -> Split | None:
    match name, layer:
        case "attention_output", AttentionSpec() | EncoderAttentionSpec() | LatentAttentionSpec():
            return attention_output_split(layer.num_heads, shape[1])
        case "qkv", AttentionSpec():
            sections = qkv_split(layer).sections
            has_gate = shape[0] > (layer.num_heads + 2 * layer.num_kv_heads) * layer.head_size
            return Split(0, (*sections, sections[0]) if has_gate else sections)
        case "qkv", EncoderAttentionSpec():
            return Split(0, (_heads(layer.num_heads, layer.head_size),) * 3)
        case "query", LatentAttentionSpec(num_heads=count, rope_size=rotated):
            return Split(0, (_heads(count, shape[0] // count - rotated), _heads(count, rotated)))
        case "key_up" | "value_up", LatentAttentionSpec():
            return Split(0, (_heads(layer.num_heads, 1),))
    return None


def _recurrent_splits(layer: RecurrentSpec) -> dict[str, Split]:
    noun = "recurrent heads"
    keys = Section(layer.num_groups, layer.key_size, noun=f"groups of {noun}", may_repeat=True)
    values = Section(layer.num_heads, layer.value_size, noun=noun)
    heads = Section(layer.num_heads, noun=noun)
    is_delta = isinstance(layer, GatedDeltaSpec)
    convolved = (keys, keys, values) if is_delta else (values, keys, keys)
    return {
        "recurrent_input": Split(0, (values, *convolved, *[heads] * (2 if is_delta else 1))),
        "taps": Split(1, convolved),
        "rates": Split(1, (heads,)),
        "recurrent_output": Split(1, (values,)),
    }


def _heads(count: int, width: int) -> Section:
    return Section(count, width, noun="attention heads")
