"""Whole engines on the stand-in SDK. Plugins are made in functions, so that they can be spawned."""

import contextlib

import pytest

from bedplate import Engine, SamplingParams
from bedplate.plugin import SequenceShape, WarmUp, hookimpl
from support.checkpoints import make_checkpoint
from support.marks import slow
from support.simulated import (
    assert_as_close_as_rounding_allows,
    card_witness,
    inspecting,
    mixed_workload,
    report_of,
)

SMALL = {"max_model_len": 128, "max_num_batched_tokens": 64, "max_num_seqs": 8, "block_size": 8}
COARSE = {
    "hpu.prompt_query_min": 32,
    "hpu.prompt_query_step": 32,
    "hpu.prompt_context_step": 8,
    "hpu.decode_batch_step": 8,
    "hpu.decode_blocks_step": 48,
    "simulator.memory": "64MiB",
}
BLOCK_BYTES = 2 * 2 * 8 * 32 * 2


def simulate(model, options=None, plugins=(), **settings):
    options = COARSE | (options or {})
    return Engine(
        model, device="hpu", simulate=True, options=options, plugins=plugins, **SMALL | settings
    )


@pytest.mark.parametrize(
    ("mode", "contiguous"),
    [("compile", False), slow("lazy", False), slow("compile", True), slow("lazy", True)],
)
def test_a_mixed_workload_is_right_and_compiles_nothing(llama, warnings, mode, contiguous):
    prompts, params = zip(*mixed_workload(200), strict=True)
    with simulate(
        llama,
        {"hpu.mode": mode, "hpu.contiguous": contiguous, "hpu.full_graph": True},
        [card_witness()],
        kv_cache_memory_bytes=(71 if contiguous else 41) * BLOCK_BYTES,
    ) as engine:
        warm = engine.stats().counters
        outputs = engine.generate(prompts, params)
        stats = engine.stats()
    assert warm["card"] >= warm["compiles"] >= int(engine.plan.facts["shapes"].split()[0])
    assert (stats.counters["card"], stats.counters["compiles"]) == (warm["card"], warm["compiles"])
    assert warnings == []
    if contiguous:
        assert stats.counters["blocks_moved"]
    else:
        assert stats.preemptions
        assert stats.cached_tokens

    assert_as_close_as_rounding_allows(llama, outputs)


@pytest.mark.parametrize("family", ["mistral", "qwen3", "gpt2"])
@pytest.mark.slow
def test_other_families_match_transformers(tmp_path, family):
    folder = make_checkpoint(tmp_path, family, dtype="bfloat16")
    prompts, params = zip(*mixed_workload(30), strict=True)
    with simulate(folder, enforce_eager=True) as engine:
        assert_as_close_as_rounding_allows(folder, engine.generate(prompts, params))


def test_a_miss_and_its_compile_are_counted_and_warned_of_once(llama, warnings):
    params = SamplingParams(max_tokens=3, ignore_eos=True)
    with simulate(llama, {"hpu.decode_blocks_max": 2}, max_num_batched_tokens=32) as engine:
        engine.generate([[5] * 30], params)
        engine.generate([[6] * 30], params)
        counters = engine.stats().counters
    # One graph makes the masks, and another is the layers'.
    assert (counters["missed_buckets"], counters["compiles_while_serving"]) == (1, 2)
    miss, compiled = warnings
    assert "DecodeBucket(batch=1, blocks=64) was added" in miss
    assert "waited for 2 graphs" in compiled


def test_warm_up_goes_largest_first_without_launching_and_survives_a_failure(llama):
    def inspect(config, runner):
        from bedplate_hpu.warm_up import warm_up
        from bedplate_testing.simulation import active_device

        settings = config.settings.model_copy(update={"warm_up": True})
        passes, run_pass = [], runner.run_pass

        def failing_once(each, is_scoring=False):
            if len(passes) == 3:
                passes.append("failed")
                raise OSError("the compiler fell over")
            passes.append([*each.bucket, is_scoring, active_device().launching])
            return run_pass(each, is_scoring=is_scoring)

        runner.run_pass = failing_once
        with contextlib.suppress(OSError):
            warm_up(runner, settings, lambda *_: None)
        launching = active_device().launching
        progress = []
        summaries = [warm_up(runner, settings, lambda *a: progress.append(a)).summary for _ in "ab"]
        return passes, launching, summaries, progress

    passes, launching, summaries, progress = report_of(
        simulate(llama, {"hpu.mode": "lazy"}, [inspecting(inspect)], warm_up=False)
    )
    assert passes.pop(3) == "failed"
    assert launching
    assert not any(launched for *_, launched in passes)
    assert [shape for *shape, scoring, _ in passes if not scoring] == [
        *([query, blocks] for query in (64, 32) for blocks in (15, 8, 0)),
        *([8, blocks] for blocks in (128, 96, 48)),
        [1, 16],
        [1, 1],
    ]
    assert summaries == [
        "compiled 11 buckets (6 prompt, 5 decode)",
        "11 buckets (6 prompt, 5 decode) were warm already",
    ]
    assert progress == [["Compiling", done, 12] for done in range(13)]


@pytest.mark.slow
def test_dynamos_limits_rise_with_the_buckets(tmp_path):
    def inspect(config, runner):
        from torch._dynamo import config as limits

        return len(runner.buckets), limits.cache_size_limit, limits.accumulated_cache_size_limit

    engine = Engine(
        make_checkpoint(tmp_path, max_position_embeddings=1024),
        device="hpu",
        simulate=True,
        plugins=[inspecting(inspect)],
        max_num_batched_tokens=1024,
        max_num_seqs=8,
        kv_cache_memory_bytes=101 * 16 * BLOCK_BYTES,
        warm_up=False,
    )
    assert report_of(engine) == [54, 271, 2168]


def test_the_profile_covers_the_largest_passes_and_eager_keeps_no_reserve(llama):
    class Measuring:
        @hookimpl
        def bedplate_warm_up(self, device, run_step):
            used = device.memory().used_bytes
            device.reset_peak()
            run_step([SequenceShape(query_len=1, cached_len=127)] * 8)
            run_step([SequenceShape(query_len=64, cached_len=64)])
            return WarmUp(summary=str(device.peak_bytes() - used))

    with simulate(llama, {"hpu.mode": "eager"}, [Measuring()]) as engine:
        items = {item.name: item.size_bytes for item in engine.plan.budget.items}
        ours, measured = engine.plan.warm_ups
    assert items["activations"] >= int(measured.summary) > items["activations"] / 2
    assert "graph reserve" not in items
    assert ours.summary == "nothing to compile: enforce_eager is on"
