"""Cache groups: layers that share a block table, and so keep the same tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from bedplate.plugin.spec import AttentionSpec, LayerSpec


@dataclass(frozen=True, kw_only=True)
class CacheGroup:
    """Layers that share a block table. All groups draw on one pool of blocks.

    A block holds one group's layers at a time, so it must be large enough for any of them.
    """

    layers: tuple[int, ...]
    """As the whole model numbers them."""
    window: int | None = None
    """If set, blocks that have left this window are freed. A table then names scratch for them."""


def group_layers(layers: Sequence[LayerSpec], max_model_len: int | None) -> tuple[CacheGroup, ...]:
    """Group the layers that have blocks by their windows, of which those below the length count.

    Groups are as large as the rarest kind of layer allows, so that a block suits them all.
    """
    kinds: dict[int | None, list[int]] = {}
    for index, layer in enumerate(layers):
        window = layer.sliding_window if isinstance(layer, AttentionSpec) else None
        if layer.token_shapes:
            slides = window and max_model_len and window < max_model_len
            kinds.setdefault(window if slides else None, []).append(index)
    size = min(map(len, kinds.values()), default=1)
    groups = tuple(
        CacheGroup(layers=tuple(members[start : start + size]), window=window)
        for window, members in kinds.items()
        for start in range(0, len(members), size)
    )
    return groups or (CacheGroup(layers=()),)
