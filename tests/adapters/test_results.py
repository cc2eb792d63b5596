"""What adapters compute, against peft."""

import pytest
import torch

from adapters.conftest import EVERYTHING, TOKENS
from bedplate import Engine, SamplingParams
from formats.gguf_files import convert, make_exact_in_q8_0
from support.adapters import make_adapter, peft_logits
from support.checkpoints import make_checkpoint
from support.marks import slow
from support.oracle import mean_kl, prose_tokens
from support.reference_device import ReferenceDevice
from support.simulated import card_witness


def assert_matches_peft(engine, model, name, folder, most_kl=1e-8, tokens=TOKENS):
    expected = peft_logits(model, folder, tokens)
    assert mean_kl(expected, engine.logits(tokens, adapter=name)) < most_kl
    assert mean_kl(expected, engine.logits(tokens)) > max(10 * most_kl, 1e-3)


def assert_mixed_batch_matches(engine, model, adapters, prompt, most_error):
    names = [*adapters, None]
    params = [SamplingParams(max_tokens=6, seed=0, logprobs=0, adapter=name) for name in names]
    for _ in range(2):
        for name, output in zip(names, engine.generate([prompt] * len(names), params), strict=True):
            logits = peft_logits(model, adapters.get(name), prompt + output.token_ids[:-1])
            chosen = torch.tensor(output.token_ids)[:, None]
            expected = logits[len(prompt) - 1 :].log_softmax(-1).gather(1, chosen)[:, 0]
            actual = torch.tensor([each.logprob for each in output.logprobs])
            torch.testing.assert_close(actual, expected, rtol=0, atol=most_error)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["k_proj"], "layers_to_transform": [1], "dtype": torch.bfloat16},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"use_rslora": True, "r": 5, "dtype": torch.float16},
        {
            "rank_pattern": {"q_proj": 2, r"layers\.1\..*up_proj": 33},
            "alpha_pattern": {"^model.layers.0.mlp.down_proj": 3, "down_proj": 50, "proj": 1},
        },
    ],
    ids=["one-part", "embedding", "head", "rslora", "patterns"],
)
def test_each_way_of_saving_matches_peft(base, tmp_path, settings):
    make_adapter(base, tmp_path, **settings)
    with Engine(base, adapters={"x": tmp_path}) as engine:
        assert_matches_peft(engine, base, "x", tmp_path)


@pytest.mark.parametrize(
    ("family", "targets", "config"),
    [
        ("llama", EVERYTHING, {"tie_word_embeddings": True}),
        ("qwen2", "all-linear", {}),
        ("gpt2", r".*(c_attn|c_proj|c_fc|wte|lm_head)", {}),
        ("phi3", "all-linear", {}),
        ("qwen3_5_text", "all-linear", {}),
        ("gemma3_text", EVERYTHING, {}),
        ("gemma4_text", r".*_proj", {}),
        ("lfm2", "all-linear", {}),
        ("ministral3", "all-linear", {}),
        ("qwen3_moe", r".*[qkvo]_proj", {}),
        ("deepseek_v3", r".*(q_[ab]_proj|with_mqa|o_proj)", {}),
    ],
)
def test_each_family_matches_peft(tmp_path, family, targets, config):
    model = make_checkpoint(tmp_path / "model", family, **config)
    folder = make_adapter(model, tmp_path / "x", target_modules=targets)
    for device in {"device": "cpu"}, {"plugins": [ReferenceDevice()]}:
        with Engine(model, adapters={"x": folder}, **device) as engine:
            assert_matches_peft(engine, model, "x", folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_adapters": 2},
        {"enforce_eager": True},
        {"tensor_parallel_size": 2},
        {"pipeline_parallel_size": 2, "max_adapters": 1},
        slow({"data_parallel_size": 2}),
    ],
    ids=str,
)
def test_a_batch_mixes_adapters_and_the_base(base, adapters, settings):
    with Engine(base, adapters=adapters, max_num_batched_tokens=64, **settings) as engine:
        assert_mixed_batch_matches(engine, base, adapters, TOKENS, 2e-4)


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_bits_depend_on_neither_neighbours_nor_recording(base, adapters, quantization):
    def run(names, **settings):
        params = [SamplingParams(max_tokens=5, seed=1, logprobs=3, adapter=x) for x in names]
        with Engine(base, dtype="bfloat16", quantization=quantization, **settings) as engine:
            assert "one native call" in engine.plan.facts["graph"] or "enforce_eager" in settings
            return [x.logprobs for x in engine.generate([TOKENS] * len(names), params)]

    names = ["a", None, "c", "a", "b"] * 4
    together = run(names, adapters=adapters, enable_prefix_caching=False)
    assert together == run(names, adapters=adapters, max_num_seqs=1, enforce_eager=True)
    assert together[1:2] == run([None])


def test_a_gguf_or_quantised_base_takes_them(tmp_path):
    model = make_checkpoint(tmp_path / "model")
    make_exact_in_q8_0(model)
    convert([model, "--outtype", "q8_0", "--outfile", tmp_path / "x.gguf"], are_tiny=True)
    folder = make_adapter(model, tmp_path / "x", target_modules=EVERYTHING)
    with Engine(tmp_path / "x.gguf", adapters={"x": folder}) as engine:
        assert_matches_peft(engine, model, "x", folder, 0.005)
    with Engine(model, adapters={"x": folder}, quantization="int8") as engine:
        assert_matches_peft(engine, model, "x", folder, 0.005)
        engine.save_sharded_state(tmp_path / "saved")
    with Engine(tmp_path / "saved", adapters={"x": folder}) as engine:
        assert_matches_peft(engine, model, "x", folder, 0.005)


@pytest.mark.parametrize("mode", ["lazy", slow("compile")])
def test_the_simulated_gaudi_compiles_nothing_for_an_adapter(base, adapters, mode):
    limits = {"max_model_len": 128, "max_num_seqs": 4, "max_adapters": 2, "max_adapter_rank": 20}
    card = {"device": "hpu", "simulate": True, "options": {"hpu.mode": mode}}
    witness = card_witness()
    witness.manifest = ReferenceDevice.manifest
    with Engine(base, plugins=[witness], **card, **limits) as engine:
        before = engine.stats().counters["card"]
        for name, folder in adapters.items():
            engine.add_adapter(name, folder)
        # The card computes in bfloat16, so it may stray as far as peft itself does in that.
        exact, rounded = (
            peft_logits(base, adapters["a"], TOKENS, dtype).log_softmax(-1)
            for dtype in (torch.float32, torch.bfloat16)
        )
        assert_mixed_batch_matches(
            engine, base, adapters, TOKENS, float((exact - rounded).abs().max())
        )
        for name, folder in adapters.items():
            assert_matches_peft(engine, base, name, folder, 1.5 * mean_kl(exact, rounded))
        assert engine.stats().counters["card"] == before


@pytest.mark.slow
def test_a_real_model_matches_peft(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens = prose_tokens(model, 200)
    adapters = {
        "a": make_adapter(model, tmp_path / "a", r=16, strength=0.1, target_modules=EVERYTHING),
        "b": make_adapter(model, tmp_path / "b", r=16, strength=0.1, seed=1),
    }
    with Engine(model, adapters=adapters) as engine:
        for name, folder in adapters.items():
            actual = engine.logits(tokens, adapter=name)
            print(name, "KL", mean_kl(peft_logits(model, folder, tokens), actual))
            assert_matches_peft(engine, model, name, folder, 0.0002, tokens)
        assert_mixed_batch_matches(engine, model, adapters, tokens, 0.03)
