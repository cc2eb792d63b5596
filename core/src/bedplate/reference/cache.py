"""The KV cache and recurrent state as torch tensors, and their cost."""

from __future__ import annotations

import math
from functools import partial
from itertools import starmap

import torch
from torch import Tensor

from bedplate.plugin import PLAIN_LAYOUT, AttentionSpec, Cache, CacheCost, Config


def _dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def reference_cache_cost(config: Config) -> CacheCost:
    size = sum(math.prod(shape) for layer in config.model.layers for shape in layer.token_shapes)
    block_bytes = config.settings.block_size * size * _dtype(config.kv_cache_dtype).itemsize
    return CacheCost(fixed_bytes=block_bytes + config.state_bytes, bytes_per_block=block_bytes)


class ReferenceCache(Cache):
    """A cache in `PLAIN_LAYOUT`."""

    def __init__(self, config: Config, torch_device: str, num_blocks: int) -> None:
        def empty(dtype: str, *shape: int) -> Tensor:
            return torch.empty(shape, dtype=_dtype(dtype), device=torch_device)

        blocks = partial(empty, config.kv_cache_dtype, num_blocks + 1, config.settings.block_size)
        slots = partial(empty, config.settings.mamba_cache_dtype, config.num_state_slots + 1)
        layers = [
            (*starmap(blocks, spec.token_shapes), *starmap(slots, spec.state_shapes))
            for spec in config.model.layers
        ]
        size_bytes = sum(tensor.nbytes for layer in layers for tensor in layer)
        for index, spec in enumerate(config.model.layers):
            if isinstance(spec, AttentionSpec) and spec.kv_source is not None:
                layers[index] = layers[spec.kv_source]
        super().__init__(
            config, layout=PLAIN_LAYOUT, num_blocks=num_blocks, size_bytes=size_bytes, layers=layers
        )

    def read_block(self, layer: int, block: int) -> tuple[Tensor, Tensor]:
        keys, values = self.layers[layer]
        return keys[block].to("cpu", copy=True), values[block].to("cpu", copy=True)

    def write_block(self, layer: int, block: int, keys: Tensor, values: Tensor) -> None:
        for stored, given in zip(self.layers[layer], (keys, values), strict=True):
            stored[block].copy_(given)
