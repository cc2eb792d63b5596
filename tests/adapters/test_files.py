"""Where adapters come from, and the files that are refused."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from adapters.conftest import TOKENS
from bedplate import Engine, ModelError, OutOfMemoryError, SettingsError, UnsupportedError
from models.stub_hub import REPOSITORY, serve_hub
from support.adapters import make_adapter
from support.checkpoints import make_checkpoint
from support.reference_device import ReferenceDevice
from support.simulated import card_witness

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
TABLE = "base_model.model.model.embed_tokens.base_layer.weight"


@pytest.fixture(scope="module")
def _engine(base, adapters):
    with Engine(base, adapters={"a": adapters["a"]}) as engine:
        yield engine, engine.logits(TOKENS, adapter="a")


@pytest.fixture
def engine(_engine):
    """A refusal must leave the adapter of that name as it was."""
    engine, expected = _engine
    yield engine
    assert torch.equal(engine.logits(TOKENS, adapter="a"), expected)


@pytest.fixture
def copy(adapters, tmp_path):
    return shutil.copytree(adapters["a"], tmp_path / "copy")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("bias", "all"),
        ("lora_bias", True),
        ("peft_type", "IA3"),
        ("init_lora_weights", "pissa_niter_4"),
        ("layer_replication", [[0, 2]]),
        ("alora_invocation_tokens", [5]),
        ("trainable_token_indices", [5]),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("of_a_later_release", 1),
        ("lora_alpha", "16"),
        ("alpha_pattern", {"(": 1}),
        ("alpha_pattern", {"(.*)*x": 1}),
        ("alpha_pattern", {"q_proj": "many"}),
    ],
)
def test_a_setting_is_refused_by_name(engine, copy, key, value):
    (copy / CONFIG).write_text(json.dumps(json.loads((copy / CONFIG).read_text()) | {key: value}))
    with pytest.raises((UnsupportedError, ModelError), match=key):
        engine.add_adapter("a", copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop(QUERY.format("B")), "q_proj.*not two matrices"),
        (lambda x: x[QUERY.format("A")].fill_(torch.nan), "q_proj.*not finite"),
        (lambda x: x.update({QUERY.format("A"): torch.ones(8, 5)}), r"5\] for .*q_proj"),
        (lambda x: x.update({QUERY.format("A"): torch.ones(8, 64).int()}), "q_proj.*not F32"),
        (lambda x: x[TABLE][7].add_(0.1), "own values for .*embed_tokens"),
        (lambda x: x.update({TABLE: torch.ones(301, 64)}), r"\[301, 64\] for .*embed_tokens"),
        (lambda x: x.update({"model.norm.weight": torch.ones(64)}), "whole of 'model.norm"),
        (lambda x: x.clear(), "no lora_A"),
    ],
)
def test_a_tensor_is_refused_by_name(engine, copy, change, message):
    tensors = {name: x.clone() for name, x in load_file(copy / WEIGHTS).items()}
    change(tensors)
    save_file(tensors, copy / WEIGHTS)
    with pytest.raises((UnsupportedError, ModelError), match=message):
        engine.add_adapter("a", copy)


def test_other_files_are_named(engine, base, adapters, copy, tmp_path):
    with pytest.raises(SettingsError, match="max_adapter_rank=20"):
        engine.add_adapter("a", adapters["c"])
    with pytest.raises(ModelError, match=f"no {CONFIG}"):
        engine.add_adapter("a", base)
    with pytest.raises(SettingsError, match="cannot name an adapter"):
        engine.add_adapter("a\n", copy)
    other = make_checkpoint(tmp_path / "other", num_hidden_layers=5)
    with pytest.raises(ModelError, match=r"layers\.\d.*does not have"):
        engine.add_adapter("a", make_adapter(other, tmp_path / "deeper"))
    (copy / WEIGHTS).write_bytes((copy / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(ModelError, match="truncated"):
        engine.add_adapter("a", copy)
    (copy / WEIGHTS).rename(copy / "adapter_model.bin")
    with pytest.raises(UnsupportedError, match="never unpickles"):
        engine.add_adapter("a", copy)


def test_a_file_stands_for_its_folder(engine, copy):
    (copy / CONFIG).write_text((copy / CONFIG).read_text(), encoding="utf-8-sig", newline="\r\n")
    engine.add_adapter("again", copy / WEIGHTS)
    assert engine.adapters["again"] == engine.adapters["a"]


@pytest.fixture
def hub(adapters, tmp_path, monkeypatch):
    files = {name: (adapters["a"] / name).read_bytes() for name in (CONFIG, WEIGHTS)}
    files |= {f"step-5/{name}": (adapters["b"] / name).read_bytes() for name in files}
    yield from serve_hub(files, tmp_path / "cache", monkeypatch)


def test_the_hub_gives_a_repository_or_a_folder_in_it(engine, adapters, hub, monkeypatch):
    engine.add_adapter("b", adapters["b"])
    for is_offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        for name, path in {"a": REPOSITORY, "b": f"{REPOSITORY}:step-5"}.items():
            engine.add_adapter("fetched", path)
            assert engine.adapters["fetched"] == engine.adapters[name]


def test_an_engine_that_cannot_take_them_says_why(base, adapters, llama, tmp_path):
    with pytest.raises(UnsupportedError, match="float16"):
        Engine(llama, dtype="float16", max_adapters=1)
    with Engine(llama, dtype="float16") as engine:
        engine.save_sharded_state(tmp_path / "narrowed")
    with pytest.raises(UnsupportedError, match="float16"):
        Engine(tmp_path / "narrowed", max_adapters=1)
    with pytest.raises(UnsupportedError, match="generates"):
        Engine(make_checkpoint(tmp_path / "bert", "bert"), max_adapters=1)
    with pytest.raises(UnsupportedError, match="own code"):
        Engine(make_checkpoint(tmp_path / "olmo2", "olmo2"), max_adapters=1)
    with pytest.raises(UnsupportedError, match="feature 'adapters'"):
        Engine(base, adapters=adapters, plugins=[card_witness()])
    with pytest.raises(OutOfMemoryError, match="Lower max_adapters"):
        Engine(base, max_adapters=256, max_adapter_rank=1024, plugins=[ReferenceDevice()])
    with pytest.raises(SettingsError, match="takes a dict"):
        Engine(base, adapters=[adapters["a"]])
