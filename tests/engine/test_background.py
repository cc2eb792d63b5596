import random
import threading
from concurrent.futures import Future

import numpy as np
import pytest

from bedplate import EngineError, SamplingParams
from bedplate.plugin import BackgroundProcessor


def allow_every_third(generated, logits):
    logits[np.arange(len(logits)) % 3 != len(generated) % 3] = -np.inf


class Delayed(BackgroundProcessor):
    def __init__(self, finish):
        self.finish = finish
        self.future = None

    def prepare(self, generated):
        self.future = Future()
        self.finish(self.future)
        return self.future

    def __call__(self, generated, logits):
        if generated:
            self.future.result(timeout=0)
            self.future = None
        allow_every_third(generated, logits)


def greedy(processor=None, max_tokens=12):
    extra = {"processing": processor} if processor else {}
    return SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, extra=extra)


def test_others_run_while_a_processor_is_at_work(start, wait_until):
    engine, futures = start(max_model_len=64), []
    stream = engine.stream([5, 6], greedy(Delayed(futures.append), max_tokens=2))
    next(stream)
    assert len(engine.generate([7, 8], greedy())[0].token_ids) == 12
    assert engine.stats().running == 1
    futures[0].set_result(None)
    assert [delta.finish_reason for delta in stream] == ["length"]


def test_a_sequence_that_waits_can_be_aborted(start, wait_until):
    engine = start(max_model_len=64)
    with engine.stream([5, 6], greedy(Delayed(lambda future: None))) as stream:
        next(stream)
    wait_until(lambda: engine.stats().used_blocks == 0)


def test_a_failure_in_the_background_spoils_only_its_request(engine):
    failing = Delayed(lambda future: future.set_exception(ValueError("no mask")))
    with pytest.raises(EngineError, match="no mask"):
        engine.generate([5, 6], greedy(failing))
    assert len(engine.generate([5, 6], greedy())[0].token_ids) == 12


@pytest.mark.parametrize("speculative", [None, "ngram"])
def test_delays_change_no_token_even_in_a_full_cache(start, speculative):
    delays = random.Random(0)

    def finish(future):
        threading.Timer(delays.choice([0, 0.002, 0.02]), future.set_result, [None]).start()

    roomy = start(max_model_len=64, block_size=16)
    prompts = [[first, 6, 7] * 4 for first in range(10, 16)]
    expected = roomy.generate(prompts, greedy(allow_every_third, 40))
    size = roomy.plan.cache_cost.total_bytes(7)
    engine = start(
        max_model_len=64, block_size=16, kv_cache_memory_bytes=size, speculative=speculative
    )
    found = engine.generate(prompts, [greedy(Delayed(finish), 40) for _ in prompts])
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]
    assert engine.stats().preemptions
    assert engine.stats().used_blocks == 0
