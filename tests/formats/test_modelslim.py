"""ModelSlim's checkpoints on a device that has no W8A8 kernels. tests/ascend has the chips."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from bedplate import Engine, ModelError, UnsupportedError
from support.checkpoints import make_checkpoint
from support.marks import slow
from support.modelslim import (
    DESCRIPTION,
    TOKENS,
    WEIGHTS,
    export,
    mixed,
    run_compressor,
    save_as_vllm_ascend,
)
from support.oracle import mean_kl
from support.reference_device import ReferenceDevice

QUERY = "model.layers.0.self_attn.q_proj"


def start(folder, **settings):
    limits = {"max_model_len": 64, "max_num_seqs": 2}
    return Engine(folder, plugins=[ReferenceDevice()], dtype="float32", **limits, **settings)


def logits_of(folder, **settings):
    with start(folder, **settings) as engine:
        return engine.logits(TOKENS)


@pytest.fixture(scope="module")
def qwen2(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("qwen2"), "qwen2", dtype="float16")


@pytest.mark.parametrize(
    ("family", "dtype", "kind", "how", "settings"),
    [
        ("llama", "float16", "W8A8", {}, {}),
        ("llama", "bfloat16", "W8A8S", {"norm_biases": True}, {}),
        ("qwen2", "float16", "W8A8", {"float_biases": False}, {}),
        ("qwen2", "bfloat16", "W8A8_MIX", {}, {}),
        ("qwen3", "bfloat16", mixed, {"norm_biases": True}, {}),
        ("qwen3_moe", "bfloat16", mixed, {}, {}),
        slow("qwen3", "float16", mixed, {"norm_biases": True}, {"tensor_parallel_size": 2}),
        slow("qwen3", "float16", mixed, {"norm_biases": True}, {"pipeline_parallel_size": 2}),
    ],
)
def test_it_computes_what_the_codes_stand_for(tmp_path, family, dtype, kind, how, settings):
    source = make_checkpoint(tmp_path / "source", family, dtype=dtype)
    wanted = export(source, tmp_path / "slim", kind, **how)
    assert mean_kl(wanted, logits_of(tmp_path / "slim", **settings)) < 1e-6


def test_cpu_keeps_the_codes_and_rounds_only_the_inputs(qwen2, tmp_path):
    wanted = export(qwen2, tmp_path / "slim", mixed, norm_biases=True)
    with Engine(tmp_path / "slim", device="cpu", max_model_len=64) as engine:
        logits = engine.logits(TOKENS)
        engine.sleep()
        engine.wake()
        assert torch.equal(engine.logits(TOKENS), logits)
    assert mean_kl(wanted, logits) < 0.002


def test_norm_biases_survive_saving(llama, tmp_path):
    wanted = export(llama, tmp_path / "slim", "W8A8", norm_biases=True)
    with start(tmp_path / "slim") as engine:
        engine.save_sharded_state(tmp_path / "saved")
    assert mean_kl(wanted, logits_of(tmp_path / "saved")) < 1e-6


def test_older_names_and_parts_load_alike(qwen2, tmp_path):
    folder = tmp_path / "slim"
    wanted = export(qwen2, folder, "W8A8", norm_biases=True)
    tensors = {name: x.clone() for name, x in load_file(folder / WEIGHTS).items()}
    for suffix in "weight", "bias":
        tensors[f"model.norm.module.{suffix}"] = tensors[f"model.norm.{suffix}"].clone()
    (folder / WEIGHTS).unlink()
    (folder / DESCRIPTION).rename(folder / "quant_model_description_w8a8.json")
    parts = {name: f"quant_model_weight_w8a8-{n % 2}.safetensors" for n, name in enumerate(tensors)}
    for part in set(parts.values()):
        save_file({name: x for name, x in tensors.items() if parts[name] == part}, folder / part)
    index = folder / "quant_model_weight_w8a8.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": parts}))
    assert mean_kl(wanted, logits_of(folder)) < 1e-6


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({f"{QUERY}.weight": "W4A8_DYNAMIC"}, "q_proj.weight' the type 'W4A8_DYNAMIC'"),
        ({"kv_cache_type": "C8"}, "kv_cache_type='C8'"),
        ({"fa_quant_type": "FAQuant"}, "fa_quant_type"),
        ({"metadata": {"quarot": {}}}, "rotations at run time"),
    ],
)
def test_other_kinds_are_refused_before_the_weights(qwen2, tmp_path, change, words):
    export(qwen2, tmp_path / "slim", "W8A8")
    path = tmp_path / "slim" / DESCRIPTION
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    (tmp_path / "slim" / WEIGHTS).write_bytes(b"never read")
    with pytest.raises(UnsupportedError, match=words):
        logits_of(tmp_path / "slim")


@pytest.mark.parametrize(
    ("kind", "suffix", "change", "error", "words"),
    [
        ("W8A8_DYNAMIC", "weight_scale", lambda x: x.repeat(1, 2), UnsupportedError, "each group"),
        ("W8A8_DYNAMIC", "weight_offset", torch.ones_like, ModelError, "is not zero"),
        ("W8A8", "input_scale", torch.zeros_like, ModelError, "out of range"),
        ("W8A8", "quant_bias", lambda x: x[1:], ModelError, "quant_bias"),
        ("W8A8", "deq_scale", None, ModelError, "deq_scale"),
        ("W8A8", "weight", torch.Tensor.half, ModelError, "is described as W8A8"),
    ],
)
def test_a_bad_tensor_is_named(qwen2, tmp_path, kind, suffix, change, error, words):
    export(qwen2, tmp_path / "slim", kind)
    tensors = {name: x.clone() for name, x in load_file(tmp_path / "slim" / WEIGHTS).items()}
    old = tensors.pop(name := f"{QUERY}.{suffix}")
    save_file(tensors | ({name: change(old)} if change else {}), tmp_path / "slim" / WEIGHTS)
    with pytest.raises(error, match=words):
        logits_of(tmp_path / "slim")


def test_a_compressed_checkpoint_is_refused_here(qwen2, tmp_path):
    export(qwen2, tmp_path / "slim", "W8A8S")
    shares = save_as_vllm_ascend(tmp_path / "slim", tmp_path / "shares", 1)
    with pytest.raises(
        UnsupportedError, match="'w8a8-compressed', which device 'reference' cannot"
    ):
        logits_of(run_compressor(shares, tmp_path / "slim" / DESCRIPTION))
