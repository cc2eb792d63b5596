"""The cache: for each layer, keys and values as `[slots, kv_heads, head_size]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from bedplate.plugin import AttentionSpec, Cache, CacheCost, Config
from bedplate_hpu.defragmenter import SWAP_SIZES, BlockPlaces
from bedplate_hpu.device import LAYOUT

_DTYPE = torch.bfloat16


class LayerCache(NamedTuple):
    keys: Tensor
    values: Tensor
    block_size: int


def as_blocks(slots: Tensor, block_size: int) -> Tensor:
    return slots.view(-1, block_size, *slots.shape[1:])


def _specs(config: Config) -> Sequence[AttentionSpec]:
    return cast("Sequence[AttentionSpec]", config.model.layers)


def cache_cost(config: Config) -> CacheCost:
    features = sum(spec.num_kv_heads * spec.head_size for spec in _specs(config))
    block_bytes = 2 * config.settings.block_size * features * _DTYPE.itemsize
    return CacheCost(fixed_bytes=block_bytes, bytes_per_block=block_bytes)


class HpuCache(Cache):
    """The scratch block is the pad block, the last one. It never moves."""

    layers: Sequence[LayerCache]

    def __init__(self, config: Config, torch_device: str, num_blocks: int) -> None:
        block_size = config.settings.block_size

        def slots(spec: AttentionSpec) -> Tensor:
            shape = ((num_blocks + 1) * block_size, spec.num_kv_heads, spec.head_size)
            return torch.zeros(shape, dtype=_DTYPE, device=torch_device)

        layers = [LayerCache(slots(spec), slots(spec), block_size) for spec in _specs(config)]
        super().__init__(
            layout=LAYOUT,
            num_blocks=num_blocks,
            block_size=block_size,
            size_bytes=sum(layer.keys.nbytes + layer.values.nbytes for layer in layers),
            layers=layers,
        )
        self.torch_device = torch_device
        self.places = BlockPlaces()

    @property
    def pad_slot(self) -> int:
        return self.scratch_block * self.block_size

    def read_block(self, layer: int, block: int) -> tuple[Tensor, Tensor]:
        place = self._indices([self.places[block]])
        keys, values = (blocks.index_select(0, place).cpu()[0] for blocks in self._blocks(layer))
        return keys, values

    def write_block(self, layer: int, block: int, keys: Tensor, values: Tensor) -> None:
        place = self._indices([self.places[block]])
        for blocks, given in zip(self._blocks(layer), (keys, values), strict=True):
            blocks.index_copy_(0, place, given[None].to(_DTYPE).to(self.torch_device))

    def swap(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Exchange the contents of these places, and note where their blocks now lie."""
        size = next(size for size in SWAP_SIZES if size >= len(pairs))
        padded = [*pairs, *[(self.scratch_block, self.scratch_block)] * (size - len(pairs))]
        sources = self._indices([place for pair in padded for place in pair])
        targets = self._indices([place for pair in padded for place in reversed(pair)])
        for layer in range(len(self.layers)):
            for blocks in self._blocks(layer):
                blocks.index_copy_(0, targets, blocks.index_select(0, sources))
        self.places.swap(pairs)

    def _blocks(self, layer: int) -> list[Tensor]:
        return [as_blocks(slots, self.block_size) for slots in self.layers[layer][:2]]

    def _indices(self, places: Sequence[int]) -> Tensor:
        return torch.tensor(places).to(self.torch_device)
