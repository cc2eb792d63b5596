"""The cache in the plain layout."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from bedplate.plugin import PLAIN_LAYOUT, AttentionSpec, Cache, CacheCost, Config, UnsupportedError


def _block_shapes(config: Config) -> list[tuple[int, int, int]]:
    shapes = []
    for layer in config.model.layers:
        if not isinstance(layer, AttentionSpec):
            raise UnsupportedError(
                f"The reference cache cannot hold a {type(layer).__name__} layer. "
                "Choose a device that supports this model."
            )
        shapes.append((config.settings.block_size, layer.num_kv_heads, layer.head_size))
    return shapes


def _dtype(config: Config) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, config.kv_cache_dtype)
    return dtype


def reference_cache_cost(config: Config) -> CacheCost:
    block_bytes = 2 * _dtype(config).itemsize * sum(map(math.prod, _block_shapes(config)))
    return CacheCost(fixed_bytes=block_bytes, bytes_per_block=block_bytes)


class ReferenceCache(Cache):
    def __init__(self, config: Config, torch_device: str, num_blocks: int) -> None:
        def blocks(shape: tuple[int, ...]) -> Tensor:
            return torch.empty(num_blocks + 1, *shape, dtype=_dtype(config), device=torch_device)

        layers = [(blocks(shape), blocks(shape)) for shape in _block_shapes(config)]
        super().__init__(
            layout=PLAIN_LAYOUT,
            num_blocks=num_blocks,
            block_size=config.settings.block_size,
            size_bytes=sum(tensor.nbytes for layer in layers for tensor in layer),
            layers=layers,
        )

    def read_block(self, layer: int, block: int) -> tuple[Tensor, Tensor]:
        keys, values = self.layers[layer]
        return keys[block].to("cpu", copy=True), values[block].to("cpu", copy=True)

    def write_block(self, layer: int, block: int, keys: Tensor, values: Tensor) -> None:
        for stored, given in zip(self.layers[layer], (keys, values), strict=True):
            stored[block].copy_(given)
