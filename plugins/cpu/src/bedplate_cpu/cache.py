"""The KV cache and the recurrent state, in the layouts that `native/layout.h` describes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from bedplate.plugin import (
    DTYPE_BYTES,
    Cache,
    CacheCost,
    Config,
    EncoderAttentionSpec,
    LatentAttentionSpec,
    LayerSpec,
    RecurrentSpec,
    ShortConvSpec,
)
from bedplate_cpu import _native
from bedplate_cpu._native import STRIP, Element, KvKind
from bedplate_cpu.integer_cache import IntegerBlock
from bedplate_cpu.pages import Bytes, discard_pages, map_pages, shrink_end_pages

LAYOUT = "cpu-strips"

_LARGEST_FLOAT8 = 448
_LARGEST_FLOAT16 = 65504

_PATCH_BLOCK = 256


class _Paging(NamedTuple):
    kind: KvKind
    element: Element
    heads: int
    head_size: int


def cache_cost(config: Config) -> CacheCost:
    block_bytes = sum(_page_bytes(config))
    return CacheCost(fixed_bytes=block_bytes + config.state_bytes, bytes_per_block=block_bytes)


class CpuCache(Cache):
    """Its `layers` are just numbers, so a recorded step holds no address of any cache."""

    def __init__(self, config: Config, num_blocks: int, num_slots: int | None = None) -> None:
        self._config = config
        specs, slots = config.model.layers, (num_slots or config.num_state_slots) + 1
        super().__init__(
            config,
            layout=LAYOUT,
            num_blocks=num_blocks,
            size_bytes=cache_cost(config).total_bytes(num_blocks),
            layers=range(len(specs)),
        )
        self.native = _native.KvCache(num_blocks + 1, self.block_size, slots)
        sizes, places = _page_bytes(config), _places(config)
        self._pages = [map_pages((num_blocks + 1) * size, "the KV cache") for size in sizes]
        for pages, size in zip(self._pages, sizes, strict=True):
            # Or the scratch block and the first request would each take 2 MiB of every layer.
            shrink_end_pages(pages, size)
        self._blocks: dict[int, Tensor] = {}
        self._states: list[Bytes] = []
        for layer, spec in enumerate(specs):
            if isinstance(spec, RecurrentSpec | ShortConvSpec):
                element = Element[config.settings.mamba_cache_dtype]
                pages = map_pages(slots * _slot_bytes(config, spec), "the recurrent state")
                self.native.add_recurrent(element, *_recurrence(spec), pages)
                self._states.append(pages.reshape(slots, -1))
            elif spec.token_shapes:
                paging, (group, page) = _paging(config, spec), places[layer]
                self.native.add_paged(*paging, self._pages[page], group)
                blocks = torch.from_numpy(self._pages[page]).view(num_blocks + 1, -1)
                own = blocks[:, : _block_bytes(config, spec)]
                self._blocks[layer] = own.view(num_blocks + 1, paging.heads, -1)
            else:
                self.native.add_uncached()

    def read_block(self, layer: int, block: int) -> tuple[Tensor, Tensor]:
        if integers := self._integers(layer, block):
            return integers.read()
        views, scales = self._views(layer, block)
        keys, values = (
            view.clone(memory_format=torch.contiguous_format).flatten(0, 1) for view in views
        )
        # A slot that was never written has a scale of 0.
        if scales is None or (
            keys.dtype == torch.float16 and ((scales == 1) | (scales == 0)).all()
        ):
            return keys, values
        return keys.float() * scales[0], values.float() * scales[1]

    def write_block(self, layer: int, block: int, keys: Tensor, values: Tensor) -> None:
        if integers := self._integers(layer, block):
            integers.write(keys, values)
            return
        views, scales = self._views(layer, block)
        for index, (view, given) in enumerate(zip(views, (keys, values), strict=True)):
            if scales is not None:
                scales[index] = _choose_scales(given, view.dtype)
                given = given.float() / scales[index]
            view.copy_(given.reshape(view.shape))
        if scales is not None and (scales != 1).any():
            self.native.note_scales(layer)

    def copy_blocks(self, pairs: Iterable[tuple[int, int]]) -> None:
        for source, target in pairs:
            for pages in self._pages:
                blocks = pages.reshape(self.num_blocks + 1, -1)
                blocks[target] = blocks[source]

    def copy_states(self, pairs: Iterable[tuple[int, int]]) -> None:
        for source, target in pairs:
            for slots in self._states:
                slots[target] = slots[source]

    def discard_blocks(self, first: int) -> None:
        for pages in self._pages:
            discard_pages(pages, first * len(pages) // (self.num_blocks + 1))

    def close(self) -> None:
        super().close()
        self._blocks.clear()
        self._pages.clear()
        self._states.clear()
        vars(self).pop("native", None)

    def _integers(self, layer: int, block: int) -> IntegerBlock | None:
        kind, _, _, size = _paging(self._config, self._config.model.layers[layer])
        if kind not in (KvKind.int16, KvKind.int8):
            return None
        stored = self._blocks[layer][block]
        return IntegerBlock(stored, getattr(torch, kind.name), self.block_size, size)

    def _views(self, layer: int, block: int) -> tuple[tuple[Tensor, Tensor], Tensor | None]:
        """Return the keys and values as `[strips, strip, heads, size]`, and any scales of both."""
        spec, stored = self._config.model.layers[layer], self._blocks[layer][block]
        kind, element, heads, size = _paging(self._config, spec)
        scales = None
        if kind is KvKind.scaled or element is Element.float16:
            stored, rest = stored[:, : -4 * self.block_size], stored[:, -4 * self.block_size :]
            scales = rest.view(torch.bfloat16).view(heads, 2, -1, 1).permute(1, 2, 0, 3)
        stored = stored.view(
            torch.float8_e4m3fn if kind is KvKind.scaled else getattr(torch, element.name)
        )
        if isinstance(spec, LatentAttentionSpec):
            tokens = stored.view(-1, STRIP, 1, size)
            return (tokens[..., spec.latent_size :], tokens[..., : spec.latent_size]), scales
        num_keys = self.block_size * size
        keys = stored[:, :num_keys].view(heads, -1, size, STRIP)
        values = stored[:, num_keys:].view(heads, self.block_size // STRIP, STRIP, -1)[..., :size]
        return (keys.permute(1, 3, 0, 2), values.permute(1, 2, 0, 3)), scales


def _choose_scales(heads: Tensor, dtype: torch.dtype) -> Tensor:
    """Return each head's scale, as `scale_for` in `native/kernels/kv_cache.h` does."""
    peaks = heads.float().abs().amax(dim=-1, keepdim=True).clamp(min=1e-20)
    if dtype != torch.float16:
        return peaks / _LARGEST_FLOAT8
    powers = (peaks.view(torch.int32) & 0x7F800000).view(torch.float32)
    return torch.where((peaks >= 2**-10) & (peaks <= _LARGEST_FLOAT16), 1, powers * 2**-14)


def _places(config: Config) -> dict[int, tuple[int, int]]:
    """Return each paged layer's cache group, and its page: its place among the group's layers.

    The layers of different groups take turns in the pages of a block.
    """
    ours = config.layer_range
    return {
        layer - ours.start: (number, page)
        for number, group in enumerate(config.cache_groups)
        for page, layer in enumerate(each for each in group.layers if each in ours)
    }


def _page_bytes(config: Config) -> list[int]:
    """Return the size of each page of a block."""
    sizes: dict[int, int] = {}
    for layer, (_, page) in _places(config).items():
        sizes[page] = max(sizes.get(page, 0), _block_bytes(config, config.model.layers[layer]))
    return list(sizes.values())


def _recurrence(spec: RecurrentSpec | ShortConvSpec) -> tuple[int, int, int, int, int]:
    if isinstance(spec, ShortConvSpec):
        return 1, 1, 0, spec.conv_size, spec.conv_width
    return spec.num_heads, spec.num_groups, spec.key_size, spec.value_size, spec.conv_width


def _paging(config: Config, spec: LayerSpec) -> _Paging:
    (heads, key_size), (_, value_size) = spec.token_shapes
    if config.kv_cache_dtype == "fp8":
        return _Paging(KvKind.scaled, Element.float32, heads, key_size)
    if config.kv_cache_dtype in ("int16", "int8"):
        return _Paging(KvKind[config.kv_cache_dtype], Element.float32, heads, key_size)
    element = Element[config.kv_cache_dtype]
    if isinstance(spec, LatentAttentionSpec):
        return _Paging(KvKind.latent, element, heads, key_size + value_size)
    return _Paging(KvKind.strips, element, heads, key_size)


def locate_patches(count: int, spec: EncoderAttentionSpec, *, is_exact: bool) -> _native.Sequences:
    """Return one sequence whose tokens all see each other, with a cache of one layer for it.

    That is twice as fast as an encoder's attention, which arranges the keys for each few queries.
    """
    kind = KvKind.strips if is_exact else KvKind.int16
    paging, blocks = (kind, Element.float32), -(-count // _PATCH_BLOCK)
    shape = spec.num_heads, spec.head_size
    size_bytes = _native.kv_layer_bytes(*paging, blocks, _PATCH_BLOCK, *shape)
    cache = _native.KvCache(blocks, _PATCH_BLOCK, 1)
    cache.add_paged(*paging, *shape, map_pages(size_bytes, "an image's keys and values"))
    return _native.Sequences(cache, [count], [0], [range(blocks)], [], [], [count - 1] * count)


def _block_bytes(config: Config, spec: LayerSpec) -> int:
    kind, element, heads, size = _paging(config, spec)
    return _native.kv_layer_bytes(kind, element, 1, config.settings.block_size, heads, size)


def _slot_bytes(config: Config, spec: LayerSpec) -> int:
    return sum(map(math.prod, spec.state_shapes)) * DTYPE_BYTES[config.settings.mamba_cache_dtype]
