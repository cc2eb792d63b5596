"""Fitting a step's sequences into buckets."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from bedplate_hpu.buckets import Bucket, Buckets
from bedplate_hpu.chunks import Chunk


class Pass(NamedTuple):
    bucket: Bucket
    chunks: Sequence[Chunk] = ()
    """One prompt's, or some decodes'. With none, the pass is all padding."""
    is_miss: bool = False
    """Its bucket had to be added."""


def prompt_passes(chunk: Chunk, buckets: Buckets, block_size: int) -> Iterator[Pass]:
    """Cutting a prompt costs another pass, where a new bucket would cost a compile."""
    while chunk.token_ids:
        shape = len(chunk.token_ids), chunk.context_blocks(block_size)
        found = buckets.for_prompt(*shape)
        if found and not chunk.longest_cut(found.query):  # An image is longer than the bucket.
            found = None
        bucket = found or buckets.add_prompt(*shape)
        first, chunk = chunk.cut(chunk.longest_cut(bucket.query))
        yield Pass(bucket, [first], is_miss=found is None)


def decode_passes(
    chunks: Sequence[Chunk], buckets: Buckets, count_blocks: Callable[[Sequence[Chunk]], int]
) -> Iterator[Pass]:
    """Halve a batch until it fits. Only a sequence that fits nothing by itself is a miss."""
    if not chunks:
        return
    shape = len(chunks), count_blocks(chunks)
    if bucket := buckets.for_decode(*shape):
        yield Pass(bucket, chunks)
    elif buckets.for_decode(1, max(count_blocks([chunk]) for chunk in chunks)):
        middle = len(chunks) // 2
        yield from decode_passes(chunks[:middle], buckets, count_blocks)
        yield from decode_passes(chunks[middle:], buckets, count_blocks)
    else:
        yield Pass(buckets.add_decode(*shape), chunks, is_miss=True)
