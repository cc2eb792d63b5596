import asyncio
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import pytest

from bedplate import AsyncEngine, BedplateError, Engine, EngineError, ModelError, RequestError
from lifecycle.helpers import PARAMS, PATIENCE_S, PROMPT, SMALL, Saboteur, answer


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("quantization", [None, "int4"])
def test_waking_gives_the_same_answer_from_an_empty_prefix_cache(first, level, quantization):
    with Engine(first, quantization=quantization, **SMALL) as engine:
        before = answer(engine, 300)
        assert engine.generate([PROMPT], PARAMS)[0].num_cached_tokens == 256
        engine.sleep(level)
        engine.wake()
        (after,) = engine.generate([PROMPT], PARAMS)
        assert (after.logprobs, after.num_cached_tokens) == (before, 0)
        assert engine.stats().prompt_tokens == 900


def test_a_request_while_asleep_is_refused_and_repeats_are_harmless(first):
    with Engine(first, **SMALL) as engine:
        before = answer(engine)
        engine.wake()
        for level in 1, 1, 2, 1:
            engine.sleep(level)
        assert engine.asleep
        assert engine.tokenize("hi")
        for call in engine.generate, engine.stream, engine.logits:
            with pytest.raises(EngineError, match=r"asleep.*kv_cache and weights. Call wake\(\)"):
                call("Hi")
        engine.wake()
        engine.wake()
        assert (engine.asleep, answer(engine)) == (False, before)


@pytest.mark.parametrize("tags", [("weights", "kv_cache"), ("kv_cache", "weights")])
def test_the_tags_wake_one_at_a_time(first, tags):
    with Engine(first, **SMALL) as engine:
        before = answer(engine)
        engine.sleep(2)
        engine.wake([tags[0]])
        with pytest.raises(EngineError, match=f"without its {tags[1]}\\."):
            answer(engine)
        engine.sleep(1)
        engine.wake(tags[0])
        engine.wake({tags[1]})
        assert answer(engine) == before


@pytest.mark.parametrize(
    ("method", "argument", "words"),
    [
        *(("sleep", level, "no sleep level") for level in (0, 3, True, "1", None)),
        ("wake", ["weights", "kvcache"], "Unknown tag 'kvcache'. Did you mean 'kv_cache'"),
        ("wake", [["weights"]], "Unknown tag"),
        ("wake", 1, "Unknown tag 1"),
        ("wake", [], "tags is empty"),
    ],
)
def test_a_bad_argument_changes_nothing(first, method, argument, words):
    with Engine(first, **SMALL) as engine:
        if method == "wake":
            engine.sleep()
        with pytest.raises(RequestError, match=words):
            getattr(engine, method)(argument)
        assert engine.asleep == (method == "wake")
        assert (engine.memory().cache_bytes == 0) == engine.asleep


def test_running_requests_finish_first_and_later_ones_are_refused(first):
    saboteur = Saboteur()

    async def main():
        async with await AsyncEngine.start(first, plugins=[saboteur], **SMALL) as engine:
            (expected,) = await engine.generate("Hi", PARAMS)
            saboteur.gate = threading.Event()
            running = await engine.stream("Hi", PARAMS)
            sleeping = asyncio.create_task(engine.sleep())
            await asyncio.sleep(0)
            late = await engine.stream("Hi", PARAMS)
            saboteur.gate.set()
            await sleeping
            assert "".join([delta.text async for delta in running]) == expected.text
            with pytest.raises(EngineError, match="asleep"):
                await anext(late)

    asyncio.run(main())


def test_a_sleep_that_is_cancelled_while_it_waits_does_not_happen(first):
    saboteur = Saboteur()

    async def main():
        async with await AsyncEngine.start(first, plugins=[saboteur], **SMALL) as engine:
            saboteur.gate = threading.Event()
            running = await engine.stream("Hi", PARAMS)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(engine.sleep(), 0.01)
            saboteur.gate.set()
            assert await engine.generate("Hi", PARAMS)
            await running.aclose()
            assert not engine.asleep

    asyncio.run(main())


def test_closing_ends_a_sleep_that_waits(first):
    saboteur = Saboteur()
    with Engine(first, plugins=[saboteur], **SMALL) as engine, ThreadPoolExecutor() as threads:
        saboteur.gate = threading.Event()
        stream = engine.stream("Hi", PARAMS)
        assert saboteur.stepped.wait(PATIENCE_S)
        sleeping, closing = threads.submit(engine.sleep), threads.submit(engine.close)
        while not engine.closed:
            pass
        saboteur.gate.set()
        closing.result(PATIENCE_S)
        with pytest.raises(EngineError, match="closed"):
            sleeping.result(PATIENCE_S)
        stream.close()


def overwrite_keeping_size_and_time(path, source):
    status = path.stat()
    path.write_bytes(source.read_bytes().ljust(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("model.safetensors", overwrite_keeping_size_and_time),
        ("model.safetensors", lambda path, source: path.unlink()),
        ("config.json", lambda path, source: path.write_text("{}")),
    ],
)
def test_waking_refuses_a_changed_checkpoint_until_it_is_put_back(
    copy, first, edited, name, change
):
    with Engine(copy, **SMALL) as engine:
        before = answer(engine)
        engine.sleep(2)
        change(copy / name, edited / name)
        with pytest.raises(ModelError, match=f"{name} has changed on disk.*mix two models"):
            engine.wake()
        assert engine.asleep
        shutil.copyfile(first / name, copy / name)
        engine.wake()
        assert answer(engine) == before


def test_without_its_files_a_model_sleeps_only_at_level_1(copy):
    with Engine(copy, **SMALL) as engine:
        before = answer(engine)
        shutil.rmtree(copy)
        with pytest.raises(ModelError, match="could not wake from level 2"):
            engine.sleep(2)
        assert not engine.asleep
        engine.sleep(1)
        engine.wake()
        assert answer(engine) == before


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("place", ["restore", "allocate_cache", "bind", "warm_up"])
def test_a_fault_in_a_wake_leaves_the_engine_cleanly_asleep(first, place, level):
    saboteur = Saboteur()
    with Engine(first, plugins=[saboteur], **SMALL) as engine:
        before = answer(engine)
        engine.sleep(level)
        saboteur.arm(place)
        with pytest.raises(BedplateError, match=f"sabotaged {place}"):
            engine.wake()
        assert (engine.asleep, saboteur.open_caches) == (True, [])
        engine.wake()
        assert answer(engine) == before
    assert saboteur.calls["wrap_graph"] == 1


def test_a_fault_in_a_sleep_still_frees_the_memory(first):
    saboteur = Saboteur()
    with Engine(first, plugins=[saboteur], **SMALL) as engine:
        before = answer(engine)
        saboteur.arm("release")
        with pytest.raises(BedplateError, match=r"failed to sleep.*sabotaged release"):
            engine.sleep()
        assert (engine.asleep, saboteur.open_caches) == (True, [])
        engine.wake()
        assert answer(engine) == before


def test_memory_gives_the_reading_and_the_budget(first):
    with Engine(first, **SMALL) as engine:
        memory = engine.memory()
        assert (memory.items, memory.cache_bytes) == (
            engine.plan.budget.items,
            engine.plan.cache_bytes,
        )
        assert 0 < memory.used_bytes < memory.total_bytes > memory.free_bytes > 0


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.slow
def test_level_2_returns_a_real_models_memory_to_the_system():
    script = """
        import json, os, sys, torch
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        bare = resident()
        from bedplate import Engine, SamplingParams
        engine = Engine(sys.argv[1], device="cpu")
        ask = lambda: engine.generate("One, two,", SamplingParams(max_tokens=8, temperature=0))
        before, awake = ask(), resident()
        engine.sleep(2)
        share = (awake - resident()) / (awake - bare)
        engine.wake()
        print(json.dumps([share, ask() == before]))
    """
    command = [sys.executable, "-c", dedent(script), "HuggingFaceTB/SmolLM2-360M-Instruct"]
    share, is_same = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    print(f"\nsleep(2) returned {share:.0%}")  # the figure in docs/performance.md
    assert share >= 0.8
    assert is_same
