"""The cache by itself."""

from __future__ import annotations

from itertools import product

import torch

from bedplate.plugin import PLAIN_LAYOUT
from bedplate_testing.kit.blocks import make_mark, mark_blocks, read_blocks, require_same_blocks
from bedplate_testing.kit.lab import Lab
from bedplate_testing.kit.spy import Parts
from bedplate_testing.kit.tolerance import require_close, to_host, tolerance_for
from bedplate_testing.kit.verdict import CheckError

# Reading every block after writing each is quadratic, and small blocks are many.
_MOST_WRITTEN_BLOCKS = 32


def check_cache(lab: Lab) -> None:
    rig = lab.warm_rig()
    for job in (_write_each_block, _copy_blocks, _change_what_was_read, _look_at_plain_layers):
        rig.call(job)


def _write_each_block(parts: Parts) -> None:
    cache = parts.cache
    mark_blocks(parts)
    before = read_blocks(parts)
    blocks = sorted({*range(cache.num_blocks)[:_MOST_WRITTEN_BLOCKS], cache.num_blocks - 1})
    places = product(range(len(cache.layers)), [*blocks, cache.scratch_block])
    for seed, (layer, block) in enumerate(places, start=1 << 30):
        mark = torch.stack(make_mark(parts, layer, seed))
        cache.write_block(layer, block, *mark.clone())
        after = read_blocks(parts)
        name = f"the scratch block of layer {layer}"
        if block != cache.scratch_block:
            name = f"block {block} of layer {layer}"
            expected = f"Reading {name} gives what was written"
            require_close(
                after[layer, block], mark.float(), tolerance_for(parts.config).op, expected
            )
            before[layer, block] = after[layer, block]
        require_same_blocks(before, after, f"Writing {name} touches no other.")


def _copy_blocks(parts: Parts) -> None:
    pairs = [(0, parts.cache.num_blocks - 1), (2, 1), (0, 3)]
    wanted = read_blocks(parts)
    for source, target in pairs:
        wanted[:, target] = wanted[:, source]
    parts.cache.copy_blocks(pairs)
    if not torch.equal(actual := read_blocks(parts), wanted):
        layer, block, *_ = (actual != wanted).nonzero()[0].tolist()
        raise CheckError(
            f"copy_blocks({pairs}) copies each pair in every layer, and touches nothing else.",
            f"Block {block} of layer {layer} is wrong.",
            "Cache.copy_blocks",
        )


def _change_what_was_read(parts: Parts) -> None:
    before = read_blocks(parts)
    for tensor in parts.cache.read_block(0, 0):
        tensor.zero_()
    expected = "read_block returns copies, so changing them leaves the cache alone."
    require_same_blocks(before, read_blocks(parts), expected)


def _look_at_plain_layers(parts: Parts) -> None:
    """Runners rely on this layout to borrow the cache."""
    if parts.cache.layout != PLAIN_LAYOUT:
        return
    for layer, blocks in enumerate(read_blocks(parts)):
        for side, tensor in enumerate(parts.cache.layers[layer]):
            wanted = blocks[:, side]
            if len(tensor) != len(wanted) + 1 or not torch.equal(to_host(tensor)[:-1], wanted):
                raise CheckError(
                    "In the plain layout, a layer is keys and values, each "
                    f"{[len(wanted) + 1, *wanted.shape[1:]]}, and read_block agrees with them.",
                    f"Layer {layer} has a tensor of shape {list(tensor.shape)} that differs.",
                    "Capabilities.cache_layout: give any other layout a tag of its own",
                )
