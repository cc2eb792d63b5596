"""The cache. Each layer has tensors of its own, which are just as large as it needs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bedplate.plugin import Cache, CacheCost, Config, LatentAttentionSpec, LayerSpec
from bedplate_hpu.defragmenter import SWAP_SIZES, BlockPlaces
from bedplate_hpu.device import LAYOUT
from bedplate_hpu.fp8.plan import Fp8Plan, cache_scaling
from bedplate_hpu.slots import STATIC_SCALE_BYTES, Slots, make_slots, slot_bytes


class LayerCache(NamedTuple):
    keys: Slots
    values: Slots | None = None
    """None in latent attention, whose one head of keys is the latent and then the rotated key."""


def _stored_shapes(spec: LayerSpec) -> Sequence[tuple[int, int]]:
    if isinstance(spec, LatentAttentionSpec):
        return [(1, spec.latent_size + spec.rope_size)]
    return spec.token_shapes


def cache_cost(config: Config) -> CacheCost:
    token_bytes = scale_bytes = 0
    for layer, spec in enumerate(config.model.layers):
        scaling = cache_scaling(config, layer)
        for shape in _stored_shapes(spec):
            token_bytes += slot_bytes(*shape, scaling)
            scale_bytes += STATIC_SCALE_BYTES * (scaling == "static")
    block_bytes = config.settings.block_size * token_bytes
    fixed_bytes = block_bytes + scale_bytes + config.state_bytes
    return CacheCost(fixed_bytes=fixed_bytes, bytes_per_block=block_bytes)


class HpuCache(Cache):
    """The scratch block is the pad block, the last one. It never moves, and nor does any state.

    A recurrent layer has the plain layout: a row for each sequence, and a last one for padding.
    """

    def __init__(
        self, config: Config, torch_device: str, num_blocks: int, plan: Fp8Plan | None = None
    ) -> None:
        """`plan` has the static scales, if the config asks for any."""
        self.config, settings = config, config.settings
        num_slots, rows = (num_blocks + 1) * settings.block_size, config.num_state_slots + 1
        state_dtype = getattr(torch, settings.mamba_cache_dtype)

        def layer(index: int, spec: LayerSpec) -> LayerCache | tuple[Tensor, ...]:
            shapes, scaling = _stored_shapes(spec), cache_scaling(config, index)
            scales = (plan.cache_scales(index) if plan and shapes else None) or (1, 1)
            paged = [
                make_slots((num_slots, *shape), settings.block_size, torch_device, scaling, scale)
                for shape, scale in zip(shapes, scales, strict=False)
            ]
            states = (
                torch.zeros(rows, *shape, dtype=state_dtype, device=torch_device)
                for shape in spec.state_shapes
            )
            return LayerCache(*paged) if paged else tuple(states)

        layers = [layer(index, spec) for index, spec in enumerate(config.model.layers)]
        super().__init__(
            config,
            layout=LAYOUT,
            num_blocks=num_blocks,
            size_bytes=sum(map(_size_of, layers)),
            layers=layers,
        )
        self.model = config.model
        self.torch_device = torch_device
        self.places = BlockPlaces()

    @property
    def pad_slot(self) -> int:
        return self.scratch_block * self.block_size

    def read_block(self, layer: int, block: int) -> tuple[Tensor, Tensor]:
        place = self._indices([self.places[block]])
        keys, values = self.layers[layer]
        first = keys.read(place).cpu()[0]
        if values is not None:
            return first, values.read(place).cpu()[0]
        _, (_, latent_size) = self.model.layers[layer].token_shapes
        return first[..., latent_size:], first[..., :latent_size]

    def write_block(self, layer: int, block: int, keys: Tensor, values: Tensor) -> None:
        first = self.places[block] * self.block_size
        slots, stored = self._indices(range(first, first + self.block_size)), self.layers[layer]
        parts = [torch.cat([values, keys], dim=-1)] if stored.values is None else [keys, values]
        for target, given in zip(stored, parts, strict=False):
            target.write(slots, given.bfloat16().to(self.torch_device))

    def copy_blocks(self, pairs: Iterable[tuple[int, int]]) -> None:
        if places := [(self.places[source], self.places[target]) for source, target in pairs]:
            self._move(places)

    def swap(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Exchange the contents of these places, and note where their blocks now lie."""
        size = next(size for size in SWAP_SIZES if size >= len(pairs))
        padded = [*pairs, *[(self.scratch_block, self.scratch_block)] * (size - len(pairs))]
        self._move(
            [move for first, second in padded for move in ((first, second), (second, first))]
        )
        self.places.swap(pairs)

    def _move(self, pairs: Sequence[tuple[int, int]]) -> None:
        sources, targets = (self._indices(places) for places in zip(*pairs, strict=True))
        for layer in self.paged_layers:
            for blocks in (x for slots in self.layers[layer] if slots for x in slots.by_block()):
                blocks.index_copy_(0, targets, blocks.index_select(0, sources))

    def _indices(self, places: Sequence[int]) -> Tensor:
        return torch.tensor(places).to(self.torch_device)


def _size_of(layer: LayerCache | tuple[Tensor, ...]) -> int:
    if isinstance(layer, LayerCache):
        return sum(slots.size_bytes for slots in layer if slots is not None)
    return sum(state.nbytes for state in layer)
