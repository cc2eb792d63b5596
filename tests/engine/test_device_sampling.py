"""Tokens that a device chooses are exactly those that the host would."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from bedplate import Engine, EngineError, SamplingParams
from bedplate.engine.sampler import pick, weigh
from bedplate.plugin import VERSION_1_FEATURES, Ops, RowSampling, Sampled, hookimpl
from bedplate.reference.sampling import sample
from support.marks import slow
from support.reference_device import ReferenceDevice


def device(change=lambda sampled: sampled):
    """Return a device that samples, and counts its tokens. A local class can go to a rank."""

    class Sampling(Ops):
        def sample(self, logits, rows):
            sampled = super().sample(logits, rows)
            plugin.num_tokens += len(rows) - sampled.tokens.count(None)
            return change(sampled)

    class Plugin(ReferenceDevice):
        manifest = replace(ReferenceDevice.manifest, features=VERSION_1_FEATURES | {"sampling"})
        num_tokens = 0

        @hookimpl
        def bedplate_ops(self, fallback):
            return Sampling(fallback)

    plugin = Plugin()
    return plugin


def random_way(draws):
    return {
        "temperature": draws.choice([0.01, 0.6, 1, 1, 1.5, 50]),
        "top_k": draws.choice([0, 0, 2, 40, 10**6]),
        "top_p": draws.choice([1, 1, 0.95, 0.5, 1e-9]),
        "min_p": draws.choice([0, 0, 0.05, 1]),
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [7, 300, 20_000])
def test_the_references_token_is_the_hosts(size, dtype):
    """In bfloat16 many logits are equal. Half the draws lie next to a boundary."""
    draws, generator = random.Random(size), torch.Generator().manual_seed(size)
    logits = (torch.randn(120, size, generator=generator) * 4).to(dtype)
    rows, expected = [], []
    for index, row in enumerate(logits.float().numpy()):
        way = random_way(draws)
        ids, weights = weigh(row, row.max(), SamplingParams(**way))
        draw = draws.random()
        if index % 2:
            running = np.cumsum(weights, dtype=float)
            draw = running[pick(weights, draw)] / running[-1] + draws.uniform(-1e-7, 1e-7)
        draw = min(max(draw, 0), 1 - 1e-12)
        rows.append(RowSampling(**way, draw=draw))
        expected.append(pick(weights, draw) if ids is None else ids[pick(weights, draw)])
    sampled = sample(logits, rows)
    left = [index for index, token in enumerate(sampled.tokens) if token is None]
    assert all(x in (None, y) for x, y in zip(sampled.tokens, expected, strict=True))
    assert torch.equal(sampled.logits, logits[left])
    assert sampled.tokens[::2].count(None) < 30


def test_a_cut_among_light_tokens_leaves_most_rows_on_the_device():
    draws = random.Random(0)
    logits = torch.randn(32, 50_000, generator=torch.Generator().manual_seed(0)) * 3
    rows = [RowSampling(temperature=1, top_p=0.95, draw=draws.random()) for _ in logits]
    tokens = sample(logits, rows).tokens
    for token, row, values in zip(tokens, rows, logits.numpy(), strict=True):
        ids, weights = weigh(values, values.max(), SamplingParams(top_p=0.95))
        assert token in (None, ids[pick(weights, row.draw)])
    assert tokens.count(None) < 16


def test_greedy_ties_and_bad_logits():
    logits = torch.tensor([[1, 3, 3], [0, torch.nan, 1], [0, torch.inf, 1], [2, 1, 0]])
    rows = [RowSampling(temperature=0)] * 2 + [RowSampling(temperature=1, draw=0.5), None]
    assert sample(logits, rows).tokens == [1, None, None, None]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"block_size": 4, "kv_cache_memory_bytes": 2048 * 21, "max_num_batched_tokens": 9},
        {"speculative": "ngram"},
        slow({"pipeline_parallel_size": 2, "block_size": 4, "kv_cache_memory_bytes": 1024 * 21}),
        slow({"tensor_parallel_size": 2}),
    ],
    ids=str,
)
def test_seeded_output_is_the_same_as_on_the_host(llama, settings):
    draws = random.Random(0)
    needing_logits = [
        {"logprobs": 2},
        {"prompt_logprobs": 1},
        {"logit_bias": {7: 5}},
        {"repetition_penalty": 1.3},
        {"min_tokens": 4},
        {"temperature": 0},
        {"n": 2},
    ]
    params = [
        SamplingParams(max_tokens=12, seed=n, **random_way(draws) | more)
        for n, more in enumerate([*needing_logits, *[{}] * 9])
    ]
    prompts = [[draws.randrange(3, 9) for _ in range(draws.randint(1, 20))] for _ in params]
    found, sampling = [], device()
    for plugin in ReferenceDevice(), sampling:
        with Engine(
            llama, plugins=[plugin], dtype="float32", max_model_len=40, **settings
        ) as engine:
            sampling.num_tokens = 0
            outputs = engine.generate(prompts, params)
            assert bool(engine.stats().preemptions) == ("block_size" in settings)
            place = engine.plan.facts["sampling"]
        found.append([[(x.token_ids, x.text) for x in each.completions] for each in outputs])
    assert found[0] == found[1]
    assert (place == "on the device") == ("tensor_parallel_size" not in settings)
    assert sampling.num_tokens > 50 or engine.plan.ranks


@pytest.mark.parametrize("token", [300, -1, 2.0])
def test_a_token_that_is_no_id_is_the_runners_fault(llama, token):
    plugin = device(lambda sampled: Sampled(tokens=[token], logits=sampled.logits))
    with Engine(llama, plugins=[plugin]) as engine, pytest.raises(EngineError, match="token id"):
        engine.generate([5], SamplingParams(max_tokens=1, temperature=0))
