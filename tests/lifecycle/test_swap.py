import asyncio
import gc
import shutil
import threading
from functools import partial

import pytest

from bedplate import (
    AsyncEngine,
    BedplateError,
    Engine,
    EngineError,
    ModelError,
    SamplingParams,
    SettingsError,
    UnsupportedError,
)
from bedplate.plugin import hookimpl
from lifecycle.helpers import PARAMS, SMALL, STASH_SIZE, WORKER_HOOKS, Saboteur, answer
from support.checkpoints import make_checkpoint
from support.marks import slow


def behaviour(engine):
    plan, sampled = engine.plan, SamplingParams(max_tokens=200, logit_bias={40: 3, 2: -100})
    messages = [{"role": "user", "content": "Hi"}]
    chat = engine.chat(messages, sampled)
    [forced] = engine.chat(messages, SamplingParams(max_tokens=3, logit_bias={40: 100}))
    decided = plan.config, plan.adjustments, plan.num_blocks, plan.max_model_len, plan.facts
    return forced.token_ids, chat, answer(engine), decided, engine.stats()


@pytest.mark.parametrize("executor", ["in-process", slow("mp")])
def test_a_swapped_in_model_is_as_a_fresh_start(first, other, executor):
    settings = {**SMALL, "seed": 3, "executor": executor}
    with Engine(other, quantization="int8", **settings) as fresh:
        expected = behaviour(fresh)
    assert expected[0] == [40]  # which ends a text only for this model
    with Engine(first, **settings) as engine:
        original = behaviour(engine)
        assert original[0] == [40, 40, 40]
        for _ in range(2):
            engine.load(other, quantization="int8")
            assert behaviour(engine) == expected
            engine.load(first)
            assert behaviour(engine) == original


def test_nothing_of_the_cache_passes_to_a_copy_with_one_layer_changed(first, edited):
    with Engine(edited, **SMALL) as fresh:
        expected = answer(fresh, 300)
    with Engine(first, **SMALL) as engine:
        assert answer(engine, 300) != expected
        engine.load(edited)
        assert answer(engine, 300) == expected


def test_loading_the_same_folder_reads_it_again(copy, edited):
    with Engine(edited, **SMALL) as fresh, Engine(copy, **SMALL) as engine:
        shutil.copyfile(edited / "model.safetensors", copy / "model.safetensors")
        engine.load(copy)
        assert answer(engine) == answer(fresh)


def test_settings_are_kept_if_left_out_and_cleared_by_none(first, edited):
    with Engine(first, quantization="int8", **SMALL) as engine:
        seen = []
        for settings in {}, {"quantization": None}, {"quantization": "int4"}, {}:
            engine.load(edited, **settings)
            seen.append(engine.plan.config.settings.quantization)
    assert seen == ["int8", None, "int4", "int8"]


@pytest.mark.parametrize(
    ("settings", "kind", "words"),
    [
        ({"model": "/no/such/folder"}, ModelError, "no folder or file '/no/such/folder'"),
        ({"max_model_length": 5}, SettingsError, "Did you mean 'max_model_len'"),
        ({"device": "hpu"}, SettingsError, "device='cpu', which a load cannot change"),
        ({"quantization": "int3"}, UnsupportedError, "int3"),
        ({"kv_cache_memory_bytes": "9999GiB"}, BedplateError, "kv_cache_memory_bytes asks for"),
    ],
)
def test_after_a_bad_load_the_previous_model_serves(first, other, settings, kind, words):
    with Engine(first, **SMALL) as engine:
        plan, before = engine.plan, answer(engine, 300)
        with pytest.raises(kind, match=words):
            engine.load(**{"model": other, **settings})
        assert (engine.plan, answer(engine, 300)) == (plan, before)


@pytest.mark.parametrize("place", ["models", "adjust_config", *WORKER_HOOKS, "bind", "release"])
def test_a_fault_anywhere_in_a_load_is_rolled_back(first, other, place):
    saboteur = Saboteur()
    with Engine(first, plugins=[saboteur], **SMALL) as engine:
        before = answer(engine)
        saboteur.arm(place)
        with pytest.raises(BedplateError, match=f"sabotaged {place}"):
            engine.load(other)
        assert answer(engine) == before
        assert (len(saboteur.runners), len(saboteur.open_caches)) == (1, 1)
    assert (saboteur.runners, saboteur.open_caches) == (set(), [])


def test_a_rollback_that_fails_too_leaves_the_engine_asleep(first, other):
    saboteur = Saboteur()
    with Engine(first, plugins=[saboteur], **SMALL) as engine:
        before = answer(engine)
        saboteur.arm("warm_up", times=2)
        with pytest.raises(EngineError, match=r"load failed.*sabotaged.*failed too.*asleep"):
            engine.load(other)
        assert (engine.asleep, saboteur.open_caches) == (True, [])
        engine.wake()
        assert answer(engine) == before


def test_a_rollback_does_not_need_the_previous_models_files(copy):
    with Engine(copy, **SMALL) as engine:
        before = answer(engine)
        weights = copy / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-8])
        with pytest.raises(ModelError, match="truncated"):
            engine.load(copy)
        assert answer(engine) == before


@pytest.mark.parametrize("executor", ["in-process", "mp"])
def test_an_exception_from_progress_cancels_a_load(first, other, executor):
    def cancel(task, done, total):
        if done:
            raise InterruptedError("enough")

    with Engine(first, executor=executor, **SMALL) as engine:
        before = answer(engine)
        with pytest.raises(InterruptedError, match="enough"):
            engine.load(other, progress=cancel)
        assert answer(engine) == before


@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize("is_reloading", [False, True])
def test_a_rollback_at_the_last_moment_survives_files_that_were_written_to(
    copy, other, edited, is_reloading, quantization
):
    def write_and_cancel(task, done, total):
        if task == "Swapping":
            (copy / "config.json").touch()
            shutil.copyfile(edited / "model.safetensors", copy / "model.safetensors")
            raise InterruptedError

    with Engine(copy, quantization=quantization, **SMALL) as engine:
        before = answer(engine)
        with pytest.raises(InterruptedError):
            engine.load(copy if is_reloading else other, progress=write_and_cancel)
        assert answer(engine) == before


def test_a_load_that_could_not_be_rolled_back_does_not_begin(first, other, monkeypatch):
    with Engine(first, **SMALL) as engine:
        before = answer(engine)
        full_disk = partial(open, "/dev/full", "r+b")
        monkeypatch.setattr("bedplate.worker.weights.TemporaryFile", full_disk)
        with pytest.raises(ModelError, match=r"rollback.*No space.*TMPDIR"):
            engine.load(other)
        assert answer(engine) == before
        engine.unload()
        engine.load(other)


def test_a_config_that_changes_after_it_was_read_stops_the_load(first, copy):
    class Rewriting:
        @hookimpl
        def bedplate_drafter(self, config):
            (copy / "config.json").write_text("{}")
            return object

    with Engine(first, plugins=[Rewriting()], **SMALL) as engine:
        with pytest.raises(ModelError, match=r"config\.json changed while the load waited"):
            engine.load(copy, speculative="Rewriting")
        assert answer(engine)


def test_a_request_is_never_run_on_a_model_that_it_was_not_made_for(first, other):
    saboteur = Saboteur()

    async def main():
        async with await AsyncEngine.start(first, plugins=[saboteur], **SMALL) as engine:
            reached, proceed = threading.Event(), threading.Event()
            loading = asyncio.create_task(
                engine.load(other, progress=lambda *_: (reached.set(), proceed.wait()))
            )
            await asyncio.to_thread(reached.wait)
            late = await engine.stream("Hi", PARAMS)
            proceed.set()
            await loading
            with pytest.raises(EngineError, match="swapped before this request ran"):
                await anext(late)

    asyncio.run(main())


def test_without_a_model_the_engine_says_so(first):
    with Engine(first, **SMALL) as engine:
        before = answer(engine)
        engine.unload()
        engine.unload()
        engine.sleep()
        for call in lambda: answer(engine), engine.wake, lambda: engine.plan:
            with pytest.raises(EngineError, match=r"No model is loaded. Call load\(\)"):
                call()
        assert (engine.asleep, engine.memory().items, engine.stats().total_blocks) == (False, (), 0)
        engine.load(first)
        assert answer(engine) == before


def test_the_stash_drops_the_least_recently_used_and_closes_with_the_engine(first):
    saboteur = Saboteur()
    with Engine(first, plugins=[saboteur], max_model_len=100, **SMALL) as engine:

        def wraps_anew(length):
            before = saboteur.calls["wrap_graph"]
            engine.load(first, max_model_len=length)
            return saboteur.calls["wrap_graph"] > before

        assert all(wraps_anew(101 + extra) for extra in range(STASH_SIZE))
        assert [wraps_anew(length) for length in (100, 200, 100, 101)] == [False, True, False, True]
        assert len(saboteur.runners) == STASH_SIZE + 1
    assert saboteur.runners == set()


@pytest.mark.slow
def test_fifty_swaps_do_not_grow_memory(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "dtype": "bfloat16"}
    models = [make_checkpoint(tmp_path / name, **sizes) for name in "ab"]
    with Engine(models[0], executor="mp", **SMALL) as engine:

        def swap(numbers):
            for number in numbers:
                # More kinds of runner than the stash holds.
                engine.load(models[number % 2], max_model_len=120 + number % 10)
                answer(engine)
            return engine.memory().used_bytes

        settled = swap(range(10))
        gc.collect()
        objects = len(gc.get_objects())
        assert swap(range(50)) - settled < (models[0] / "model.safetensors").stat().st_size
        gc.collect()
        assert len(gc.get_objects()) - objects < 500
