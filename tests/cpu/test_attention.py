import random
from itertools import pairwise

import pytest
import torch
from torch.nn import functional

from bedplate.plugin import AttentionSpec, Step
from bedplate_cpu.cache import CpuCache, cache_cost
from support.cpu_ops import make_config, make_ops, randn

DTYPES = ["float32", "float16", "bfloat16"]
# The error that rounding leaves in normal values, whose peak is under 3.5 deviations.
INTEGERS = {"int16": 3.5 / 8192 / 12**0.5, "int8": 3.5 / 127 / 12**0.5}
SPECS = {
    "grouped": AttentionSpec(num_heads=9, num_kv_heads=3, head_size=64, scale=0.125),
    "odd": AttentionSpec(num_heads=7, num_kv_heads=1, head_size=10, scale=0.9),
    "wide": AttentionSpec(num_heads=1, num_kv_heads=1, head_size=272, scale=0.06),
    "window": AttentionSpec(
        num_heads=4, num_kv_heads=2, head_size=24, scale=0.2, sliding_window=37
    ),
    "self": AttentionSpec(num_heads=2, num_kv_heads=2, head_size=16, scale=0.2, sliding_window=1),
}
LENGTH = 530  # past two chunks of keys


def poisoned_cache(spec, dtype, block_size, num_blocks):
    cache = CpuCache(make_config([spec], kv_cache_dtype=dtype, block_size=block_size), num_blocks)
    nans = torch.full((block_size, spec.num_kv_heads, spec.head_size), torch.nan)
    for block in range(num_blocks + 1):
        cache.write_block(0, block, nans, nans)
    return cache


def make_inputs(spec, length, seed=0):
    heads = spec.num_heads, spec.num_kv_heads, spec.num_kv_heads
    return [randn(length, n * spec.head_size, seed=seed + i) for i, n in enumerate(heads)]


def attend(ops, cache, spec, parts):
    """Run one step of `(inputs, block table, start, end)` for each sequence."""
    lens = [end - start for *_, start, end in parts]
    step = Step(
        token_ids=[0] * sum(lens),
        query_lens=lens,
        cached_lens=[start for *_, start, _ in parts],
        block_tables=[table for _, table, *_ in parts],
        rows=[],
    )
    joined = [
        torch.cat([inputs[i][start:end] for inputs, _, start, end in parts]) for i in range(3)
    ]
    return ops.attention(*joined, ops.prepare(step, cache), cache.layers[0], spec).split(lens)


def dense_attention(spec, dtype, query, key, value):
    stored = [x.to(getattr(torch, dtype)) for x in (key, value)]
    heads = [
        x.double().unflatten(1, (-1, spec.head_size)).transpose(0, 1) for x in (query, *stored)
    ]
    age = torch.arange(len(query))[:, None] - torch.arange(len(query))
    mask = (age >= 0) & (age < (spec.sliding_window or len(query)))
    out = functional.scaled_dot_product_attention(*heads, mask, scale=spec.scale, enable_gqa=True)
    return out.transpose(0, 1).flatten(1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", SPECS)
def test_paged_attention_matches_dense_attention(level, name, dtype):
    spec = SPECS[name]
    inputs, table = make_inputs(spec, LENGTH), random.Random(0).sample(range(20), 12)
    cache = poisoned_cache(spec, dtype, 48, 20)
    (actual,) = attend(make_ops(level), cache, spec, [(inputs, table, 0, LENGTH)])
    expected = dense_attention(spec, dtype, *inputs)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("name", SPECS)
def test_an_integer_cache_keeps_its_bits_and_attention_uses_what_it_keeps(level, name, dtype):
    spec, table = SPECS[name], random.Random(0).sample(range(20), 12)
    query, *given = inputs = make_inputs(spec, LENGTH)
    cache = poisoned_cache(spec, dtype, 48, 20)
    (actual,) = attend(make_ops(level), cache, spec, [(inputs, table, 0, LENGTH)])
    halves = zip(*(cache.read_block(0, block) for block in table), strict=True)
    stored = [torch.cat(half)[:LENGTH].flatten(1) for half in halves]
    for kept, x in zip(stored, given, strict=True):
        assert (kept - x).norm() / x.norm() < INTEGERS[dtype]
    # Queries and softmax weights keep 11 bits or more.
    expected = dense_attention(spec, "float32", query, *stored)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("size", [2.0**-40, 1, 2.0**40])
def test_an_integer_cache_takes_any_size_and_survives_a_connector(level, dtype, size):
    spec, ops, table = SPECS["wide"], make_ops(level), range(12)
    query, key, value = make_inputs(spec, LENGTH)
    cache, other, plain = (poisoned_cache(spec, dtype, 48, 12) for _ in range(3))
    inputs = query / size, key * size, value * size
    (whole,) = attend(ops, cache, spec, [(inputs, table, 0, LENGTH)])
    (expected,) = attend(ops, plain, spec, [((query, key, value), table, 0, LENGTH)])
    assert torch.equal(whole / size, expected)
    for block in table:
        other.write_block(0, block, *cache.read_block(0, block))
    (last,) = attend(ops, other, spec, [(inputs, table, LENGTH - 1, LENGTH)])
    assert torch.equal(last, whole[-1:])


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("name", ["grouped", "wide"])
def test_integer_sums_do_not_overflow_when_all_are_at_their_peak(level, name, dtype):
    spec = SPECS[name]
    query, key, value = (torch.full_like(x, 1.999) for x in make_inputs(spec, 300))
    key[100:] *= -1  # A sum that wrapped would attend to these.
    value[100:] = -5
    cache = poisoned_cache(spec, dtype, 64, 5)
    for keys, end in (key, 300), (key.abs(), 100):
        (out,) = attend(make_ops(level), cache, spec, [((query, keys, value), range(5), 0, end)])
        torch.testing.assert_close(out, torch.full_like(out, 1.999), rtol=0.01, atol=0)
    parts = [((query, key.abs(), value.clamp(min=1.999)), range(5), 0, 300)]
    assert (attend(make_ops(level), cache, spec, parts)[0] - 1.999).abs().max() < 0.02


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("which", range(3))
def test_integers_do_not_hide_a_nan(level, dtype, which):
    spec = SPECS["self"]
    inputs = make_inputs(spec, 5)
    inputs[which][4, 3] = torch.nan
    cache = poisoned_cache(spec, dtype, 16, 1)
    assert attend(make_ops(level), cache, spec, [(inputs, [0], 0, 5)])[0][4, 3].isnan()


@pytest.mark.parametrize("dtype", ["float16", *INTEGERS])
@pytest.mark.parametrize("name", SPECS)
def test_bits_do_not_depend_on_cuts_blocks_threads_or_neighbours(level, name, dtype):
    spec, generator = SPECS[name], random.Random(name)
    inputs, other = make_inputs(spec, LENGTH), make_inputs(spec, 9, seed=5)
    cache = poisoned_cache(spec, dtype, 16, 34)
    (whole,) = attend(make_ops(level, threads=1), cache, spec, [(inputs, range(34), 0, LENGTH)])
    for threads, block_size in [(2, 16), (3, 80), (5, 512)]:
        ops, blocks = make_ops(level, threads=threads), -(-LENGTH // block_size)
        cache = poisoned_cache(spec, dtype, block_size, blocks + 1)
        table = generator.sample(range(blocks), blocks)
        cuts = {0, *generator.sample(range(LENGTH), 9), 255, 256, 257, *range(525, LENGTH + 1)}
        pieces = [
            attend(ops, cache, spec, [(other, [blocks], 0, 9), (inputs, table, start, end)])[1]
            for start, end in pairwise(sorted(cuts))
        ]
        assert torch.equal(torch.cat(pieces), whole)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_cache_holds_what_torch_would_round_to_and_no_more(level, dtype):
    spec = SPECS["window"]
    cache = poisoned_cache(spec, dtype, 32, 3)
    query, key, value = make_inputs(spec, 20)
    key = key * 10 ** torch.linspace(-9, 3, 24).repeat(2)  # down among the denormals
    attend(make_ops(level), cache, spec, [((query, key, value), [1], 0, 20)])
    for stored, given in zip(cache.read_block(0, 1), (key, value), strict=True):
        assert torch.equal(stored[:20].flatten(1), given.to(getattr(torch, dtype)))
        assert stored[20:].isnan().all()
    assert all(half.isnan().all() for block in (0, 2, 3) for half in cache.read_block(0, block))


@pytest.mark.parametrize("size", [2.0**-40, 2.0**-16, 2.0**15, 2.0**40])
@pytest.mark.parametrize("name", ["grouped", "window"])
def test_a_float16_cache_takes_keys_and_values_of_any_size(level, name, size):
    spec, ops = SPECS[name], make_ops(level)
    query, key, value = make_inputs(spec, LENGTH)
    expected = dense_attention(spec, "float16", query, key, value)
    inputs, table = (query / size, key * size, value * size), list(range(12))
    config = make_config([spec], kv_cache_dtype="float16", block_size=48)
    cache, other = CpuCache(config, 12), CpuCache(config, 12)
    (whole,) = attend(ops, cache, spec, [(inputs, table, 0, LENGTH)])
    torch.testing.assert_close(whole.double() / size, expected, rtol=0, atol=1e-5)

    # The scales also survive the way through a connector.
    for block in table:
        other.write_block(0, block, *cache.read_block(0, block))
    # The last token is ordinary, so that only the blocks that were written need scales.
    inputs[1][-1], inputs[2][-1] = key[-1], value[-1]
    last = [(inputs, table, LENGTH - 1, LENGTH)]
    assert torch.equal(attend(ops, other, spec, last)[0], attend(ops, cache, spec, last)[0])


def test_one_huge_token_leaves_the_others_in_a_float16_cache_as_they_were(level):
    spec = SPECS["grouped"]
    query, key, value = (x.half().float() for x in make_inputs(spec, 300))
    key[0] *= 2**20
    value[0] *= 2**20
    outputs = [
        attend(make_ops(level), cache, spec, [((query, key, value), range(5), 0, 300)])[0]
        for cache in (poisoned_cache(spec, dtype, 64, 5) for dtype in ("float16", "float32"))
    ]
    assert torch.equal(*outputs)


def test_blocks_can_be_copied_and_cost_what_was_predicted():
    config = make_config([SPECS["odd"], SPECS["grouped"]], kv_cache_dtype="float32", block_size=32)
    cache = CpuCache(config, 3)
    keys, values = randn(32, 3, 64), randn(32, 3, 64, seed=1)
    cache.write_block(1, 2, keys, values)
    cache.copy_blocks([(2, 0)])
    assert all(map(torch.equal, cache.read_block(1, 0), (keys, values)))
    assert cache.size_bytes == cache_cost(config).total_bytes(3)
