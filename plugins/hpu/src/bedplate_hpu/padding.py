"""A pass as device tensors of a bucket's shape. All padding writes to the pad block or row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bedplate.plugin import Batch, SequenceRun
from bedplate_hpu.buckets import DecodeBucket, PromptBucket
from bedplate_hpu.cache import HpuCache
from bedplate_hpu.chunks import Chunk


class Shared(NamedTuple):
    """What all the layers of a pass read, made once on the card."""

    masks: dict[int | None, Tensor | None]
    """By sliding window. A prompt's is `[queries, keys]`, true where a query sees a key, or None
    if it is causal. That of decodes is `[blocks, block_size]`, true where a slot is hidden."""
    owned_by: Tensor | None
    """For decodes, `[blocks, batch]`: 1 at each block's sequence."""
    rotations: dict[str, tuple[Tensor, Tensor]]
    """By rotary table: cosines and sines, each `[tokens, 1, size]`."""


class PromptMetadata(NamedTuple):
    slots: Tensor
    context: Tensor | None
    """The blocks that hold the cached tokens. None for a fresh prompt."""
    cached_len: Tensor
    """A tensor, since a graph would be compiled again for each value of an int."""
    last_visible: Tensor | None = None
    """With "image-attention", for each token: the last of the pass's tokens that it sees."""
    shared: Shared | None = None


class DecodeMetadata(NamedTuple):
    """All block tables as one list."""

    slots: Tensor
    blocks: Tensor | None
    """None in contiguous mode, where the list is the start of the cache."""
    owners: Tensor
    """For each block, its sequence's row. Padding belongs to the row after the last."""
    usage: Tensor
    """For each block, the owner's tokens from the block's start on, later blocks' included."""
    shared: Shared | None = None


def pad_prompt(chunk: Chunk | None, bucket: PromptBucket, num_rows: int, cache: HpuCache) -> Batch:
    """Without a chunk, it is all padding."""
    cached_len = chunk.cached_len if chunk else 0
    token_ids, positions, slots = _pad_tokens([chunk] if chunk else [], bucket.query, cache)
    context = last_visible = None
    if "image-attention" in cache.config.features:
        own = [last - cached_len for last in chunk.last_visible] if chunk else []
        last_visible = _upload([*own, *range(len(own), bucket.query)], bucket.query, 0, cache)
    if bucket.blocks:
        # One more than the whole blocks, since the context may end inside a block.
        count = bucket.blocks + 1
        context = _upload(chunk.places[:count] if chunk else [], count, cache.scratch_block, cache)
    return Batch(
        token_ids=token_ids,
        positions=positions,
        rows=_upload(chunk.rows if chunk else [], num_rows, 0, cache),
        attention=(
            PromptMetadata(slots, context, _upload([], 1, cached_len, cache), last_visible),
        ),
        rope_rows=_pad_rope_rows([chunk] if chunk else [], bucket.query, cache),
        runs=_pad_run([chunk] if chunk else [], 1, bucket.query, cache),
    )


def pad_decodes(
    chunks: Sequence[Chunk], bucket: DecodeBucket, cache: HpuCache, *, contiguous: bool
) -> Batch:
    token_ids, positions, slots = _pad_tokens(chunks, bucket.batch, cache)
    entries = [
        (place, row, chunk.cached_len + 1 - index * cache.block_size)
        for row, chunk in enumerate(chunks)
        for index, place in enumerate(chunk.places)
    ]
    unowned = (cache.scratch_block, bucket.batch, 0)
    if contiguous:
        by_place = {entry[0]: entry for entry in entries}
        entries = [by_place.get(place, unowned) for place in range(bucket.blocks)]
    blocks, owners, usage = (
        _upload([entry[column] for entry in entries], bucket.blocks, fill, cache)
        for column, fill in enumerate(unowned)
    )
    return Batch(
        token_ids=token_ids,
        positions=positions,
        rows=_upload(range(bucket.batch), bucket.batch, 0, cache),
        attention=(DecodeMetadata(slots, None if contiguous else blocks, owners, usage),),
        runs=_pad_run(chunks, bucket.batch, 1, cache),
        rope_rows=_pad_rope_rows(chunks, bucket.batch, cache),
    )


def _pad_rope_rows(chunks: Sequence[Chunk], length: int, cache: HpuCache) -> Tensor | None:
    if not cache.config.has_rope_rows:
        return None
    rows: list[int] = []
    for chunk in chunks:
        rows += chunk.rope_rows or range(chunk.cached_len, chunk.cached_len + len(chunk.token_ids))
    return _upload(rows, length, 0, cache)


def _pad_run(
    chunks: Sequence[Chunk], count: int, length: int, cache: HpuCache
) -> tuple[SequenceRun, ...]:
    if not cache.model.needs_runs:
        return ()
    lens = _upload([len(chunk.token_ids) for chunk in chunks], count, 1, cache)
    slots = _upload([chunk.state_slot for chunk in chunks], count, cache.scratch_slot, cache)
    return (SequenceRun(length, lens, slots),)


def _pad_tokens(
    chunks: Sequence[Chunk], length: int, cache: HpuCache
) -> tuple[Tensor, Tensor, Tensor]:
    size = cache.block_size
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    for chunk in chunks:
        span = range(chunk.cached_len, chunk.cached_len + len(chunk.token_ids))
        token_ids += chunk.token_ids
        positions += span
        slots += (chunk.places[position // size] * size + position % size for position in span)
    slots += (cache.pad_slot + index % size for index in range(length - len(slots)))
    return (
        _upload(token_ids, length, 0, cache),
        _upload(positions, length, 0, cache),
        _upload(slots, length, 0, cache),
    )


def _upload(values: Sequence[int], length: int, fill: int, cache: HpuCache) -> Tensor:
    padded = [*values, *[fill] * (length - len(values))]
    return torch.tensor(padded, dtype=torch.int64).to(cache.torch_device)
