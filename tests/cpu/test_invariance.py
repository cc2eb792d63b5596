"""A request's logits and seeded tokens are the same bits, however the engine gets to them."""

import random
from functools import partial

import numpy as np
import pytest

from bedplate import Engine, SamplingParams
from support.checkpoints import FAMILIES, make_checkpoint
from support.logits_tap import LogitsTap
from support.marks import slow
from support.unaware import Unaware

PARAMS = SamplingParams(max_tokens=24, seed=7, ignore_eos=True)
_generator = random.Random(0)
PROMPTS = [[_generator.randrange(3, 300) for _ in range(n)] for n in (150, 1, 33, 70, 16, 95)]


@pytest.fixture(scope="module", params=[*FAMILIES, slow("HuggingFaceTB/SmolLM2-135M-Instruct")])
def model(request, tmp_path_factory):
    if request.param not in FAMILIES:
        return request.param
    return make_checkpoint(tmp_path_factory.mktemp("model"), request.param, dtype="bfloat16")


def run(model, batches, options, plugins=(), **settings):
    """Return the logits and tokens of PROMPTS, as the last batch to hold each gave them."""
    tap = LogitsTap()
    with Engine(
        model, device="cpu", plugins=[tap, *plugins], options=options, **settings
    ) as engine:
        outputs = {
            tuple(out.prompt_token_ids): out
            for batch in batches
            for out in engine.generate(batch, PARAMS)
        }
        ordered = [outputs[tuple(prompt)] for prompt in PROMPTS]
        logits = np.stack([tap.logits_of(output) for output in ordered])
        return (logits.tobytes(), [output.token_ids for output in ordered]), engine


@pytest.fixture(scope="module")
def alone(model):
    return run(model, [[prompt] for prompt in PROMPTS], {}, enable_prefix_caching=False)[0]


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({}, {}),
        ({}, {"max_num_batched_tokens": 13}),
        ({}, {"enforce_eager": True}),
        ({"cpu.threads": 1}, {"block_size": 32}),
        ({"cpu.threads": 3}, {}),
    ],
    ids=["batched", "chunked", "eager", "one thread", "three threads"],
)
def test_in_a_batch(model, alone, options, settings):
    is_same = run(model, [PROMPTS], options, **settings)[0] == alone
    assert is_same


@pytest.mark.slow
@pytest.mark.parametrize("threads", [7, 33, 64])
def test_on_many_threads(model, alone, threads):
    is_same = run(model, [PROMPTS], {"cpu.threads": threads})[0] == alone
    assert is_same


def test_after_a_prefix_hit(model, alone):
    result, engine = run(model, [[PROMPTS[0][:100]], PROMPTS], {}, block_size=16)
    assert engine.stats().cached_tokens == 96
    is_same = result == alone
    assert is_same


def test_after_preemption(model, alone):
    with Engine(model, device="cpu", block_size=16) as engine:
        size = engine.plan.cache_cost.total_bytes(16)
    # A window that frees its blocks would never run out of them.
    settings = {"block_size": 16, "kv_cache_memory_bytes": size, "plugins": [Unaware()]}
    result, engine = run(model, [PROMPTS], {}, **settings)
    assert engine.stats().preemptions
    is_same = result == alone
    assert is_same


@pytest.mark.parametrize(("quantization", "cache"), [("int8", "int16"), ("int4", "int8")])
def test_with_quantised_weights_and_cache(model, quantization, cache):
    start = partial(run, model, quantization=quantization, kv_cache_dtype=cache)
    alone, _ = start([[prompt] for prompt in PROMPTS], {"cpu.threads": 1})
    together, _ = start([PROMPTS], {}, max_num_batched_tokens=140)
    is_same = together == alone
    assert is_same


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_at_every_level(tiny, level, quantization):
    start = partial(run, tiny, options={"cpu.kernels": level}, quantization=quantization)
    alone, _ = start([[prompt] for prompt in PROMPTS], enforce_eager=True)
    together, engine = start([PROMPTS], max_num_batched_tokens=50)
    assert engine.plan.facts["kernels"] == level
    is_same = together == alone
    assert is_same
