"""Checkpoints load in every published form, and damage is named before anything is packed."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch

from bedplate import Engine
from bedplate.plugin import ModelError, Ops
from bedplate.reference.ops import ReferenceOps
from models.harness import TOKEN_IDS, TOLERANCE, distance, edit_tensors, load, run
from support.checkpoints import make_checkpoint
from support.cpu_ops import make_config
from support.oracle import oracle_logits
from support.reference_device import ReferenceDevice

DOWN = "model.layers.1.mlp.down_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


class NeverPacks(Ops):
    def __init__(self):
        pass

    def pack(self, spec, tensor):
        pytest.fail(f"{spec.name} was packed before the checkpoint was checked")


def assert_refused(folder, *culprits):
    with pytest.raises(ModelError, match=".*".join(map(re.escape, culprits))):
        load(folder, ops=NeverPacks())


@pytest.fixture
def llama(tmp_path):
    return make_checkpoint(tmp_path / "llama", tokenizer=False)


@pytest.fixture
def sharded(tmp_path):
    return make_checkpoint(tmp_path / "sharded", tokenizer=False, max_shard_size="20KB")


@pytest.fixture
def tied(tmp_path):
    return make_checkpoint(tmp_path / "tied", tokenizer=False, tie_word_embeddings=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_loads_as_it_is_or_widened(tmp_path, dtype):
    make_checkpoint(tmp_path, dtype=dtype, tokenizer=False)
    assert distance(run(load(tmp_path)), oracle_logits(tmp_path, TOKEN_IDS)) < TOLERANCE
    weights = load(tmp_path, dtype="auto").weights
    assert weights["layers.0.qkv"].data.dtype == getattr(torch, dtype)
    assert weights["rotary_table"].data.dtype == torch.float32


def test_shards_give_the_same_model(llama, sharded):
    assert len(list(sharded.glob("*.safetensors"))) > 5
    assert torch.equal(run(load(sharded)), run(load(llama)))


@pytest.mark.parametrize(
    ("family", "whole", "layer"),
    [
        (
            "qwen3",
            "embedding head rotary_table final_norm",
            "attention_norm qkv q_norm k_norm attention_output mlp_norm gate_up down",
        ),
        (
            "gpt2",
            "head position_embedding final_norm final_norm_bias",
            "attention_norm attention_norm_bias qkv qkv_bias attention_output "
            "attention_output_bias mlp_norm mlp_norm_bias up up_bias down down_bias",
        ),
    ],
)
def test_weights_have_their_canonical_names(tmp_path, family, whole, layer):
    weights = load(make_checkpoint(tmp_path, family, tokenizer=False)).weights
    in_layers = {f"layers.{index}.{name}" for index in (0, 1) for name in layer.split()}
    assert set(weights) == {*whole.split(), *in_layers}


def test_the_rotary_table_is_only_as_long_as_the_context(llama):
    short = load(llama, max_model_len=33).weights["rotary_table"].data
    assert torch.equal(short, load(llama).weights["rotary_table"].data[:33])


def test_progress_rises_to_its_total(llama):
    reports = []
    load(llama, progress=lambda task, done, total: reports.append(done / total))
    assert reports == sorted(set(reports))
    assert (reports[0], reports[-1]) == (0, 1)


def test_an_old_rotary_buffer_is_skipped(llama):
    expected = run(load(llama))
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    edit_tensors(llama, lambda tensors: tensors.update(buffer))
    assert torch.equal(run(load(llama)), expected)


def test_gpt2_loads_without_its_prefix_and_with_its_masks(tmp_path):
    def make_old(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 256, 256, dtype=torch.bool)
        tensors["h.0.attn.masked_bias"] = torch.tensor(-1e4)

    expected = run(load(make_checkpoint(tmp_path, "gpt2", tokenizer=False)))
    edit_tensors(tmp_path, make_old)
    assert torch.equal(run(load(tmp_path)), expected)


@pytest.mark.parametrize("take", [dict.get, dict.pop], ids=["as well", "instead"])
def test_a_tied_model_may_store_its_head(tied, take):
    expected = run(load(tied))
    edit_tensors(tied, lambda found: found.update({"lm_head.weight": take(found, EMBEDDING) * 1}))
    assert torch.equal(run(load(tied)), expected)


def test_a_tied_model_with_a_different_head_is_untied(tied, tmp_path):
    def add_head(tensors):
        tensors["lm_head.weight"] = tensors[EMBEDDING].clone()
        tensors["lm_head.weight"][-1] *= 2

    edit_tensors(tied, add_head)
    expected = oracle_logits(tied, TOKEN_IDS)
    assert distance(run(load(tied)), expected) < TOLERANCE
    with Engine(tied, plugins=[ReferenceDevice()]) as engine:
        engine.save_sharded_state(tmp_path / "saved")
        engine.load(tmp_path / "saved")
        assert distance(engine.logits(TOKEN_IDS), expected) < TOLERANCE


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_base_model_with_a_head_for_another_task(tmp_path, family):
    def edit(tensors):
        for name in list(tensors):
            tensors[name.partition(".")[2]] = tensors.pop(name)
        tensors["v_head.summary.weight"] = torch.ones(1, 64)

    edit_tensors(make_checkpoint(tmp_path, family, tokenizer=False, tie_word_embeddings=True), edit)
    assert distance(run(load(tmp_path)), oracle_logits(tmp_path, TOKEN_IDS)) < TOLERANCE


def test_a_missing_tensor_is_named(llama):
    edit_tensors(llama, lambda tensors: tensors.pop(DOWN))
    assert_refused(llama, "lacks", DOWN)


@pytest.mark.parametrize(
    ("name", "tensor", "detail"),
    [
        ("model.layers.2.input_layernorm.weight", torch.ones(64), "model.safetensors"),
        (DOWN, torch.ones(96, 64), "[96, 64], but config.json implies [64, 96]"),
        (DOWN, torch.ones(64, 96, dtype=torch.int8), "I8"),
        (DOWN, torch.ones(64, 96).to(torch.float8_e4m3fn), "F8_E4M3"),
    ],
    ids=["unexpected", "shape", "integer", "fp8"],
)
def test_a_wrong_tensor_is_named(llama, name, tensor, detail):
    edit_tensors(llama, lambda tensors: tensors.update({name: tensor}))
    assert_refused(llama, name, detail)


@pytest.mark.parametrize("kept_bytes", [0, 5, 100, -1])
def test_a_truncated_file_is_named(llama, kept_bytes):
    path = llama / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept_bytes])
    assert_refused(llama, str(path), "truncated")


def test_a_missing_shard_is_named(sharded):
    shard = max(sharded.glob("*.safetensors"))
    shard.unlink()
    assert_refused(sharded, str(shard), "missing")


@pytest.mark.parametrize(
    "name", ["../llama/model.safetensors", "{llama}/model.safetensors", "model.bin", None]
)
def test_an_index_names_only_safetensors_in_its_own_folder(llama, sharded, name):
    name = name and name.format(llama=llama)
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {DOWN: name}}))
    assert_refused(sharded, "index.json", repr(name))


def test_an_index_without_a_map_is_named(sharded):
    (sharded / "model.safetensors.index.json").write_text("{}")
    assert_refused(sharded, "index.json", "weight_map")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_file_is_never_resident_as_a_whole(tmp_path):
    make_checkpoint(
        tmp_path, tokenizer=False, hidden_size=512, intermediate_size=1024, num_hidden_layers=10
    )
    path = tmp_path / "model.safetensors"
    readings = []

    def mapped_bytes():
        pattern = rf"(?s){re.escape(str(path))}\n.*?Rss: +(\d+)"
        return 1024 * sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text())))

    class Watching(Ops):
        def pack(self, spec, tensor):
            packed = super().pack(spec, tensor)
            if spec.name.endswith("down"):
                readings.append(mapped_bytes())
            return packed

    load(tmp_path, ops=Watching(ReferenceOps("cpu", make_config())))
    assert 0 < max(readings) < path.stat().st_size / 2
    assert mapped_bytes() == 0
