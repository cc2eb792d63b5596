"""The kernels of recurrent, latent, encoder and expert layers, on odd shapes, and the fp8 cache."""

import pytest
import torch

from bedplate.plugin import (
    AttentionSpec,
    EncoderAttentionSpec,
    ExpertsSpec,
    GatedDeltaSpec,
    LatentAttentionSpec,
    Mamba2Spec,
    Step,
)
from bedplate.reference.cache import ReferenceCache
from bedplate.reference.ops import ReferenceOps
from bedplate_cpu.cache import CpuCache
from support.cpu_ops import make_config, make_ops, packed, randn

# Each step's new tokens and cached ones, for two sequences. The first passes a chunk of keys.
STEPS = [([259, 3], [0, 0]), ([1, 1], [259, 3]), ([7, 50], [260, 4])]


def make_step(cache, query_lens, cached_lens):
    return Step(
        token_ids=[0] * sum(query_lens),
        query_lens=query_lens,
        cached_lens=cached_lens,
        block_tables=[range(17), range(20, 16, -1)],
        rows=[],
        state_slots=[1, 0] if cache.num_slots else [0, 0],
    )


def compare(level, spec, compute, steps=STEPS, tolerance=2e-4, **settings):
    """`compute` takes ops, a batch, the layer's cache and the number of tokens."""
    config = make_config([spec], max_num_seqs=2, **settings)
    sides = [
        (make_ops(level, threads=3), CpuCache(config, 21)),
        (ReferenceOps("cpu", config), ReferenceCache(config, "cpu", 21)),
    ]
    for lens in steps:
        ours, theirs = (
            compute(ops, ops.prepare(make_step(cache, *lens), cache), cache.layers[0], sum(lens[0]))
            for ops, cache in sides
        )
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("float16", 0.05)])
@pytest.mark.parametrize("sizes", [(6, 2, 5, 77, 4), (1, 1, 33, 1, 2)])
@pytest.mark.parametrize("kind", [GatedDeltaSpec, Mamba2Spec])
def test_recurrences(level, kind, sizes, dtype, tolerance):
    heads, groups, key_size, value_size, width = sizes
    spec = kind(
        num_heads=heads,
        num_groups=groups,
        key_size=key_size,
        value_size=value_size,
        conv_width=width,
    )

    def compute(ops, batch, cache, tokens):
        taps = packed(ops, "parameter", randn(width + 1, spec.conv_size) / 2)
        x = ops.causal_conv(randn(tokens, spec.conv_size), taps, "silu", batch, cache, spec)
        parts = x.split([groups * key_size, groups * key_size, heads * value_size], dim=1)
        gates = [randn(tokens, heads, seed=seed) for seed in range(1 + (kind is GatedDeltaSpec))]
        rates = packed(ops, "parameter", randn(4 - len(gates), heads) - 1)
        recur = ops.gated_delta if kind is GatedDeltaSpec else ops.selective_scan
        return recur(*parts, *gates, rates, batch, cache, spec)

    compare(level, spec, compute, tolerance=tolerance, mamba_cache_dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("heads", "latent", "rope"), [(7, 21, 6), (1, 64, 16)])
def test_latent_attention(level, heads, latent, rope, dtype):
    spec = LatentAttentionSpec(num_heads=heads, latent_size=latent, rope_size=rope, scale=0.2)

    def compute(ops, batch, cache, tokens):
        sizes = heads * latent, heads * rope, latent, rope
        inputs = [randn(tokens, size, seed=seed) for seed, size in enumerate(sizes)]
        return ops.latent_attention(*inputs, batch, cache, spec)

    compare(level, spec, compute, kv_cache_dtype=dtype)


@pytest.mark.parametrize(("heads", "size"), [(3, 10), (1, 64)])
def test_encoder_attention(level, heads, size):
    spec = EncoderAttentionSpec(num_heads=heads, head_size=size, scale=0.3)

    def compute(ops, batch, cache, tokens):
        inputs = [randn(tokens, heads * size, seed=seed) for seed in range(3)]
        return ops.encoder_attention(*inputs, batch, spec)

    compare(level, spec, compute, steps=[([259, 3], [0, 0]), ([1, 1], [0, 0])])


@pytest.mark.parametrize("arithmetic", ["float32", "int8", "int4"])
@pytest.mark.parametrize(("tokens", "hidden", "inner"), [(1, 37, 21), (9, 5, 48), (450, 66, 16)])
def test_experts_equal_their_linear_layers_taken_one_by_one(
    level, arithmetic, tokens, hidden, inner
):
    ops = make_ops(level, arithmetic=arithmetic, threads=3)
    spec = ExpertsSpec(num_experts=4, top_k=2, intermediate_size=inner)
    x, gate_up, down = randn(tokens, hidden), randn(4, 2 * inner, hidden), randn(4, hidden, inner)
    routing = ops.route(x, packed(ops, "router", randn(4, hidden) / 9), None, spec)
    assert routing.count_nonzero(dim=1).tolist() == [2] * tokens
    expected = 0
    for share, first, second in zip(routing.T, gate_up, down, strict=True):
        gated = ops.gated_activation(ops.linear(x, packed(ops, "linear", first)), "silu")
        expected = expected + share[:, None] * ops.linear(gated, packed(ops, "linear", second))
    stacks = packed(ops, "stack", gate_up), packed(ops, "stack", down)
    torch.testing.assert_close(
        ops.experts(x, routing, *stacks, "silu", spec), expected, rtol=1e-5, atol=1e-4
    )
    parts = [ops.linear(x, packed(ops, "linear", matrix)) for matrix in gate_up]
    assert torch.equal(ops.stacked_linear(x.repeat(1, 4), stacks[0]), torch.cat(parts, dim=1))


@pytest.mark.parametrize("window", [None, 37])
def test_an_fp8_cache_rounds_as_torch_does_and_attends_over_that(level, window):
    spec = AttentionSpec(
        num_heads=4, num_kv_heads=2, head_size=22, scale=0.2, sliding_window=window
    )
    ops, cache = make_ops(level), CpuCache(make_config([spec], kv_cache_dtype="fp8"), 21)
    for block in range(21):
        cache.write_block(0, block, *torch.full((2, 16, 2, 22), torch.nan))
    step = make_step(cache, *STEPS[0])
    query, key, value = (randn(262, n * 22, seed=seed) for seed, n in enumerate((4, 2, 2)))
    value = value * randn(262, 44, seed=5).mul(3).exp()  # down to the format's smallest values
    actual = ops.attention(query, key, value, ops.prepare(step, cache), 0, spec)

    def rounded(x):
        heads = x.unflatten(1, (2, 22))
        scales = (heads.abs().amax(-1, keepdim=True) / 448).bfloat16().float()
        return ((heads * (1 / scales)).to(torch.float8_e4m3fn).float() * scales).flatten(1)

    assert torch.equal(cache.read_block(0, 1)[1].flatten(1), rounded(value)[16:32])
    config = make_config([spec])
    reference, plain = ReferenceOps("cpu", config), ReferenceCache(config, "cpu", 21)
    batch = reference.prepare(step, plain)
    expected = reference.attention(
        query, rounded(key), rounded(value), batch, plain.layers[0], spec
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
