"""The expected sizes and counts are vllm-gaudi's own output for the same limits."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bedplate import SettingsError
from bedplate_hpu.buckets import Buckets, Limits
from bedplate_hpu.chunks import Chunk
from bedplate_hpu.options import HpuOptions
from bedplate_hpu.passes import decode_passes, prompt_passes
from bedplate_hpu.ranges import exponential_range, linear_range, round_missed

SMALL = Limits(block_size=128, max_model_len=1024, max_tokens=1024, max_seqs=8, num_blocks=100)
LARGE = Limits(block_size=128, max_model_len=32768, max_tokens=8192, max_seqs=256, num_blocks=4146)


def axis(buckets, name):
    return sorted({getattr(bucket, name) for bucket in buckets})


def chunk(length, cached_len, block_size=128):
    places = range(-(-(length + cached_len) // block_size))
    return Chunk(
        token_ids=range(length),
        cached_len=cached_len,
        places=places,
        state_slot=0,
        rows=[],
        first_result=0,
    )


def count_blocks(chunks):
    return sum(len(each.places) for each in chunks)


def test_exponential_axes():
    buckets = Buckets(SMALL, HpuOptions())
    assert axis(buckets.prompts, "query") == [128, 256, 384, 512, 768, 896, 1024]
    assert axis(buckets.prompts, "blocks") == [0, 1, 2, 4, 7]
    assert axis(buckets.decodes, "batch") == [1, 2, 4, 6, 8]
    assert axis(buckets.decodes, "blocks") == [1, 8, 16, 24, 32, 48, 64]
    assert exponential_range(128, 128, 1024, 1) == [1024]


def test_linear_axes():
    buckets = Buckets(SMALL, HpuOptions(bucketing="linear"))
    assert axis(buckets.prompts, "query") == list(range(128, 1025, 128))
    assert axis(buckets.prompts, "blocks") == list(range(8))
    assert axis(buckets.decodes, "batch") == [1, 2, 4, 8]
    assert linear_range(1, 128, 128) == [1, 2, 4, 8, 16, 32, 64, 128]


def test_a_linear_axis_reaches_its_maximum():
    assert linear_range(1, 32, 100) == [1, 2, 4, 8, 16, 32, 64, 96, 100]


@pytest.mark.parametrize(
    ("limits", "bucketing", "counts"),
    [
        (SMALL, "exponential", (35, 19)),
        (SMALL, "linear", (64, 16)),
        (LARGE, "exponential", (120, 94)),
        (LARGE, "linear", (16321, 2390)),
    ],
)
def test_counts(limits, bucketing, counts):
    buckets = Buckets(limits, HpuOptions(bucketing=bucketing))
    assert (len(buckets.prompts), len(buckets.decodes)) == counts


def test_lookup_takes_the_first_that_fits():
    assert Buckets(SMALL, HpuOptions()).for_decode(5, 20) == (6, 24)


def test_contiguous_buckets_end_at_the_whole_cache():
    decodes = Buckets(SMALL, HpuOptions(contiguous=True)).decodes
    assert [bucket.batch for bucket in decodes if bucket.blocks == 100] == [1, 2, 4, 6, 8]
    assert axis(decodes, "blocks")[-1] == 100


def test_a_miss_adds_a_bucket_and_is_never_clamped():
    assert round_missed(4001, 32) == 4096
    buckets = Buckets(LARGE, HpuOptions(decode_blocks_max=16, prompt_context_max=4))
    decodes = [chunk(1, 20 * 128 - 1)] * 5
    assert [(p.bucket, p.is_miss) for p in decode_passes(decodes, buckets, count_blocks)] == [
        ((8, 160), True)
    ]
    assert not next(decode_passes(decodes, buckets, count_blocks)).is_miss
    [prompt] = prompt_passes(chunk(100, 9 * 128), buckets, 128)
    assert (prompt.bucket, prompt.is_miss) == ((160, 96), True)


def test_ranges_that_leave_no_decode_bucket_are_refused():
    with pytest.raises(SettingsError, match=r"Lower hpu\.decode_batch_min"):
        Buckets(LARGE, HpuOptions(decode_batch_min=64, decode_blocks_max=8))


def test_an_absurd_number_is_refused():
    with pytest.raises(SettingsError, match=r"buckets.*hpu\.bucketing=exponential"):
        Buckets(LARGE, HpuOptions(bucketing="linear", prompt_query_step=1))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(data=st.data(), bucketing=st.sampled_from(["exponential", "linear"]))
def test_no_step_within_the_limits_misses(data, bucketing):
    def number(most, least=1):
        return data.draw(st.integers(least, most))

    size = data.draw(st.sampled_from([64, 128, 200]))
    length = number(data.draw(st.sampled_from([300, 12000])), 2)
    tokens = number(3000)
    seqs = number(min(tokens, 70))
    buckets = Buckets(
        Limits(size, length, tokens, seqs, -(-length // size) + number(500, 0)),
        HpuOptions(bucketing=bucketing),
    )

    query = number(min(tokens, length))
    cached = data.draw(st.sampled_from([0, length - query, number(length - query, 0)]))
    passes = list(prompt_passes(chunk(query, cached, size), buckets, size))
    assert [token for each in passes for token in each.chunks[0].token_ids] == list(range(query))
    for bucket, [part], is_miss in passes:
        assert not is_miss
        assert len(part.token_ids) <= bucket.query
        assert part.cached_len <= ((bucket.blocks + 1) * size if bucket.blocks else 0)

    longest = data.draw(st.booleans())
    decodes = [
        chunk(1, length - 1 if longest else number(length - 1, 0), size)
        for _ in range(number(seqs))
    ]
    passes = list(decode_passes(decodes, buckets, count_blocks))
    assert [part for each in passes for part in each.chunks] == decodes
    for bucket, parts, is_miss in passes:
        assert not is_miss
        assert len(parts) <= bucket.batch
        assert count_blocks(parts) <= bucket.blocks
