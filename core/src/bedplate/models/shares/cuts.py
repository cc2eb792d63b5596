"""How each canonical weight is cut among the tensor ranks. Any other is whole on each."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bedplate.plugin import (
    AttentionSpec,
    EncoderAttentionSpec,
    GatedDeltaSpec,
    LatentAttentionSpec,
    LayerSpec,
    ModelSpec,
    RecurrentSpec,
    WeightSpec,
)

LAYER_WEIGHT = re.compile(r"layers\.(\d+)\.(.+)")


class Units(NamedTuple):
    """Things that no cut goes through."""

    number: int
    noun: str
    may_repeat: bool = False
    """Where there are fewer than ranks, neighbours get copies of one."""

    def suit(self, ranks: int) -> bool:
        return self.number % ranks == 0 or (self.may_repeat and ranks % self.number == 0)


class Section(NamedTuple):
    units: Units
    width: int = 1
    """Of one unit."""


class Cut(NamedTuple):
    axis: int
    sections: Sequence[Section]
    """They lie end to end along the axis, and a rank gets its share of each."""

    def spans(self, rank: int, ranks: int) -> Iterator[tuple[int, int]]:
        """Give the start and the length of each of a rank's pieces."""
        start = 0
        for (count, _, _), width in self.sections:
            yield start + rank * count // ranks * width, max(1, count // ranks) * width
            start += count * width


def find_cut(weight: WeightSpec, model: ModelSpec) -> Cut | None:
    """A bias has the cut of its matrix, even one along the inputs, an axis that it lacks."""
    if not (found := LAYER_WEIGHT.fullmatch(weight.name)):
        return None
    layer, name = model.layers[int(found[1])], found[2].removesuffix("_bias")
    if weight.role == "bias" and name in ("attention_output", "recurrent_output", "down"):
        return Cut(1, ())
    return _cut_of_mlp(name, weight.shape) or _cut_of_mixer(name, weight.shape, layer)


def _cut_of_mlp(name: str, shape: Sequence[int]) -> Cut | None:
    axes_and_parts = {
        "gate_up": (0, 2),
        "up": (0, 1),
        "down": (1, 1),
        "experts_gate_up": (1, 2),
        "experts_down": (2, 1),
    }
    if name not in axes_and_parts:
        return None
    axis, parts = axes_and_parts[name]
    return Cut(axis, [Section(Units(shape[axis] // parts, "features in an MLP"))] * parts)


def _cut_of_mixer(name: str, shape: Sequence[int], layer: LayerSpec) -> Cut | None:
    if isinstance(layer, RecurrentSpec):
        return _cuts_of_recurrence(layer).get(name)
    if not isinstance(layer, AttentionSpec | EncoderAttentionSpec | LatentAttentionSpec):
        return None
    heads = Units(layer.num_heads, "attention heads")
    if name == "attention_output":
        return Cut(1, [Section(heads, shape[1] // heads.number)])
    if isinstance(layer, LatentAttentionSpec):
        plain = Section(heads, shape[0] // heads.number - layer.rope_size)
        by_head = Cut(0, [Section(heads)])
        query = Cut(0, [plain, Section(heads, layer.rope_size)])
        return {"query": query, "key_up": by_head, "value_up": by_head}.get(name)
    if name != "qkv":
        return None
    kv_heads = heads
    if isinstance(layer, AttentionSpec):
        kv_heads = Units(layer.num_kv_heads, "KV heads", may_repeat=True)
    is_gated = shape[0] > (heads.number + 2 * kv_heads.number) * layer.head_size
    parts = [heads, kv_heads, kv_heads, *[heads] * is_gated]
    return Cut(0, [Section(units, layer.head_size) for units in parts])


def _cuts_of_recurrence(layer: RecurrentSpec) -> dict[str, Cut]:
    heads = Units(layer.num_heads, "recurrent heads")
    groups = Units(layer.num_groups, "groups of recurrent heads", may_repeat=True)
    keys, values, rate = (
        Section(groups, layer.key_size),
        Section(heads, layer.value_size),
        Section(heads),
    )
    if isinstance(layer, GatedDeltaSpec):
        convolved, rates = [keys, keys, values], [rate, rate]
    else:
        convolved, rates = [values, keys, keys], [rate]
    return {
        "recurrent_input": Cut(0, [values, *convolved, *rates]),
        "taps": Cut(1, convolved),
        "rates": Cut(1, [rate]),
        "recurrent_output": Cut(1, [values]),
    }
