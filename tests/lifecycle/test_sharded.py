import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from bedplate import (
    Engine,
    EngineError,
    ModelError,
    PluginError,
    RequestError,
    SettingsError,
    UnsupportedError,
)
from bedplate.checkpoint.saved import group_by_size
from bedplate.plugin import hookimpl
from bedplate_cpu import _native
from lifecycle.helpers import PROMPT, SMALL, answer
from support.checkpoints import make_checkpoint
from support.oracle import mean_kl, oracle_logits
from support.reference_device import ReferenceDevice
from support.simulated import inspecting

MANIFEST = "bedplate_manifest.json"
PART = "model-rank-0-part-0.safetensors"
FIXTURES = Path(__file__).parent / "version-1"
ODD = {"hidden_size": 90, "intermediate_size": 101, "head_dim": 20, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def engine(first):
    with Engine(first, **SMALL) as engine:
        yield engine


@pytest.fixture
def saved(engine, tmp_path):
    engine.save_sharded_state(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    return make_checkpoint(folder, "qwen2", dtype="bfloat16", tie_word_embeddings=True, **ODD)


def edit_manifest(folder, **changes):
    path = folder / MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read_tensors(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


@pytest.mark.parametrize(
    "settings",
    [
        {"quantization": "int8"},
        {"quantization": "int6"},
        {"quantization": "int4"},
        {"dtype": "float16", "options": {"cpu.arithmetic": "int16"}},
        {"options": {"cpu.arithmetic": "float32"}},
        {"dtype": "float32"},
    ],
    ids=str,
)
@pytest.mark.parametrize("model", ["odd", "other"])
def test_it_loads_back_bit_identical_by_itself(model, settings, tmp_path, request, monkeypatch):
    source = shutil.copytree(request.getfixturevalue(model), tmp_path / "source")
    messages = [{"role": "user", "content": "Hi"}]
    with Engine(source, **SMALL, **settings) as engine:
        expected = engine.logits(PROMPT[:70]), engine.chat_prompt(messages), engine.plan.facts
        engine.save_sharded_state(tmp_path / "saved", max_size=20_000)
    shutil.rmtree(source)
    if "quantization" in settings:
        monkeypatch.delattr(_native.Executor, "pack")  # Nothing is quantised again.
    if model == "other" and "quantization" in settings:
        monkeypatch.undo()  # Its table of positions is packed, though not quantised.
    with Engine(tmp_path / "saved", options=settings.get("options"), **SMALL) as engine:
        assert torch.equal(engine.logits(PROMPT[:70]), expected[0])
        assert (engine.chat_prompt(messages), engine.plan.facts) == expected[1:]
    assert "embedding.weight" not in read_tensors(tmp_path / "saved")


LEVELS = {
    4: [1, 4, 7, 10, 13, 17, 22, 29],
    5: [*range(12), 13, 15, 18, 22],
    6: [*range(23), 24, 26, 28, 30, 32, 35, 38, 42, 49],
}


def decode(scheme, tensors, inputs):
    """As docs/checkpoints.md describes the schemes."""
    values = tensors["weight"].float()
    if scheme == "equalised":
        return values * tensors["scales"][:, None] * tensors["input_scales"]
    if scheme.startswith("normal"):
        bits = int(scheme[-1])
        blocks = tensors["weight"].long().unflatten(1, (-1, 8 * bits))
        word, byte = torch.arange(64) // 4, torch.arange(64) % 4
        codes = blocks[..., word // 2 * 4 + byte] >> word % 2 * 4 & 15
        for bit in range(4, bits):
            codes |= (blocks[..., 8 * bit + word // 8 * 4 + byte] >> word % 8 & 1) << bit
        levels = torch.tensor(LEVELS[bits])
        values = torch.cat([levels, -1 - levels])[codes].flatten(1).float()
    signs = [[(-1.0) ** (i & j).bit_count() for j in range(64)] for i in range(64)]
    rotated = (values.unflatten(1, (-1, 64)) @ torch.tensor(signs)).flatten(1)
    return rotated[:, :inputs] * tensors["scales"][:, None] * tensors["input_scales"]


@pytest.mark.parametrize(
    ("quantization", "name", "scheme"),
    [
        (None, "layers.1.down", "equalised"),
        ("int8", "layers.1.down", "equalised-rotated-int8"),
        ("int6", "layers.1.down", "normal-int6"),
        ("int4", "layers.1.down", "normal-int5"),
        ("int4", "layers.0.gate_up", "normal-int4"),
    ],
)
def test_each_scheme_means_what_the_docs_say(odd, tmp_path, quantization, name, scheme):
    spy = inspecting(lambda _, runner: runner.model.ops.unpack(runner.model.weights[name]).tolist())
    settings = {**SMALL, "options": {"cpu.arithmetic": "int16"}, "plugins": [spy]}
    with Engine(odd, quantization=quantization, **settings) as engine:
        engine.save_sharded_state(tmp_path)
        computed_with = torch.tensor(json.loads(engine.plan.warm_ups[0].summary))
    assert json.loads((tmp_path / MANIFEST).read_text())["schemes"][name] == scheme
    stored = read_tensors(tmp_path).items()
    tensors = {key.rpartition(".")[2]: x for key, x in stored if key.startswith(f"{name}.")}
    torch.testing.assert_close(decode(scheme, tensors, computed_with.shape[1]), computed_with)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_every_level_of_kernels_reads_what_the_best_one_saved(odd, tmp_path, quantization):
    with Engine(odd, quantization=quantization, **SMALL) as engine:
        engine.save_sharded_state(tmp_path)
    for level in _native.supported_levels():
        options = {"cpu.kernels": level}
        with Engine(odd, quantization=quantization, options=options, **SMALL) as engine:
            expected = engine.logits(PROMPT[:70])
            engine.load(tmp_path)
            assert mean_kl(expected, engine.logits(PROMPT[:70])) < 0.002


def test_16_bit_weights_load_on_another_device_and_8_bit_ones_are_refused(first, tmp_path):
    with Engine(first, options={"cpu.arithmetic": "int16"}, **SMALL) as engine:
        engine.save_sharded_state(tmp_path / "16")
        engine.load(tmp_path / "16", quantization="int8")
        engine.save_sharded_state(tmp_path / "8")
    with Engine(tmp_path / "16", plugins=[ReferenceDevice()], dtype="float32") as engine:
        assert mean_kl(oracle_logits(first, PROMPT), engine.logits(PROMPT)) < 1e-5
    with pytest.raises(UnsupportedError, match="quantization='int8'"):
        Engine(tmp_path / "8", plugins=[ReferenceDevice()])
    with pytest.raises(SettingsError, match="saved with quantization='int8'"):
        Engine(tmp_path / "8", quantization="int4")


@pytest.mark.parametrize("name", ["bfloat16", "int8", "int4", "equalised", "equalised-int8"])
def test_version_1_still_opens(name):
    expected = load_file(FIXTURES / "logits.safetensors")
    expected |= load_file(FIXTURES / "more-logits.safetensors")
    options = {"cpu.kernels": "portable", "cpu.arithmetic": "int16"}
    with Engine(FIXTURES / name, options=options, **SMALL) as engine:
        logits = engine.logits(expected["token_ids"].tolist())
        assert engine.detokenize([70, 71]) == "de"
    assert mean_kl(expected[name], logits) < 1e-4


def test_parts_follow_the_pattern_and_the_size(engine, tmp_path):
    engine.save_sharded_state(tmp_path, "r{rank}-{part:03d}.safetensors", "30KB")
    names = sorted(path.name for path in tmp_path.glob("*.safetensors"))
    assert names == [f"r0-{number:03d}.safetensors" for number in range(len(names))]
    assert len(names) > 4
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    for name in names:
        tensors = load_file(tmp_path / name)
        assert len(tensors) == 1 or sum(x.nbytes for x in tensors.values()) <= 30_000


def test_the_sheets_example_of_sizes():
    tensors = [(str(size), torch.zeros(size, dtype=torch.uint8)) for size in (60, 30, 20, 150, 10)]
    groups = [list(group) for group in group_by_size(tensors, 100)]
    assert groups == [["60", "30"], ["20"], ["150"], ["10"]]


@pytest.mark.parametrize(
    ("pattern", "max_size", "param"),
    [
        *((each, None, "pattern") for each in ("../{part}.safetensors", "{part}.bin", 5)),
        *((f"{each}.safetensors", None, "pattern") for each in ("{0}", "{part.real}", "model")),
        ("all.safetensors", 1000, "pattern"),
        *((None, each, "max_size") for each in (0, -1, "big", True, float("inf"), float("nan"))),
    ],
)
def test_a_bad_argument_leaves_nothing_behind(engine, tmp_path, pattern, max_size, param):
    with pytest.raises(RequestError) as caught:
        engine.save_sharded_state(tmp_path / "saved", pattern, max_size)
    assert (caught.value.param, list(tmp_path.iterdir())) == (param, [])


def test_only_a_sharded_checkpoint_is_overwritten_and_only_if_asked(engine, saved, copy):
    with pytest.raises(RequestError, match="holds a checkpoint already"):
        engine.save_sharded_state(saved)
    for path in copy, copy / "config.json":
        with pytest.raises(RequestError, match="neither empty nor a sharded checkpoint"):
            engine.save_sharded_state(path, overwrite=True)
    engine.save_sharded_state(saved, "new.safetensors", overwrite=True)
    assert [path.name for path in saved.glob("*.safetensors")] == ["new.safetensors"]
    assert sorted(path.name for path in saved.parent.iterdir()) == ["copy", "saved"]


def test_neither_other_files_nor_the_current_folder_are_replaced(engine, saved, monkeypatch):
    (saved / "notes").mkdir()
    with pytest.raises(RequestError, match="would delete notes"):
        engine.save_sharded_state(saved, overwrite=True)
    monkeypatch.chdir(saved / "notes")
    with pytest.raises(RequestError, match="is the current folder"):
        engine.save_sharded_state(".")
    assert list(saved.parent.iterdir()) == [saved]


def test_saving_needs_the_weights_and_the_files_that_came_with_them(copy, tmp_path):
    with Engine(copy, **SMALL) as engine:
        engine.sleep()
        with pytest.raises(EngineError, match="asleep"):
            engine.save_sharded_state(tmp_path / "saved")
        engine.wake()
        (copy / "config.json").write_text("{}")
        with pytest.raises(ModelError, match=r"config\.json has changed"):
            engine.save_sharded_state(tmp_path / "saved")
    assert list(tmp_path.iterdir()) == [copy]


SAVING = """
import os, resource, signal, sys
from bedplate import Engine, ModelError
model, target, fault = sys.argv[1:]
engine = Engine(model, device="cpu", max_num_seqs=1)
def progress(task, done, total):
    if fault == "killed" and done == total:
        os.kill(os.getpid(), signal.SIGKILL)
if fault == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
try:
    engine.save_sharded_state(target, max_size=50_000, overwrite=True, progress=progress)
except ModelError as error:
    print(error, engine.logits([5]).shape)
"""


@pytest.mark.parametrize("fault", ["killed", "full"])
def test_a_save_that_is_cut_short_leaves_the_older_one_whole(saved, edited, fault):
    before = {path.name: path.read_bytes() for path in saved.iterdir()}
    command = [sys.executable, "-c", SAVING, edited, saved, fault]
    result = subprocess.run(command, capture_output=True, text=True)
    assert {path.name: path.read_bytes() for path in saved.iterdir()} == before
    if fault == "killed":
        assert result.returncode == -signal.SIGKILL
        assert list(saved.parent.glob(".saved.partial-*/new/*.safetensors"))
    else:
        assert f"Nothing was saved in {saved}" in result.stdout
        assert "File too large" in result.stdout
        assert list(saved.parent.iterdir()) == [saved]


def flip_a_bit(folder):
    content = bytearray((folder / PART).read_bytes())
    content[-5] ^= 1
    (folder / PART).write_bytes(content)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: (folder / PART).unlink(), f"{PART} is missing"),
        (lambda folder: (folder / PART).write_bytes(b"x"), f"{PART} is damaged: it has 1 bytes"),
        (flip_a_bit, f"{PART} is damaged: its checksum"),
        (lambda folder: (folder / MANIFEST).unlink(), f"nor {MANIFEST}"),
        (lambda folder: (folder / MANIFEST).write_text("{"), f"{MANIFEST} is not valid JSON"),
        (lambda folder: edit_manifest(folder, version=2, parts=7), "format version 2.*Upgrade"),
        (lambda folder: edit_manifest(folder, dtype=None), f"{MANIFEST} is damaged: dtype"),
        (lambda folder: edit_manifest(folder, parts={"../x": {}}), "plain file name"),
        (lambda folder: edit_manifest(folder, schemes={}), "lacks the weight"),
        (lambda folder: edit_manifest(folder, tensor_parallel_size=2), "tensor_parallel_size=2"),
        (lambda folder: edit_config(folder, num_hidden_layers=1), "no use for .*'layers.1"),
        (lambda folder: edit_config(folder, intermediate_size=80), "gate_up' does not fit"),
    ],
)
def test_damage_is_refused_by_name(saved, damage, words):
    damage(saved)
    with pytest.raises((ModelError, UnsupportedError), match=words):
        Engine(saved, **SMALL)


def test_a_sharded_checkpoint_wakes_from_level_2(engine, saved):
    with Engine(saved, **SMALL) as loaded:
        loaded.sleep(2)
        loaded.wake()
        assert answer(loaded) == answer(engine)


@pytest.mark.parametrize("name", ["notes.txt", "config.json", MANIFEST, "../escape"])
def test_a_plugin_adds_a_file_but_replaces_none(first, tmp_path, name):
    def describe(tensors):
        return {name: " ".join(f"{x.name}:{x.rank}" for x in tensors).encode()}

    plugin = SimpleNamespace(bedplate_shard_metadata=hookimpl(describe))
    with Engine(first, plugins=[plugin], **SMALL) as engine:
        if name == "notes.txt":
            engine.save_sharded_state(tmp_path)
            listed = (tmp_path / name).read_text().split()
            assert sorted(listed) == sorted(f"{key}:0" for key in read_tensors(tmp_path))
        else:
            with pytest.raises(PluginError, match=r"name is taken|plain file names"):
                engine.save_sharded_state(tmp_path / "saved")
            assert list(tmp_path.iterdir()) == []
