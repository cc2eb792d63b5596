"""What a request brings is held once, however many sequences it has."""

import gc
import tracemalloc

import pytest

from bedplate import SamplingParams
from bedplate.engine import stops as stops_module
from support.checkpoints import make_checkpoint

VOCAB_SIZE = 16384
MIB = 2**20


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    return make_checkpoint(
        folder, vocab_size=VOCAB_SIZE, hidden_size=32, max_position_embeddings=8192
    )


@pytest.fixture
def stalled(start, wide, observer, wait_until):
    """An engine in the middle of a step, so that new requests only wait."""
    engine = start(wide)
    observer.hold()
    with engine.stream([5]):
        wait_until(lambda: observer.steps)
        yield engine


def held_bytes(engine, prompts, params):
    """Submit each prompt by itself, as the server does."""
    tracemalloc.start()
    try:
        streams = [engine.stream(each, params.model_copy(update={"seed": 1})) for each in prompts]
        size, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    for stream in streams:
        stream.close()
    return size


@pytest.mark.parametrize(("num_prompts", "n"), [(4, 128), (32, 1)])
def test_biases_and_stop_tokens_are_held_once(stalled, num_prompts, n):
    ids, prompts = range(VOCAB_SIZE), [[5]] * num_prompts
    heavy = SamplingParams(n=n, logit_bias=dict.fromkeys(ids, 1.0), stop_token_ids=list(ids))
    plain = held_bytes(stalled, prompts, SamplingParams(n=n))
    assert held_bytes(stalled, prompts, heavy) - plain < 3 * MIB


def test_waiting_choices_share_their_prompt_and_its_penalties(stalled):
    params = SamplingParams(n=128, repetition_penalty=1.1)
    short = held_bytes(stalled, [[5]], params)
    assert held_bytes(stalled, [list(range(8000))], params) - short < MIB


def test_stops_are_indexed_once_and_dropped_with_their_requests(engine, monkeypatch):
    built = []

    def count(stops, real=stops_module.StopMatcher):
        built.append(stops)
        return real(stops)

    monkeypatch.setattr(stops_module, "StopMatcher", count)
    params = SamplingParams(stop=["one", "two"], n=2, max_tokens=1)
    streams = [engine.stream([5], params.model_copy(update={"seed": n})) for n in range(3)]
    engine.generate([[5], [6]], params)
    assert len(built) == 1
    engine.generate([5], params.model_copy(update={"cache_salt": "another client"}))
    assert len(built) == 2

    for stream in streams:
        list(stream)
    del streams, stream
    engine.generate([5], SamplingParams(max_tokens=1))  # The loop may refer to its last request.
    gc.collect()
    engine.generate([5], params)
    assert len(built) == 3


def test_a_changed_bias_is_not_mistaken_for_the_old_one(engine):
    params = SamplingParams(max_tokens=1, logit_bias={7: 100})
    first = engine.stream([5], params)
    assert next(first).token_ids == [7]
    params.logit_bias[8] = 200
    assert engine.generate([5], params)[0].token_ids == [8]
