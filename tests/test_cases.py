"""Inputs that broke other engines, on SmolLM2 and the cpu device."""

import contextlib
import json
import random
import subprocess
import sys
import time
from dataclasses import asdict

import numpy as np
import pytest
import torch

from bedplate import Engine, OutOfMemoryError, RequestError, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
P = "Monday, Tuesday, Wednesday,"
OTHERS = ["One", "The sky is", "def main():", "1, 2, 3,", "Dear Sam,", "In 1969", "Bonjour à"]


def greedy(max_tokens=12, **params):
    return SamplingParams(max_tokens=max_tokens, temperature=0, **params)


def wait_until_idle(engine):
    deadline = time.monotonic() + 60
    while (stats := engine.stats()).running or stats.waiting or stats.used_blocks:
        assert time.monotonic() < deadline, stats
        time.sleep(0.001)


def assert_unharmed(engine):
    assert engine.generate(P, greedy(2))[0].text == " Thursday,"
    wait_until_idle(engine)


@contextlib.contextmanager
def opened(**settings):
    with Engine(MODEL, device="cpu", **settings) as engine:
        yield engine
        assert_unharmed(engine)


@pytest.fixture(scope="module")
def shared():
    with opened(max_num_seqs=8) as engine:
        yield engine


@pytest.fixture
def engine(shared):
    yield shared
    assert_unharmed(shared)


def cache_of(engine, tokens):
    blocks = tokens // engine.plan.config.settings.block_size
    return engine.plan.cache_cost.total_bytes(blocks)


def streamed(engine, prompt, params):
    return [delta.text for delta in engine.stream(prompt, params)]


def test_no_part_of_a_stop_string_is_sent(engine):
    params = greedy(stop="day, Fr")
    (plain,) = engine.generate(P, params)
    assert (plain.text, plain.finish_reason) == (" Thurs", "stop")
    assert "".join(streamed(engine, P, params)) == plain.text
    assert list(engine.stream(P, params))[-1].stop_reason == "day, Fr"


def test_text_that_only_begins_a_stop_is_flushed(engine):
    params = greedy(3, stop="Friday night")
    assert "".join(streamed(engine, P, params)) == " Thursday, Friday"
    assert engine.generate(P, params)[0].text == " Thursday, Friday"


def test_a_stop_waits_for_the_minimum(engine):
    (output,) = engine.generate(P, greedy(20, stop=",", min_tokens=8))
    assert len(output.token_ids) >= 8


def test_characters_over_several_tokens_stay_whole(engine):
    assert "".join(streamed(engine, "🦉" * 12, greedy(9))) == "🦉" * 3
    assert "".join(streamed(engine, "🦉" * 12, greedy(7))) == "🦉🦉\ufffd"


def test_scoring_only(engine):
    (output,) = engine.generate(P, greedy(0, prompt_logprobs=1))
    first, *rest = output.prompt_logprobs
    expected = engine.logits(P).log_softmax(-1)[range(len(rest)), output.prompt_token_ids[1:]]
    assert (first, list(output.token_ids)) == (None, [])
    assert [entry.logprob for entry in rest] == pytest.approx(expected.tolist(), abs=1e-4)


def test_nulls_mean_the_defaults(engine):
    params = SamplingParams(**dict.fromkeys(SamplingParams.model_fields) | {"max_tokens": 3})
    assert 1 <= len(engine.generate(P, params)[0].token_ids) <= 3


@pytest.mark.parametrize("prompt", ["", [""], [], [[]], "\u0004"])
def test_empty_prompts_are_refused(engine, prompt):
    with pytest.raises(RequestError, match=r"empty|no tokens"):
        engine.generate(prompt, greedy())


def test_the_contexts_edge():
    with opened(max_model_len=64) as engine:
        assert len(engine.generate([100] * 63, greedy(1))[0].token_ids) == 1
        for call in (engine.generate, engine.stream):
            with pytest.raises(RequestError, match=r"64 tokens and max_tokens=1 .* holds 64"):
                call([100] * 64, greedy(1))


def test_a_prompt_that_can_never_fit(engine):
    size = cache_of(engine, 128)
    with pytest.raises(OutOfMemoryError, match="max_model_len to 128"):
        Engine(MODEL, device="cpu", kv_cache_memory_bytes=size, max_model_len=256)
    with (
        opened(kv_cache_memory_bytes=size) as small,
        pytest.raises(RequestError, match=r"200.*128"),
    ):
        small.generate([100] * 200, greedy(1))


@pytest.mark.slow
def test_a_full_cache(engine):
    prompts, params = [P, *OTHERS], greedy(100, ignore_eos=True)
    alone = [engine.generate(prompt, params)[0].text for prompt in prompts]
    # In blocks of 16, more requests start than can finish.
    with opened(kv_cache_memory_bytes=cache_of(engine, 256), block_size=16) as small:
        assert [output.text for output in small.generate(prompts, params)] == alone
        assert small.stats().preemptions


@pytest.mark.parametrize("token", [49152, -1])
def test_ids_outside_the_vocabulary_leave_a_stream_untouched(engine, token):
    beside = engine.stream(P, greedy(24))
    for prompt, params in [
        ([5, token], {}),
        (P, {"logit_bias": {token: 1}}),
        (P, {"stop_token_ids": [token]}),
    ]:
        with pytest.raises(RequestError, match=str(token)):
            engine.generate(prompt, greedy(**params))
    assert "".join(delta.text for delta in beside) == engine.generate(P, greedy(24))[0].text


def test_odd_sampling_numbers(engine):
    for name, value in [("seed", 2**64), ("top_k", 0.5)]:
        with pytest.raises(RequestError, match=name):
            SamplingParams(**{name: value})
    clamped, plain = (SamplingParams(max_tokens=8, seed=1, top_k=k) for k in (1_000_000, 0))
    assert engine.generate(P, clamped)[0].text == engine.generate(P, plain)[0].text


def test_logprobs_are_finite_under_truncation(engine):
    (output,) = engine.generate(P, SamplingParams(max_tokens=2, top_k=1, logprobs=5))
    entries = json.loads(json.dumps([asdict(entry) for entry in output.logprobs], allow_nan=False))
    assert [len(entry["top"]) for entry in entries] == [5, 5]


@pytest.mark.parametrize("params", [greedy(), SamplingParams(max_tokens=12, seed=3)])
def test_neighbours_change_nothing(engine, params):
    first, again = (engine.generate(P, params)[0].token_ids for _ in range(2))
    assert first == again == engine.generate([*OTHERS[:3], P, *OTHERS[3:]], params)[3].token_ids


def test_content_as_parts(engine):
    def prompt(content):
        return engine.chat_prompt([{"role": "user", "content": content}])

    assert prompt([{"type": "text", "text": "Hi"}]) == prompt("Hi")
    assert len(prompt("Hi")) == 31
    with pytest.raises(RequestError, match="hologram"):
        prompt([{"type": "hologram"}])


def test_requests_whose_callers_leave_stop(engine):
    before = engine.stats().generated_tokens
    # Nine sequences, of which one must queue.
    streams = [engine.stream(P, greedy(4000, ignore_eos=True, n=3)) for _ in range(3)]
    next(streams[0])
    for stream in streams:
        stream.close()
    wait_until_idle(engine)
    assert engine.stats().generated_tokens - before < 4000


def test_a_guest_in_a_program():
    def random_states():
        numpy_state = np.random.get_state()
        return (
            random.getstate(),
            numpy_state[1].tolist(),
            numpy_state[2],
            torch.get_rng_state().tolist(),
        )

    before = random_states()
    with Engine(MODEL, device="cpu") as engine:
        engine.generate(P, SamplingParams(max_tokens=4))
    assert random_states() == before

    # In a process of its own: other tests' threads leave heaps that each keep some freed memory.
    program = f"""
import gc, bedplate
from bedplate_cpu.host import read_memory
gc.disable()  # Closing must free the memory by itself.
for _ in range(13):
    with bedplate.Engine({MODEL!r}, device="cpu") as engine:
        engine.generate({P!r}, bedplate.SamplingParams(max_tokens=4))
        while_open = read_memory().used_bytes
    print(read_memory().used_bytes)
print(while_open)
"""
    *used, while_open = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert while_open - used[-1] > 250 << 20
    # The heap's size swings by tens of MiB from one engine to the next, so judge the trend.
    assert (used[12] - used[2]) / 10 < 8 << 20
