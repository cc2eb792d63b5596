"""Whole engines on the stand-in torch_npu."""

import os

import pytest
import torch
from loguru import logger

from bedplate import DeviceError, Engine, OutOfMemoryError, SamplingParams, UnsupportedError
from bedplate_npu310p.host_memory import read_host_memory
from support.checkpoints import make_checkpoint
from support.marks import slow
from support.oracle import mean_kl, oracle_logits
from support.simulated import (
    assert_as_close_as_rounding_allows,
    bedplate,
    card_witness,
    inspecting,
    mixed_workload,
    report_of,
)

SMALL = {"max_model_len": 128, "max_num_batched_tokens": 64, "max_num_seqs": 6}


def simulate(model, options=None, plugins=(), device="npu310p", **settings):
    return Engine(
        model, device=device, simulate=True, options=options, plugins=plugins, **SMALL | settings
    )


@pytest.mark.parametrize(
    "flags",
    [
        slow("--device npu310p -o npu310p.masks=fixed --only attention,cache,padding,generation"),
        slow("--device npu310p -o npu310p.masks=fixed"),
        slow(
            "--device npu310p -o simulator.cann=9.0 --enforce-eager "
            "--only attention,generation,budget,long-context"
        ),
        slow("--device npu"),
    ],
)
def test_the_conformance_kit_passes(flags):
    result = bedplate("check", "--simulate", *flags.split())
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("family", "sizes", "options", "masks"),
    [
        ("llama", {"head_dim": 256}, {}, "fixed"),
        ("qwen3", {"head_dim": 64}, {"simulator.cann": "9.0"}, "tiled"),
        slow("llama", {"tie_word_embeddings": True}, {"simulator.hides_cann": True}, "tiled"),
        slow("qwen2", {}, {"simulator.leaky_mask": True}, "tiled"),
        slow("mistral", {}, {}, "fixed"),
        slow("gpt2", {}, {"npu310p.masks": "tiled"}, "tiled"),
    ],
)
def test_a_mixed_workload_is_right_and_captures_nothing(tmp_path, family, sizes, options, masks):
    folder = make_checkpoint(tmp_path, family, dtype="float16", **sizes)
    prompts, params = zip(*mixed_workload(30), strict=True)
    with simulate(folder, options, [card_witness()]) as engine:
        warm = engine.stats().counters["card"]
        outputs = engine.generate(prompts, params)
        assert engine.stats().counters["card"] == warm == (0 if family == "mistral" else 4)
    assert engine.plan.facts["masks"].startswith(masks)
    assert_as_close_as_rounding_allows(folder, outputs, torch.float16)


def test_the_cache_and_the_weights_are_in_the_nz_format(tmp_path):
    def inspect(config, runner):
        import torch
        import torch_npu

        from bedplate_npu310p.cache import NzCache

        cache = NzCache(config, "npu:0", 99)
        keys = torch.zeros(128, 4, 256)
        keys[1224 % 128, 1, 37] = 5
        cache.write_block(0, 9, keys, torch.zeros_like(keys))
        pages = cache.layers[0][0]
        tensors = [
            *cache.layers[0],
            *(runner.model.weights[n].data for n in ("layers.0.qkv", "head")),
        ]
        return (
            list(pages.shape),
            (pages.cpu() == 5).nonzero().tolist(),
            [int(torch_npu.get_npu_format(tensor)) for tensor in tensors],
        )

    folder = make_checkpoint(tmp_path, head_dim=256, num_key_value_heads=4, num_hidden_layers=1)
    engine = simulate(folder, plugins=[inspecting(inspect)], kv_cache_memory_bytes="2MiB")
    assert report_of(engine) == [[200, 64, 64, 16], [[19, 18, 8, 5]], [29] * 4]


@pytest.mark.slow
def test_a_step_takes_no_more_sequences_than_atb_does(llama):
    limits = {"max_num_seqs": 2001, "max_num_batched_tokens": 4096, "block_size": 64}
    with simulate(llama, enforce_eager=True, enable_prefix_caching=False, **limits) as engine:
        outputs = engine.generate([[5, 6]] * 2001, SamplingParams(max_tokens=1, temperature=0))
    assert engine.plan.config.settings.max_num_seqs == 2000
    assert len({output.token_ids[0] for output in outputs}) == 1


def test_more_query_features_than_atb_takes_are_refused(tmp_path):
    folder = make_checkpoint(tmp_path, num_attention_heads=66, hidden_size=66, head_dim=256)
    with pytest.raises(UnsupportedError, match=r"66 heads of 256.*Raise tensor_parallel_size"):
        simulate(folder)


def test_int8_halves_the_weights_and_stays_close(tmp_path):
    folder = make_checkpoint(tmp_path, "qwen2", hidden_size=256, intermediate_size=512)
    tokens = [(37 * i + i * i) % 300 for i in range(100)]
    sizes = {}
    for quantization in (None, "int8"):
        with simulate(folder, quantization=quantization, warm_up=False) as engine:
            sizes[quantization] = engine.plan.budget.items[0].size_bytes
            logits = engine.logits(tokens)
    assert sizes["int8"] < 0.6 * sizes[None]
    assert mean_kl(oracle_logits(folder, tokens), logits) < 0.01


@pytest.mark.parametrize(("is_eager", "level"), [(False, "1"), slow(True, "2")])
def test_the_task_queue_is_lowered_only_for_graphs(llama, monkeypatch, is_eager, level):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    inspector = inspecting(lambda config, runner: os.environ["TASK_QUEUE_ENABLE"])
    assert report_of(simulate(llama, plugins=[inspector], enforce_eager=is_eager)) == level


@pytest.mark.slow
def test_only_the_310p_skips_the_atb_warm_up(llama, warnings):
    messages = []
    sink = logger.add(messages.append, level="INFO", format="{message}")
    with simulate(llama, enforce_eager=True) as old, simulate(llama, device="npu") as new:
        logger.remove(sink)
    assert "npu310p: skipped the ATB warm-up, whose op the 310P lacks\n" in messages
    assert "skipped the ATB warm-up" in old.plan.warm_ups[0].summary
    assert new.plan.warm_ups[0].summary == "captured 4 decode graphs; warmed up ATB"


def test_the_budget_counts_other_processes(llama):
    options = {"simulator.neighbour": 100 << 20, "npu310p.workspace_share": 0.25}
    with simulate(llama, options, warm_up=False) as engine:
        budget = engine.plan.budget
    items = {item.name: item.size_bytes for item in budget.items}
    assert items["outside torch"] > 100 << 20
    assert items["activations"] > 0
    assert budget.cache_bytes == pytest.approx(3 * items["workspace"], abs=4)


def test_in_rc_mode_free_memory_need_not_fall(llama):
    options = {"npu310p.rc_mode": True}
    with pytest.raises(OutOfMemoryError, match="in use on the host"):  # of the chip's 2 GiB
        simulate(llama, options, memory_utilization=0.1)


@pytest.mark.slow
def test_in_rc_mode_the_host_memory_in_use_comes_off(llama):
    host_bytes = read_host_memory()[1]
    options = {"npu310p.rc_mode": True, "simulator.memory": host_bytes}
    available = read_host_memory()[0] / host_bytes
    if available < 0.75:
        pytest.skip("too much of this machine's memory is in use")
    with simulate(llama, options, memory_utilization=0.5, kv_cache_memory_bytes="1MiB") as engine:
        in_use, _, workspace = engine.plan.budget.items
    assert in_use.size_bytes / host_bytes == pytest.approx(1 - available, abs=0.1)
    assert workspace.size_bytes == pytest.approx((host_bytes // 2 - in_use.size_bytes) / 2, abs=1)


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"simulator.soc_version": 220}, DeviceError, "SoC version 220.*Use device 'npu'"),
        ({"simulator.busy": True}, DeviceError, "npu-smi"),
        slow({"simulator.nnal": False}, DeviceError, "Install NNAL"),
        slow({"simulator.cann": "9.0", "npu310p.masks": "fixed"}, DeviceError, "needs CANN 9.1"),
        slow({"simulator.leaky_mask": True, "npu310p.masks": "fixed"}, DeviceError, "a later one"),
        slow(
            {"simulator.cann": "9.0", "simulator.hides_cann": True, "npu310p.masks": "fixed"},
            DeviceError,
            "Set npu310p.masks to tiled",
        ),
        ({"simulator.neighbour": 1 << 30}, OutOfMemoryError, r"memory_utilization to 0\.4\d or"),
        (
            {"simulator.neighbour": 150 << 20, "simulator.neighbour_leaves": True},
            DeviceError,
            "another process freed",
        ),
        slow(
            {"npu310p.workspace_share": 0.99999}, OutOfMemoryError, "smallest KV cache.*workspace"
        ),
    ],
)
def test_errors_give_the_next_step(llama, options, kind, words):
    with pytest.raises(kind, match=words):
        simulate(llama, options)
