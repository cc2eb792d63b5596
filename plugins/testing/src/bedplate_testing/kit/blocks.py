"""Marking a cache's blocks, and seeing what has changed since."""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from bedplate.plugin import DTYPE_BYTES, Step
from bedplate_testing.kit.spy import Parts
from bedplate_testing.kit.tolerance import to_host
from bedplate_testing.kit.verdict import CheckError, expecting

_CACHE_METHODS = "Cache.read_block and Cache.write_block"


def make_mark(parts: Parts, layer: int, seed: int) -> list[Tensor]:
    """Return keys and values for one block.

    They are whole numbers, which every dtype holds exactly. They are also larger than real keys
    and values, so attention that reads one by mistake is far off.
    """
    generator = torch.Generator().manual_seed(seed)
    name = parts.config.kv_cache_dtype
    dtype = getattr(torch, name) if name in DTYPE_BYTES else torch.bfloat16
    return [
        torch.randint(-15, 16, (parts.cache.block_size, *shape), generator=generator).to(dtype)
        for shape in parts.config.model.layers[layer].token_shapes
    ]


def mark_blocks(parts: Parts, blocks: Iterable[int] | None = None) -> None:
    """Fill these blocks, or all that requests own, as if earlier requests had left them."""
    cache = parts.cache
    chosen = range(cache.num_blocks) if blocks is None else blocks
    with expecting("Blocks can be written.", _CACHE_METHODS):
        for seed, (layer, block) in enumerate(product(cache.paged_layers, chosen)):
            cache.write_block(layer, block, *make_mark(parts, layer, seed))


def read_blocks(parts: Parts, blocks: Sequence[int] | None = None) -> Tensor:
    """Return these blocks, or all that requests own: `[layer, block, 2, row, head, feature]`."""
    cache = parts.cache
    chosen = range(cache.num_blocks) if blocks is None else blocks
    parts.device.synchronize()
    with expecting("Blocks can be read.", _CACHE_METHODS):
        stored = [
            to_host(torch.stack(cache.read_block(layer, block)))
            for layer, block in product(range(len(cache.layers)), chosen)
        ]
        return torch.unflatten(torch.stack(stored), 0, (len(cache.layers), -1))


def require_same_blocks(before: Tensor, after: Tensor, expected: str) -> None:
    changed = (before != after) & ~(before.isnan() & after.isnan())
    if changed.any():
        places = changed.flatten(4).any(dim=4).any(dim=2).nonzero().tolist()
        layer, block, row = places[0]
        raise CheckError(
            expected,
            f"Row {row} of block {block} in layer {layer} changed. "
            f"Rows that changed in all: {len(places)}.",
        )


class Watch:
    """Marks every block, and from then on notices changes to them and to the host's generators."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        mark_blocks(parts)
        self._blocks = read_blocks(parts)
        self._generators = _generator_states()

    def require_untouched(self, what: str, step: Step | None = None) -> None:
        """`what` has just run. A real `step` may write from its first new token on."""
        for name, state in _generator_states().items():
            if state != self._generators[name]:
                raise CheckError(
                    f"The host's random state is the same after {what}.",
                    f"The global generator of {name} moved.",
                    "calls that seed or draw from a global generator: use one of your own",
                )
        before, self._blocks = self._blocks, read_blocks(self._parts)
        size = self._parts.cache.block_size
        for cached, table in zip(step.cached_lens, step.block_tables, strict=True) if step else ():
            for index, block in enumerate(table):
                own = (slice(None), block, slice(None), slice(max(0, cached - index * size), None))
                before[own] = self._blocks[own]
        require_same_blocks(before, self._blocks, f"Live blocks are the same after {what}.")


def _generator_states() -> dict[str, object]:
    return {
        "random": random.getstate(),
        "numpy": pickle.dumps(np.random.get_state()),
        "torch": torch.get_rng_state().numpy().tobytes(),
    }
