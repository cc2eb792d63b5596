"""The cache: keys and values as `[kernel blocks, features / 16, rows, 16]`, and plain state."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch_npu
from torch import Tensor

from bedplate.plugin import Cache, Config
from bedplate_ascend.formats import NZ
from bedplate_npu310p.blocks import LANES, kernel_block_size

LAYOUT = "ascend-nz"


def make_pages(kernel_blocks: int, rows: int, features: int, torch_device: str) -> Tensor:
    pages: Tensor = torch_npu.empty_with_format(
        size=(kernel_blocks, features // LANES, rows, LANES),
        dtype=torch.float16,
        device=torch_device,
        acl_format=NZ,
    )
    # Kernels read whole tiles, where a masked NaN would still spoil the sum.
    return pages.zero_()


def _cut_states(config: Config, torch_device: str) -> list[Tensor]:
    """Return every layer's state tensors, which lie back to back in one buffer."""
    slots = config.num_state_slots + 1
    shapes = [(slots, *shape) for spec in config.model.layers for shape in spec.state_shapes]
    if not shapes:
        return []
    sizes = [math.prod(shape) for shape in shapes]
    buffer = torch.zeros(sum(sizes), dtype=torch.float16, device=torch_device)
    return [
        part.view(shape) for part, shape in zip(torch.split(buffer, sizes), shapes, strict=True)
    ]


class NzCache(Cache):
    layers: Sequence[tuple[Tensor, ...]]

    def __init__(self, config: Config, torch_device: str, num_blocks: int) -> None:
        block_size, rows = config.settings.block_size, kernel_block_size(config)
        self._ratio = block_size // rows
        self._specs = config.model.layers
        self._device = torch_device

        def pages(heads: int, size: int) -> Tensor:
            return make_pages((num_blocks + 1) * self._ratio, rows, heads * size, torch_device)

        states = iter(_cut_states(config, torch_device))
        layers = [
            (
                *(pages(*shape) for shape in spec.token_shapes),
                *(next(states) for _ in spec.state_shapes),
            )
            for spec in self._specs
        ]
        super().__init__(
            config,
            layout=LAYOUT,
            num_blocks=num_blocks,
            size_bytes=sum(tensor.nbytes for layer in layers for tensor in layer),
            layers=layers,
        )

    def read_block(self, layer: int, block: int) -> tuple[Tensor, Tensor]:
        shape = (self.block_size, *self._specs[layer].token_shapes[0])
        keys, values = (
            pages[block * self._ratio : (block + 1) * self._ratio].cpu().transpose(1, 2)
            for pages in self.layers[layer]
        )
        return keys.reshape(shape), values.reshape(shape)

    def write_block(self, layer: int, block: int, keys: Tensor, values: Tensor) -> None:
        first = block * self.block_size
        slots = torch.arange(first, first + self.block_size, dtype=torch.int32)
        torch_npu._npu_reshape_and_cache(
            key=keys.half().contiguous().to(self._device),
            value=values.half().contiguous().to(self._device),
            key_cache=self.layers[layer][0],
            value_cache=self.layers[layer][1],
            slot_indices=slots.to(self._device),
        )
