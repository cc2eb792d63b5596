"""The runner, on the stand-ins for Xlite and torch_npu."""

import pytest

from bedplate import DeviceError, Engine, OutOfMemoryError, SamplingParams, UnsupportedError
from support.checkpoints import make_checkpoint
from support.marks import slow
from support.simulated import (
    assert_as_close_as_rounding_allows,
    bedplate,
    inspecting,
    mixed_workload,
    report_of,
)

SMALL = {"max_model_len": 128, "max_num_batched_tokens": 64, "max_num_seqs": 6, "block_size": 16}
SCALED = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def simulate(model, options=None, plugins=(), **settings):
    settings = {"device": "npu", "simulate": True, **SMALL, **settings}
    return Engine(model, runner="xlite", options=options, plugins=plugins, **settings)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("wide"), dtype="bfloat16", head_dim=64)


@pytest.mark.parametrize(
    "mode",
    [
        slow("full --only padding,graph,generation"),
        slow("full"),
        slow("decode-only --only padding,graph,generation,sleep,budget"),
    ],
)
def test_the_conformance_kit_passes(mode):
    flags = f"--device npu --runner xlite --simulate -o xlite.mode={mode}"
    result = bedplate("check", *flags.split())
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("llama", {"head_dim": 64, "rope_parameters": SCALED}, {"xlite.mode": "full"}),
        ("qwen3_moe", {"head_dim": 64, "num_experts_per_tok": 8, "mlp_only_layers": [0]}, {}),
        slow("qwen2", {"hidden_size": 256, "tie_word_embeddings": True}, {}),
        slow("qwen3", {"head_dim": 128}, {"xlite.mode": "full", "xlite-simulator.version": "rc4"}),
    ],
)
def test_each_family_matches_transformers(tmp_path, family, config, options):
    folder = make_checkpoint(tmp_path, family, dtype="bfloat16", **config)
    prompts, params = zip(*mixed_workload(30), strict=True)
    with simulate(folder, options) as engine:
        outputs = engine.generate(prompts, params)
        assert engine.stats().counters["xlite_steps"] > 10
    assert_as_close_as_rounding_allows(folder, outputs)


@pytest.mark.parametrize(("mode", "steps"), [("decode-only", 4), slow("full", 6)])
def test_the_mode_says_which_steps_are_xlites(wide, mode, steps):
    with simulate(wide, {"xlite.mode": mode}) as engine:
        # No profile step went to Xlite, and of the dummy ones, the device's first and our own.
        assert engine.stats().counters["xlite_steps"] == 2
        engine.generate([[5] * 100], SamplingParams(max_tokens=5, ignore_eos=True))
        assert engine.stats().counters == {"compiles": 0, "xlite_steps": 2 + steps}
    assert "another runner takes the decode steps" in engine.plan.warm_ups[0].summary


def test_it_wraps_the_devices_graphs_and_borrows_the_weights(wide):
    def inspect(config, runner):
        layers = [runner, runner.inner, runner.inner.inner]
        borrowed, weights = runner._binding.model, runner.model.weights
        return (
            [type(layer).__name__ for layer in layers],
            all(layer.model is runner.model for layer in layers),
            borrowed.mha_qkv[1].data_ptr() == weights["layers.1.qkv"].data.data_ptr(),
            borrowed.head.data_ptr() == weights["head"].data.data_ptr(),
        )

    report = report_of(simulate(wide, plugins=[inspecting(inspect)]))
    assert report == [["XliteRunner", "GraphRunner", "EagerRunner"], True, True, True]


@pytest.mark.slow
def test_its_pool_is_in_the_budget(wide):
    def outside_torch(engine):
        with engine:
            return {item.name: item.size_bytes for item in engine.plan.budget.items}[
                "outside torch"
            ]

    with_xlite = simulate(wide, {"xlite.mode": "full"}, warm_up=False)
    without = Engine(wide, device="npu", simulate=True, warm_up=False, **SMALL)
    pool_mib = int(with_xlite.plan.facts["Xlite"].split()[-2])
    assert outside_torch(with_xlite) - outside_torch(without) == pool_mib << 20 > 0


def test_loads_and_wakes_do_not_reset_the_chip(wide):
    with simulate(wide, {"xlite.mode": "full"}, warm_up=False) as engine:
        logits = engine.logits([5, 6, 7])
        for sequences in 2, 3:
            engine.sleep()
            engine.wake()
            engine.load(wide, max_num_seqs=sequences)
        assert engine.logits([5, 6, 7]).equal(logits)


@pytest.mark.slow
def test_ranks_that_cannot_meet_are_not_out_of_memory(wide, monkeypatch):
    monkeypatch.setenv("XLITE_PORT", "80")
    with pytest.raises(DeviceError, match=r"HCCL initialization failed.*XLITE_PORT"):
        simulate(wide, tensor_parallel_size=2)


def test_a_pool_that_does_not_fit_is_explained(wide):
    options = {"xlite.mode": "full", "simulator.memory": "16MiB"}
    with pytest.raises(OutOfMemoryError, match=r"pool of .* Lower max_num_seqs"):
        simulate(wide, options, memory_utilization=0.1, max_num_batched_tokens=16384)


@pytest.mark.parametrize(
    ("family", "config", "settings", "words"),
    [
        ("gpt2", {}, {}, "'xlite' does not declare the feature 'ops'.*GPT2LMHeadModel"),
        ("mistral", {"head_dim": 64}, {}, "'sliding-window'.*max_model_len to 24 or less"),
        ("llama", {}, {}, "head sizes 64 and 128, not 16"),
        (
            "llama",
            {"head_dim": 64, "hidden_act": "gelu"},
            {},
            "does not declare the feature 'activations'",
        ),
        ("qwen3_moe", {"head_dim": 64, "mlp_only_layers": [1]}, {}, "only after all the dense"),
        ("qwen3_moe", {"head_dim": 64}, {"data_parallel_size": 3}, "8 experts among 3 replicas"),
        (
            "llama",
            {"head_dim": 64},
            {"options": {"xlite-simulator.compiled_for": "2.10"}},
            r"compiled for torch 2\.10.*Install the CPU build of torch 2\.10",
        ),
        ("llama", {"head_dim": 64}, {"block_size": 256}, "up to 128 tokens.*not 256"),
        (
            "llama",
            {"head_dim": 64, "mlp_bias": True},
            {},
            "does not declare the feature 'mlp-bias'",
        ),
        slow(
            "llama", {"head_dim": 64}, {"device": "npu310p"}, "A2 and A3.*not on device 'npu310p'"
        ),
        (
            "llama",
            {"head_dim": 64},
            {"device": "cpu", "simulate": False},
            "A2 and A3.*not on device 'cpu'",
        ),
        (
            "qwen3",
            {"head_dim": 64},
            {"options": {"xlite-simulator.lacks": "qk_norm"}},
            r"has no ModelConfig\.qk_norm",
        ),
    ],
)
def test_what_it_cannot_run_is_refused_before_the_weights(
    tmp_path, family, config, settings, words
):
    folder = make_checkpoint(tmp_path, family, tokenizer=False, **config)
    (folder / "model.safetensors").write_bytes(b"never read")
    with pytest.raises(UnsupportedError, match=words):
        simulate(folder, **settings)
