"""Models with huge activations, against transformers in float32."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from bedplate import Engine, EngineError, SamplingParams
from bedplate.builtin.models import balancing
from support import outliers
from support.checkpoints import FAMILIES, RICHER_FAMILIES, make_checkpoint
from support.cpu_ops import make_ops, packed
from support.marks import slow
from support.oracle import mean_kl, oracle_logits, prose_tokens

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_KL = {None: 0.0002, "int8": 0.01, "int4": 0.25}
TOKENS = [(37 * i + i * i) % 300 for i in range(60)]
SMALL = {"max_model_len": 256, "max_num_seqs": 1, "kv_cache_memory_bytes": "32MiB"}


@pytest.fixture(scope="module")
def real():
    token_ids = prose_tokens(MODEL, 192)
    hf_hub_download(MODEL, "config.json")
    folder = Path(hf_hub_download(MODEL, "model.safetensors")).parent
    return folder, token_ids, oracle_logits(MODEL, token_ids)


def assert_close_at_each_width(folder, token_ids, expected, widths=MOST_KL):
    for quantization in widths:
        with Engine(folder, device="cpu", quantization=quantization, **SMALL) as engine:
            divergence = mean_kl(expected, engine.logits(token_ids))
        print(f"\n{quantization}: mean KL {divergence:.1e}")  # the figures in docs/performance.md
        assert divergence < MOST_KL[quantization]


@pytest.mark.parametrize(
    ("change", "size"),
    [
        slow("everywhere", 8192),
        slow("everywhere", 1 / 1024),
        slow("in_norms", 64),
        slow("in_norms", 1024),
        slow("in_keys", 8192),
        slow("in_down", 1024),
    ],
)
def test_a_real_model_is_as_accurate_with_outliers(real, tmp_path, change, size):
    source, token_ids, expected = real
    folder = outliers.with_outliers(source, tmp_path / "model", getattr(outliers, change), size)
    assert_close_at_each_width(folder, token_ids, expected)
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize("change", ["in_one_key_channel", "in_one_value_channel"])
def test_the_default_cache_takes_one_huge_channel_in_each_head(tmp_path, change):
    source = make_checkpoint(tmp_path / "source", dtype="bfloat16", head_dim=16)
    folder = outliers.with_outliers(source, tmp_path / "model", getattr(outliers, change), 8192)
    expected = oracle_logits(source, TOKENS)
    assert_close_at_each_width(folder, TOKENS, expected, widths=(None, "int8"))


def with_a_larger_first_token(source, folder, up, down):
    """Two neurons reach 3,000 for a first token, and put 24,000 into its residual stream."""
    outliers.with_outliers(source, folder, outliers.in_down, 1)
    tensors = {name: x.clone() for name, x in load_file(source / "model.safetensors").items()}
    tensors["model.layers.11.mlp.up_proj.weight"][[1229, 1487]] *= up
    tensors["model.layers.11.mlp.down_proj.weight"][:, [1229, 1487]] *= down
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.mark.slow
def test_a_first_token_with_millions_in_the_inputs_of_down(real, tmp_path):
    source, token_ids, expected = real
    folder = with_a_larger_first_token(source, tmp_path / "model", 1024, 1 / 1024)
    assert_close_at_each_width(folder, token_ids, expected)
    (folder / "model.safetensors").unlink()


@pytest.mark.slow
def test_a_first_token_with_a_million_in_its_residual_stream(real, tmp_path):
    """That is another model, which in transformers too minds noise in its weights twice as much.

    So 4 bits are compared with what transformers makes of the same rounded weights.
    """
    source, token_ids, _ = real
    folder = with_a_larger_first_token(source, tmp_path / "model", 64, 1)
    expected = oracle_logits(folder, token_ids)
    assert_close_at_each_width(folder, token_ids, expected, widths=(None, "int8"))
    with Engine(folder, device="cpu", quantization="int4", **SMALL) as engine:
        ours = mean_kl(expected, engine.logits(token_ids))
    ops = make_ops("auto", "float32", "int4")
    tensors = {
        name: ops.unpack(packed(ops, "linear", x)) if "proj" in name else x.float()
        for name, x in load_file(folder / "model.safetensors").items()
    }
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    # Ours also round activations, and fused matrices share their input scales.
    assert ours < 1.5 * mean_kl(expected, oracle_logits(folder, token_ids))
    (folder / "model.safetensors").unlink()


@pytest.mark.slow
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_real_model_with_outliers_on_the_simulated_310p(real, tmp_path, quantization):
    source, token_ids, expected = real
    folder = outliers.with_outliers(source, tmp_path / "model", outliers.everywhere, 8192)
    settings = {"device": "npu310p", "simulate": True, "warm_up": False, **SMALL}
    with Engine(folder, quantization=quantization, **settings) as engine:
        divergence = mean_kl(expected, engine.logits(token_ids))
    print(f"\nnpu310p, {quantization}: mean KL {divergence:.1e}")
    assert divergence < MOST_KL[quantization]
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("settings", "most_kl"),
    [
        ({"device": "npu310p", "quantization": "int8"}, 0.005),
        slow({"device": "npu310p"}, 0.0002),
        slow({"device": "hpu"}, 0.002),
        slow({"device": "hpu", "kv_cache_dtype": "fp8"}, 0.02),
        slow({"device": "npu", "runner": "xlite", "options": {"xlite.mode": "full"}}, 0.002),
        slow({"device": "cuda"}, 0.002),
    ],
    ids=str,
)
def test_outliers_on_each_simulated_device(tmp_path, settings, most_kl):
    source = make_checkpoint(tmp_path / "source", dtype="bfloat16", head_dim=64)
    folder = outliers.with_outliers(source, tmp_path / "model", outliers.everywhere, 8192)
    with Engine(folder, simulate=True, warm_up=False, **SMALL, **settings) as engine:
        assert mean_kl(oracle_logits(source, TOKENS), engine.logits(TOKENS)) < most_kl


@pytest.mark.slow
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_residual_stream_past_float16_fails_on_the_simulated_310p(tmp_path, quantization):
    def in_residual(layer, size):
        layer["mlp.down_proj.weight"] *= size

    source = make_checkpoint(tmp_path / "source", dtype="bfloat16", head_dim=64)
    folder = outliers.with_outliers(source, tmp_path / "model", in_residual, 2**16)
    settings = {"device": "npu310p", "simulate": True, "warm_up": False, **SMALL}
    with (
        Engine(folder, quantization=quantization, **settings) as engine,
        pytest.raises(EngineError, match="overflow their type"),
    ):
        engine.generate([TOKENS], SamplingParams(max_tokens=1))


def test_a_saved_checkpoint_is_balanced_too_when_it_is_narrowed(llama, tmp_path):
    folder = outliers.with_outliers(llama, tmp_path / "model", outliers.everywhere, 2**20)
    with Engine(folder, device="cpu", **SMALL) as engine:
        engine.save_sharded_state(tmp_path / "saved")
        engine.load(tmp_path / "saved", dtype="float16")
        assert mean_kl(oracle_logits(llama, TOKENS), engine.logits(TOKENS)) < MOST_KL[None]


@pytest.mark.parametrize("family", [*FAMILIES, *RICHER_FAMILIES])
def test_balancing_keeps_the_function_whatever_factors_it_picks(tmp_path, monkeypatch, family):
    generator = torch.Generator().manual_seed(0)

    def any_sizes(channels):
        return 4.0 ** torch.randint(-1, 2, (len(channels),), generator=generator)

    monkeypatch.setattr(balancing, "_sizes", any_sizes)
    monkeypatch.setattr(balancing, "_SMALLEST_SHIFT", 0)
    folder = make_checkpoint(tmp_path, family, dtype="bfloat16", tie_word_embeddings=False)
    settings = {"options": {"cpu.arithmetic": "float32"}, "kv_cache_dtype": "float32", **SMALL}
    with Engine(folder, device="cpu", dtype="float16", **settings) as engine:
        assert mean_kl(oracle_logits(folder, TOKENS), engine.logits(TOKENS)) < 1e-5


def test_a_latent_cache_takes_keys_of_any_size(tmp_path):
    folder = make_checkpoint(tmp_path, "deepseek_v3", dtype="bfloat16")
    expected = oracle_logits(folder, TOKENS)
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    for layer in range(2):
        tensors[f"model.layers.{layer}.self_attn.kv_a_layernorm.weight"] *= 2**20
        tensors[f"model.layers.{layer}.self_attn.kv_b_proj.weight"] /= 2**20
    save_file(tensors, folder / "model.safetensors")
    with Engine(folder, device="cpu", **SMALL) as engine:
        assert mean_kl(expected, engine.logits(TOKENS)) < MOST_KL[None]
