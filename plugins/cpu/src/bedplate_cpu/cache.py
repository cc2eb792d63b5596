"""The KV cache, in the layout that `native/layout.h` describes."""

from __future__ import annotations

import torch
from torch import Tensor

from bedplate.plugin import AttentionSpec, Cache, CacheCost, Config
from bedplate_cpu import _native
from bedplate_cpu.pages import map_pages

LAYOUT = "cpu-strips"


def cache_cost(config: Config) -> CacheCost:
    block_bytes = sum(_layer_bytes(config, spec, 1) for spec in _specs(config))
    return CacheCost(fixed_bytes=block_bytes, bytes_per_block=block_bytes)


class CpuCache(Cache):
    """Its `layers` are just numbers, so a recorded step holds no address of any cache."""

    def __init__(self, config: Config, num_blocks: int) -> None:
        self._specs = _specs(config)
        self._dtype: torch.dtype = getattr(torch, config.kv_cache_dtype)
        sizes = [_layer_bytes(config, spec, num_blocks + 1) for spec in self._specs]
        super().__init__(
            layout=LAYOUT,
            num_blocks=num_blocks,
            block_size=config.settings.block_size,
            size_bytes=sum(sizes),
            layers=range(len(sizes)),
        )
        pages = map_pages(self.size_bytes, "the KV cache")
        element = _native.Element[config.kv_cache_dtype]
        self.native = _native.KvCache(element, num_blocks + 1, self.block_size)
        self._storage: list[Tensor] = []
        for spec, size in zip(self._specs, sizes, strict=True):
            layer, pages = pages[:size], pages[size:]
            self.native.add_layer(spec.num_kv_heads, spec.head_size, layer)
            elements = torch.from_numpy(layer).view(self._dtype)
            self._storage.append(elements.view(num_blocks + 1, spec.num_kv_heads, -1))

    def read_block(self, layer: int, block: int) -> tuple[Tensor, Tensor]:
        keys, values = (
            view.clone(memory_format=torch.contiguous_format) for view in self._views(layer, block)
        )
        return keys.flatten(0, 1), values

    def write_block(self, layer: int, block: int, keys: Tensor, values: Tensor) -> None:
        for view, given in zip(self._views(layer, block), (keys, values), strict=True):
            view.copy_(given.reshape(view.shape))

    def close(self) -> None:
        super().close()
        self._storage.clear()
        vars(self).pop("native", None)

    def _views(self, layer: int, block: int) -> tuple[Tensor, Tensor]:
        """Return keys as `[strips, strip, heads, size]` and values as `[tokens, heads, size]`."""
        heads, size = self._specs[layer].num_kv_heads, self._specs[layer].head_size
        stored, num_keys = self._storage[layer][block], self.block_size * size
        keys = stored[:, :num_keys].view(heads, -1, size, _native.STRIP)
        values = stored[:, num_keys:].view(heads, self.block_size, -1)[..., :size]
        return keys.permute(1, 3, 0, 2), values.transpose(0, 1)


def _specs(config: Config) -> list[AttentionSpec]:
    """Other kinds of layer were refused when the config was adjusted."""
    return [layer for layer in config.model.layers if isinstance(layer, AttentionSpec)]


def _layer_bytes(config: Config, spec: AttentionSpec, blocks: int) -> int:
    element, block_size = _native.Element[config.kv_cache_dtype], config.settings.block_size
    return _native.kv_layer_bytes(element, blocks, block_size, spec.num_kv_heads, spec.head_size)
