import pytest

from bedplate.plugin import SequenceShape, Step
from bedplate_hpu.buckets import Buckets, DecodeBucket, Limits, PromptBucket
from bedplate_hpu.cache import HpuCache
from bedplate_hpu.chunks import split_step
from bedplate_hpu.options import HpuOptions
from bedplate_hpu.padding import pad_decodes, pad_prompt
from bedplate_hpu.passes import decode_passes

DECODES = Step(
    token_ids=[7, 8], query_lens=[1, 1], cached_lens=[5, 0], block_tables=[[3, 1], [0]], rows=[0, 1]
)


@pytest.fixture
def cache(make_config):
    """Ten blocks of four, so the pad block is 10 and its slots are 40 to 43."""
    return HpuCache(make_config(layers=1, kv_heads=1, head_size=2, block_size=4), "cpu", 10)


def chunks_of(step, cache):
    return split_step(step, cache.block_size, cache.places)


def test_decodes_cycle_their_padding_through_the_pad_block(cache):
    batch = pad_decodes(chunks_of(DECODES, cache), DecodeBucket(8, 5), cache, contiguous=False)
    [metadata] = batch.attention
    assert batch.token_ids.tolist() == [7, 8, 0, 0, 0, 0, 0, 0]
    assert batch.positions.tolist() == [5, 0, 0, 0, 0, 0, 0, 0]
    assert metadata.slots.tolist() == [5, 0, 40, 41, 42, 43, 40, 41]
    assert metadata.blocks.tolist() == [3, 1, 0, 10, 10]
    assert metadata.owners.tolist() == [0, 0, 1, 8, 8]
    assert metadata.usage.tolist() == [6, 2, 1, 0, 0]


def test_contiguous_decodes_describe_the_start_of_the_cache(cache):
    batch = pad_decodes(chunks_of(DECODES, cache), DecodeBucket(2, 5), cache, contiguous=True)
    [metadata] = batch.attention
    assert metadata.blocks is None
    assert metadata.owners.tolist() == [1, 0, 2, 0, 2]
    assert metadata.usage.tolist() == [1, 2, 0, 6, 0]


def test_a_prompt_pads_with_the_pad_blocks_ids(cache):
    step = Step(token_ids=[7, 8], query_lens=[2], cached_lens=[3], block_tables=[[3, 1]], rows=[1])
    batch = pad_prompt(*chunks_of(step, cache), PromptBucket(4, 2), 1, cache)
    [metadata] = batch.attention
    assert metadata.slots.tolist() == [15, 4, 40, 41]
    assert metadata.context.tolist() == [3, 1, 10]
    assert (metadata.cached_len.tolist(), batch.rows.tolist()) == ([3], [1])


def test_a_dummy_batch_is_one_token_in_the_pad_block(cache):
    chunks = chunks_of(Step.made_up([SequenceShape(query_len=1)], cache), cache)
    buckets = Buckets(Limits(4, 40, 16, 8, 10), HpuOptions())
    [only] = decode_passes(chunks, buckets, len)
    assert only.bucket == DecodeBucket(batch=1, blocks=1)
    [metadata] = pad_decodes(only.chunks, only.bucket, cache, contiguous=False).attention
    assert (metadata.slots.tolist(), metadata.blocks.tolist()) == ([40], [10])
