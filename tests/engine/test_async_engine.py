import asyncio
import threading

import pytest
import torch

from bedplate import AsyncEngine, EngineError, RequestError, SamplingParams
from bedplate.engine.tokenizer import Tokenizer
from bedplate.plugin import hookimpl

ENDLESS = SamplingParams(temperature=0, ignore_eos=True)
SHORT = SamplingParams(temperature=0, ignore_eos=True, max_tokens=4)
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def run(tiny, observer, plugins):
    """Run a coroutine function that takes an open `AsyncEngine`."""

    async def main(scenario):
        async with await AsyncEngine.start(tiny, plugins=plugins) as engine:
            try:
                return await asyncio.wait_for(scenario(engine), 60)
            finally:
                observer.let_go()

    return lambda scenario: asyncio.run(main(scenario))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def test_it_answers_as_the_blocking_engine_does(run, engine, observer):
    async def scenario(ours):
        (expected,) = engine.generate("Hello", SHORT)
        assert await ours.generate("Hello", SHORT) == [expected]
        assert (await ours.chat(HI, SHORT))[0].completions == engine.chat(HI, SHORT)[0].completions
        assert await ours.chat_prompt(HI) == engine.chat_prompt(HI)
        assert await ours.detokenize(await ours.tokenize("Hello")) == "Hello"
        assert torch.equal(await ours.logits("Hello"), engine.logits("Hello"))
        stream = ours.stream("Hello", SHORT)
        assert [delta async for delta in stream] == list(engine.stream("Hello", SHORT))
        assert (stream.output, stream.prompt_token_ids) == (expected, expected.prompt_token_ids)

    run(scenario)
    assert observer.is_closed


def test_awaiting_or_entering_a_stream_checks_it(run):
    async def scenario(engine):
        with pytest.raises(RequestError, match="no tokens"):
            await engine.stream("")
        with pytest.raises(RequestError, match="no tokens"):
            async with engine.stream(""):
                pass
        stream = await engine.stream([5, 6], SHORT)
        assert stream.prompt_token_ids == [5, 6]
        async with stream:
            assert len([delta async for delta in stream]) == 4

    run(scenario)


def test_many_requests_share_steps_and_take_no_thread_each(run, observer):
    async def scenario(engine):
        observer.hold()
        before = threading.active_count()
        streams = await asyncio.gather(*(engine.stream([5], SHORT) for _ in range(160)))

        async def read(stream):
            return [delta.token_ids async for delta in stream]

        reading = asyncio.gather(*map(read, streams))
        await asyncio.sleep(0)
        assert threading.active_count() - before <= 32  # the executor's ceiling
        observer.let_go()
        assert {len(tokens) for tokens in await reading} == {4}
        assert max(len(step.query_lens) for step in observer.steps) == 160

    run(scenario)


@pytest.mark.parametrize("way", ["cancel generate", "cancel read", "close", "drop"])
def test_leaving_aborts(run, observer, way):
    async def scenario(engine):
        observer.hold()
        stream = None if way == "cancel generate" else await engine.stream([5], ENDLESS)
        if way == "drop":
            await until(lambda: observer.steps)
            del stream
        else:
            call = anext(stream, "ended") if stream else engine.generate([5], ENDLESS)
            task = asyncio.ensure_future(call)
            await asyncio.sleep(0)
            await until(lambda: observer.steps)
            if way == "close":
                await stream.aclose()
                assert await task == "ended"
            else:
                task.cancel()
                await asyncio.wait([task])
        observer.let_go()
        await engine.generate([7], SHORT)
        assert engine.stats().used_blocks == 0
        assert len(observer.steps) == 1 + SHORT.max_tokens

    run(scenario)


def test_the_event_loop_runs_while_text_is_tokenized(run, monkeypatch):
    entered, released = threading.Event(), threading.Event()

    def slow_encode(self, text, add_special_tokens):
        entered.set()
        assert released.wait(60)
        return [5]

    async def scenario(engine):
        task = asyncio.create_task(engine.generate("a long text", SHORT))
        await until(entered.is_set)
        released.set()
        assert (await task)[0].prompt_token_ids == [5]

    monkeypatch.setattr(Tokenizer, "encode", slow_encode)
    run(scenario)


def test_close_fails_open_requests(run, observer):
    async def scenario(engine):
        observer.hold()
        task = asyncio.create_task(engine.generate([5], ENDLESS))
        await until(lambda: observer.steps)
        closing = asyncio.create_task(engine.close())
        await until(lambda: engine.closed)
        observer.let_go()
        await closing
        with pytest.raises(EngineError, match="closed"):
            await task

    run(scenario)


def test_cancelling_the_start_waits_for_the_clean_up(tiny, observer, plugins, wait_until):
    class EndlessWarmUp:
        @hookimpl
        def bedplate_warm_up(self, progress):
            wait_until(lambda: progress("compiling", 0, 1))

    async def scenario():
        task = asyncio.create_task(AsyncEngine.start(tiny, plugins=[*plugins, EndlessWarmUp()]))
        await until(lambda: observer.threads)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        assert observer.is_closed

    asyncio.run(scenario())


def test_an_engine_outlives_an_event_loop_that_left_a_stream_behind(tiny, observer, plugins):
    engine = AsyncEngine(tiny, plugins=plugins)

    async def abandon():
        return await engine.stream([5], ENDLESS)

    async def carry_on():
        async with engine:
            await engine.generate([7], SHORT)
            assert engine.stats().used_blocks == 0

    observer.hold()
    abandoned = asyncio.run(abandon())
    observer.let_go()
    asyncio.run(carry_on())
    assert abandoned.output is None
