"""Quantised safetensors give exactly the values that their own tools decode."""

import json
import pickle
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from bedplate import Engine
from bedplate.checkpoint.assembly import values_of
from bedplate.checkpoint.plain import PlainCheckpoint
from bedplate_formats.quantized.checkpoint import QuantizedCheckpoint
from bedplate_formats.quantized.config import read_scheme
from formats.packers import SCHEMES, gptq_tensors, only_in, quantize_checkpoint
from models.harness import TOKEN_IDS, edit_config, edit_tensors
from support.checkpoints import make_checkpoint
from support.marks import slow
from support.oracle import mean_kl, oracle_logits, prose_tokens
from support.reference_device import ReferenceDevice

MOST_KL = 0.004
NUM_EXPERTS = {"qwen3_moe": 8, "deepseek_v2": 12, "deepseek_v3": 12, "granitemoehybrid": 6}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = TOKEN_IDS[:48]
UP = "model.layers.0.mlp.up_proj."


def open_checkpoint(folder):
    inner = PlainCheckpoint(folder)
    return QuantizedCheckpoint(inner, read_scheme(inner.config()))


def read_values(folder):
    tensors = open_checkpoint(folder).tensors()
    return {tensor.name: values_of(tensor.read(), tensor.shape).float() for tensor in tensors}


def read_matrix(folder, name=UP + "weight"):
    (tensor,) = (x for x in open_checkpoint(folder).tensors() if x.name == name)
    return tensor.read().parts[0]


def write(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def random_bytes(*shape, low=0, high=256):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(low, high, shape, dtype=torch.uint8, generator=generator)


def divergence(source, folder, scheme, token_ids=TOKENS, **settings):
    quantize_checkpoint(source, folder / "packed", scheme, plain=folder / "plain")
    with Engine(folder / "packed", max_model_len=256, **settings) as engine:
        return mean_kl(oracle_logits(folder / "plain", token_ids), engine.logits(token_ids))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_values_are_exact(llama, tmp_path, scheme):
    folder = quantize_checkpoint(llama, tmp_path / "packed", scheme, plain=tmp_path / "plain")
    actual, expected = read_values(folder), load_file(tmp_path / "plain/model.safetensors")
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []
    assert sum(tensor.is_decoded for tensor in open_checkpoint(folder).tensors()) >= 12
    # The packer is no use as an oracle unless its values are near the original's.
    original = load_file(llama / "model.safetensors")[UP + "weight"].float()
    assert 0 < (expected[UP + "weight"] - original).norm() < 0.5 * original.norm()


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("llama", "awq"),
        ("llama", "ct-mixed"),
        ("mistral", "ct-mxfp4"),
        ("qwen2", "gptq-desc-act"),
        ("qwen3", "ct-w8a8"),
        ("gpt2", "gptq"),
        ("qwen3_moe", "gptq-dynamic"),
        ("qwen3_moe", "fp8-block"),
        ("deepseek_v2", "ct-w4a16-asym"),
        ("deepseek_v3", "fp8-small-block"),
        ("qwen3_5_text", "ct-fp8"),
        ("granitemoehybrid", "ct-w8a16"),
    ],
)
def test_logits_match_transformers_on_the_dequantised_weights(tmp_path, family, scheme):
    source = make_checkpoint(tmp_path / "source", family)
    assert divergence(source, tmp_path, scheme, plugins=[ReferenceDevice()]) < 1e-8
    # The cpu kernels round activations, which tips a random router's near ties. So there every
    # token takes every expert.
    if count := NUM_EXPERTS.get(family):
        groups = {"topk_group": 4} if family.startswith("deepseek") else {}
        edit_config(source, num_experts_per_tok=count, **groups)
    assert divergence(source, tmp_path, scheme) < MOST_KL


def smollm2_cases():
    gap = pytest.mark.xfail(
        raises=AssertionError,
        reason="Uncalibrated 2-bit weights ruin the model, which then magnifies the rounding of "
        "activations in the cpu kernels.",
    )
    for name, packer in SCHEMES.items():
        is_ruinous = name in ("gptq-2", "ct-w2a16")
        yield pytest.param(packer, id=name, marks=[gap] if is_ruinous else [])
        if is_ruinous:
            yield pytest.param(only_in(packer, ".layers.15."), id=f"{name}-in-one-layer")


@pytest.mark.slow
@pytest.mark.parametrize("scheme", list(smollm2_cases()))
def test_smollm2_matches_transformers_on_the_dequantised_weights(request, scheme):
    source = snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"])
    # Not tmp_path, which would keep 700 MB for each scheme.
    with TemporaryDirectory() as folder:
        kl = divergence(source, Path(folder), scheme, prose_tokens(source, 255))
    print(f"{request.node.callspec.id}: mean KL {kl:.1e}")
    assert kl < MOST_KL


def test_mxfp4_stacks_match_transformers(tmp_path):
    blocks, scales = random_bytes(3, 10, 4, 16), random_bytes(3, 10, 4, high=250)
    scales[0, 0] = torch.tensor([0, 1, 127, 249])
    write(tmp_path, {"quant_method": "mxfp4"}, {"up_blocks": blocks, "up_scales": scales})
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    assert torch.equal(read_values(tmp_path)["up"], expected)


@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_gpt_oss_runs_from_its_published_mxfp4(tmp_path, ranks):
    every_expert = {"num_experts_per_tok": 6, "intermediate_size": 64}  # `down` is then square.
    plain, packed = (make_checkpoint(tmp_path / x, "gpt_oss", **every_expert) for x in "ab")
    values, codes = (load_file(folder / "model.safetensors") for folder in (plain, packed))
    for name in [name for name in values if name.endswith("_proj")]:
        count, inputs, outputs = codes.pop(name).shape
        shape = count, outputs, inputs // 32
        blocks, scales = random_bytes(*shape, 16), random_bytes(*shape, low=121, high=124)
        values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        codes |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    edit_tensors(plain, lambda tensors: tensors.update(values))
    save_file(codes, packed / "model.safetensors")
    edit_config(packed, quantization_config={"quant_method": "mxfp4"})
    expected = oracle_logits(plain, TOKEN_IDS)
    with Engine(packed, plugins=[ReferenceDevice()]) as engine:
        assert mean_kl(expected, engine.logits(TOKEN_IDS)) < 1e-8
    with Engine(packed, tensor_parallel_size=ranks) as engine:
        assert "dequantised" not in engine.plan.facts
        assert mean_kl(expected, engine.logits(TOKEN_IDS)) < 0.004


def test_fp8_stacks_match_transformers_for_every_code(tmp_path):
    codes = torch.arange(3 * 8 * 64).to(torch.uint8).view(torch.float8_e4m3fn).view(3, 8, 64)
    scales = random_bytes(3, 2, 2, low=100, high=140)
    config = {"quant_method": "fp8", "weight_block_size": [4, 32]}
    write(tmp_path, config, {"up": codes, "up_scale_inv": scales})
    expected = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    actual = read_values(tmp_path)["up"]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("form", ["gptq", "gptq_v2"])
def test_every_zero_point_of_gptq_is_read(tmp_path, bits, form):
    codes, zeros = random_bytes(256, 32, high=2**bits).long(), torch.arange(256)[:, None] % 2**bits
    parts = gptq_tensors(codes, torch.ones(256, 1), zeros, torch.zeros(32), bits, form)
    del parts["g_idx"]
    config = {"quant_method": "gptq", "bits": bits, "format": form}
    write(tmp_path, config, {f"up.{suffix}": part for suffix, part in parts.items()})
    assert torch.equal(read_values(tmp_path)["up.weight"], (codes - zeros).float())


@pytest.mark.parametrize(
    ("scheme", "bits", "block_size", "scales", "has_zeros", "has_positions"),
    [
        ("gptq", 4, 32, torch.float16, False, False),
        ("gptq-3-desc-act", 3, 32, torch.float16, True, True),
        ("gptq-channel", 4, 64, torch.float16, False, False),
        ("awq", 4, 32, torch.float16, True, False),
        ("ct-w8a8", 8, 64, torch.bfloat16, False, False),
        ("ct-mxfp4", 4, 32, torch.bfloat16, False, False),
        ("fp8-block", 8, 64, torch.float32, False, False),
    ],
)
def test_a_device_is_offered_the_leanest_form(
    llama, tmp_path, scheme, bits, block_size, scales, has_zeros, has_positions
):
    matrix = read_matrix(quantize_checkpoint(llama, tmp_path, scheme))
    assert (matrix.bits, matrix.block_size, matrix.scales.dtype) == (bits, block_size, scales)
    assert (matrix.zeros is not None, matrix.positions is not None) == (has_zeros, has_positions)


@pytest.mark.parametrize(
    ("scheme", "label"),
    [
        ("awq", "AWQ, 4 bits in groups of 32"),
        ("gptq-channel", "GPTQ, 4 bits by channel, desc_act"),
        ("fp8-block", "FP8 in blocks of 128 × 128"),
        ("ct-w8a8-asym", "compressed-tensors, 8 bits by tensor"),
    ],
)
def test_a_worker_gets_the_plain_config_and_the_scheme_s_name(llama, tmp_path, scheme, label):
    checkpoint = open_checkpoint(quantize_checkpoint(llama, tmp_path, scheme))
    copy = pickle.loads(pickle.dumps(checkpoint))
    assert (copy.files(), copy.describe()) == (checkpoint.files(), {"checkpoint": label})
    assert copy.config() == PlainCheckpoint(llama).config()


def test_listing_the_tensors_imports_no_torch(llama, tmp_path):
    script = """
import pathlib, sys
from bedplate.checkpoint.plain import PlainCheckpoint
from bedplate_formats.quantized import QuantizedCheckpoint, read_scheme
for folder in sys.argv[1:]:
    inner = PlainCheckpoint(pathlib.Path(folder))
    assert QuantizedCheckpoint(inner, read_scheme(inner.config())).tensors()
assert "torch" not in sys.modules
"""
    schemes = ("ct-mixed", "gptq", "awq", "fp8-ue8m0")
    folders = [quantize_checkpoint(llama, tmp_path / scheme, scheme) for scheme in schemes]
    subprocess.run([sys.executable, "-c", script, *folders], check=True)


def test_what_only_concerns_activations_is_dropped(llama, tmp_path):
    expected = read_values(quantize_checkpoint(llama, tmp_path, "ct-w8a8")).keys()
    attention = "model.layers.0.self_attn."
    names = [UP + "input_scale", UP + "output_scale", attention + "k_scale", attention + "kv_scale"]
    extras = {name: torch.ones(1) for name in names}
    extras[UP + "input_zero_point"] = torch.ones(1, dtype=torch.int8)
    edit_tensors(tmp_path, lambda tensors: tensors.update(extras))
    assert read_values(tmp_path).keys() == expected


def test_the_zero_biases_of_autogptq_are_dropped_unless_the_model_has_them(llama, tmp_path):
    output, down = "model.layers.0.self_attn.o_proj.bias", "model.layers.0.mlp.down_proj.bias"
    biases = {output: torch.zeros(64), UP + "bias": torch.zeros(96), down: torch.eye(64)[63]}
    quantize_checkpoint(llama, tmp_path, "gptq")
    edit_tensors(tmp_path, lambda tensors: tensors.update({n: x.half() for n, x in biases.items()}))
    assert read_values(tmp_path).keys() & biases.keys() == {down}
    edit_config(tmp_path, attention_bias=True)
    assert read_values(tmp_path).keys() & biases.keys() == {down, output}


@pytest.mark.parametrize(
    ("scheme", "dtype"), [("ct-w4a16", torch.int8), ("ct-fp8", torch.float8_e4m3fn)]
)
def test_early_compressed_tensors_files_are_read(llama, tmp_path, scheme, dtype):
    expected = read_values(quantize_checkpoint(llama, tmp_path, scheme))
    config = SCHEMES[scheme].config | {"sparsity_config": {"format": "dense"}}
    edit_config(tmp_path, "quantization_config", compression_config=config)

    def add_zeros(tensors):
        tensors[UP + "weight_zero_point"] = torch.zeros(tensors[UP + "weight_scale"].shape).to(
            dtype
        )

    edit_tensors(tmp_path, add_zeros)
    torch.testing.assert_close(read_values(tmp_path), expected, rtol=0, atol=0)


def test_a_scheme_within_the_text_config_is_found(tmp_path):
    text = {"hidden_size": 8, "quantization_config": SCHEMES["awq"].config}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": text}))
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.describe()["checkpoint"].startswith("AWQ")
    assert checkpoint.config() == {"text_config": {"hidden_size": 8}}
