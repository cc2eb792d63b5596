"""Adding and removing adapters, their slots, and whose cached prompts they may use."""

import asyncio
import random
import shutil
from types import SimpleNamespace

import pytest
import torch

from adapters.conftest import TOKENS
from bedplate import AsyncEngine, Engine, RequestError, SamplingParams, SettingsError
from bedplate.engine.adapter_pool import AdapterPool


def greedy(adapter, count=4):
    return SamplingParams(max_tokens=count, temperature=0, ignore_eos=True, adapter=adapter)


def cached(engine, adapter):
    return engine.generate(TOKENS, greedy(adapter))[0].num_cached_tokens


def test_a_prefix_is_shared_only_by_equal_values(base, adapters):
    with Engine(base, adapters=adapters, block_size=16) as engine:
        assert [cached(engine, name) for name in (None, "a", "b", "a", None)] == [0, 0, 0, 80, 80]
        engine.add_adapter("a", adapters["c"])
        assert [cached(engine, name) for name in ("a", "c")] == [0, 80]


def test_the_connector_keeps_adapters_apart(base, adapters, tmp_path):
    shared = {"kv_connector": "folder", "options": {"folder.path": tmp_path}, "block_size": 16}
    with Engine(base, adapters={"x": adapters["a"]}, **shared) as engine:
        assert cached(engine, "x") == 0
    with Engine(base, adapters={"x": adapters["b"], "y": adapters["a"]}, **shared) as engine:
        assert [cached(engine, name) for name in (None, "x", "y")] == [0, 0, 80]


def test_a_request_keeps_its_adapter_whatever_becomes_of_the_name(base, adapters, tmp_path):
    copy = shutil.copytree(adapters["a"], tmp_path / "a")
    with Engine(base, max_adapters=1) as engine:
        engine.add_adapter("x", copy)
        shutil.rmtree(copy)
        expected = engine.generate(TOKENS, greedy("x", 150))[0].token_ids
        first = engine.stream(TOKENS, greedy("x", 150))
        engine.add_adapter("x", adapters["b"])
        second = engine.stream(TOKENS, greedy("x", 150))
        engine.remove_adapter("x")
        tokens = [[t for delta in each for t in delta.token_ids] for each in (first, second)]
        assert tokens[0] == expected != tokens[1]
        assert not engine.adapters
        for refused in lambda: engine.remove_adapter("x"), lambda: cached(engine, "x"):
            with pytest.raises(RequestError, match="no adapter named 'x'"):
                refused()


def test_they_last_through_sleep_and_belong_to_their_model(base, adapters, llama):
    with Engine(base, adapters={"a": adapters["a"]}) as engine:
        expected = engine.logits(TOKENS, adapter="a")
        for level in 1, 2:
            engine.sleep(level)
            engine.wake()
            assert torch.equal(engine.logits(TOKENS, adapter="a"), expected)
        engine.load(llama)
        assert not engine.adapters
        with pytest.raises(SettingsError, match="max_adapters"):
            engine.add_adapter("a", adapters["a"])
        engine.load(base, adapters={"b": adapters["b"]})
        assert [*engine.adapters] == ["b"]
        engine.load(base)
        assert torch.equal(engine.logits(TOKENS, adapter="a"), expected)


def test_a_waiting_adapter_is_not_starved(base, adapters):
    async def main():
        async with await AsyncEngine.start(base, adapters=adapters, max_adapters=1) as engine:

            async def keep_busy(count):
                for _ in range(200):
                    if waiting.done():
                        return True
                    await engine.generate(TOKENS, greedy("a", count))
                return False

            holder = await engine.stream(TOKENS[:3], greedy("a", 250))
            await anext(holder)
            waiting = asyncio.create_task(engine.generate(TOKENS, greedy("b")))
            assert all(await asyncio.gather(*map(keep_busy, (31, 47, 59))))

    asyncio.run(main())


def test_a_caller_does_not_wait_for_the_whole_of_anothers_batch(base, adapters):
    async def main():
        settings = {"adapters": adapters, "max_adapters": 1, "max_num_seqs": 4}
        async with await AsyncEngine.start(base, **settings) as engine:
            params = [greedy("a", 20 + n % 7) for n in range(400)]
            batch = asyncio.create_task(engine.generate([TOKENS[:3]] * 400, params))
            while not engine.stats().generated_tokens:
                await asyncio.sleep(0.001)
            await engine.generate(TOKENS, greedy("b", 1))
            assert engine.stats().generated_tokens < 4000
            await batch

    asyncio.run(main())


def test_an_idle_slot_is_kept_for_the_first_that_waited():
    a, b, c = (
        SimpleNamespace(adapter=SimpleNamespace(digest=x), arrival=0, group=x) for x in "abc"
    )
    pool = AdapterPool(1, lambda slot, adapter: None)
    pool.acquire(a)
    assert pool.must_wait(b)
    pool.release(a)
    assert list(map(pool.must_wait, (a, c, b))) == [True, True, False]
    pool.forget(b)
    assert not pool.must_wait(c)


@pytest.mark.parametrize("seed", range(20))
def test_the_pool_never_takes_a_slot_that_is_in_use(seed):
    draws, held, running = random.Random(seed), {}, []
    pool = AdapterPool(3, held.__setitem__)
    adapters = [SimpleNamespace(digest=bytes([n])) for n in range(6)]
    for _ in range(200):
        sequence = SimpleNamespace(adapter=draws.choice(adapters), arrival=0, group=None)
        in_use = {each.adapter.digest for each in running}
        assert pool.must_wait(sequence) == (len(in_use | {sequence.adapter.digest}) > 3)
        if not pool.must_wait(sequence):
            pool.acquire(sequence)
            running.append(sequence)
        while running and draws.random() < 0.45:
            pool.release(running.pop(draws.randrange(len(running))))
        assert [held[n] for n in pool.slots_of(running)] == [each.adapter for each in running]


def test_the_least_recently_used_slot_drains_and_is_refilled():
    def sequence(digest, arrival=0, group=None):
        adapter = digest and SimpleNamespace(digest=digest)
        return SimpleNamespace(adapter=adapter, arrival=arrival, group=group)

    writes = []
    pool = AdapterPool(2, lambda slot, adapter: writes.append((slot, adapter.digest)))
    for each in map(sequence, "ab"):
        pool.acquire(each)
    waiter = sequence("c", 1)
    others = sequence("a", 2), sequence("a", 1), sequence("b", 2), sequence(None, 2)
    assert pool.must_wait(waiter)
    assert list(map(pool.must_wait, others)) == [True, False, False, False]
    assert pool.must_wait(sequence("a", group="an earlier batch"))
    for each in map(sequence, "ba"):
        pool.release(each)
    pool.acquire(waiter)
    assert writes == [(0, "a"), (1, "b"), (1, "c")]
