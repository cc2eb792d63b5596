"""Finding, reading and refusing GGUF files."""

import gc
import os
import struct
import subprocess
import sys
import tempfile
import tracemalloc

import gguf
import numpy as np
import pytest
import torch
from huggingface_hub import constants

from bedplate import Engine, ModelChecksum, ModelError, UnsupportedError
from bedplate_formats.gguf.header import read_header
from formats.gguf_files import HIDDEN, dequantised, random_tensors, write_gguf
from models.stub_hub import REPOSITORY, serve_hub
from support.oracle import mean_kl
from support.published import llama_cpp_folder

TOKEN_IDS = [(7 * n * n + n) % 64 for n in range(24)]


def logits_of(model, **settings):
    with Engine(model, **settings) as engine:
        return engine.logits(TOKEN_IDS)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf") / "tiny-Q4_K_M.gguf")


@pytest.fixture(scope="module")
def logits(model):
    return logits_of(model)


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("splits")
    write_gguf(folder / "tiny-Q4_K_M.gguf", split_max_tensors=8)
    return sorted(folder.iterdir())


def test_the_header_is_what_the_gguf_package_reads(model):
    for path in model, llama_cpp_folder() / "models" / "ggml-vocab-bert-bge.gguf":
        ours, theirs = read_header(path), gguf.GGUFReader(path)
        fields = {k: x.contents() for k, x in theirs.fields.items() if not k.startswith("GGUF.")}
        assert ours.metadata == fields
        assert [
            (x.name, x.shape, x.kind, x.start_bytes, x.size_bytes) for x in ours.tensors.values()
        ] == [
            (x.name, tuple(x.shape[::-1]), x.tensor_type, x.data_offset, x.n_bytes)
            for x in theirs.tensors
        ]


def test_a_file_is_found_however_it_is_named(model, splits, logits, tmp_path):
    (blob := tmp_path / "sha256-0123").write_bytes(model.read_bytes())
    (tmp_path / "Tiny Q4_K_M: a copy.GGUF").write_bytes(model.read_bytes())
    for clutter in "mmproj-F16.gguf", "imatrix_unsloth.gguf", "._tiny.gguf", "config.json":
        (tmp_path / clutter).touch()
    folder = splits[0].parent
    assert len(splits) == 3
    for name in blob, tmp_path, splits[0], splits[2], folder, f"{folder}:q4_k_m":
        assert torch.equal(logits_of(name), logits)


def test_missing_and_renamed_parts_are_named(splits, tmp_path):
    (tmp_path / splits[0].name).write_bytes(splits[0].read_bytes())
    with pytest.raises(ModelError, match=f"{splits[1].name} is missing"):
        Engine(tmp_path / splits[0].name)
    renamed = (tmp_path / splits[0].name).rename(tmp_path / "model.gguf")
    with pytest.raises(ModelError, match=r"model\.gguf is part 1 of 3 by its metadata"):
        Engine(renamed)


def test_safetensors_beside_a_file_are_preferred_unless_it_is_chosen(
    llama, model, logits, tmp_path
):
    for path in [*llama.iterdir(), model]:
        (tmp_path / path.name).symlink_to(path)
    assert logits_of(tmp_path).shape[1] == 300
    assert torch.equal(logits_of(f"{tmp_path}:Q4_K_M"), logits)


@pytest.fixture
def hub(model, splits, tmp_path, monkeypatch):
    others = ("tiny-Q4_K.gguf", "tiny-BF16.gguf", "mmproj-F16.gguf", "config.json", "README.md")
    files = dict.fromkeys(others, b"{}") | {model.name: model.read_bytes()}
    for path in splits:
        files[f"Q8_0/{path.name.replace('Q4_K_M', 'Q8_0')}"] = path.read_bytes()
    yield from serve_hub(files, tmp_path / "cache", monkeypatch)


@pytest.mark.parametrize("lists_trees", [True, False])
@pytest.mark.parametrize(("choice", "count"), [("Q4_K_M", 1), ("tiny-Q4_K_M.gguf", 1), ("q8_0", 3)])
def test_a_choice_downloads_that_model_alone(hub, logits, monkeypatch, lists_trees, choice, count):
    hub.lists_trees = lists_trees
    for is_offline in False, False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert torch.equal(logits_of(f"{REPOSITORY}:{choice}"), logits)
    assert len(hub.downloads) == count
    assert all(choice.lower() in name.lower() for name in hub.downloads)
    with pytest.raises(ModelError, match=r"HF_HUB_OFFLINE.*(lacks tiny-BF16|no GGUF file of)"):
        Engine(f"{REPOSITORY}:BF16")


@pytest.mark.parametrize(
    ("choice", "words"), [("", "several GGUF files"), (":F16", "no GGUF file of 'F16'")]
)
def test_without_a_choice_the_files_are_listed(hub, choice, words):
    with pytest.raises(ModelError, match=f"{words}.*{REPOSITORY}:Q8_0") as caught:
        Engine(REPOSITORY + choice)
    assert [line.strip() for line in str(caught.value).splitlines()[1:]] == [
        "Q8_0/tiny-Q8_0-00001-of-00003.gguf",
        "tiny-BF16.gguf",
        "tiny-Q4_K.gguf",
        "tiny-Q4_K_M.gguf",
    ]
    assert hub.downloads == []


def test_sampling_defaults_come_from_the_file(tmp_path):
    stated = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1}
    path = write_gguf(
        tmp_path / "m.gguf", metadata={f"general.sampling.{k}": v for k, v in stated.items()}
    )
    with Engine(path) as engine:
        assert engine.plan.sampling_defaults == {
            "temperature": 0.6,
            "top_k": 20,
            "top_p": 0.95,
            "min_p": 0.05,
            "repetition_penalty": 1.1,
        }


@pytest.mark.parametrize("kind", ["IQ2_XXS", "IQ3_S", "TQ2_0"])
def test_another_type_is_widened_and_the_plan_says_what_that_costs(tmp_path, kind):
    tensors = random_tensors({"attn_k": kind, "ffn_down": kind})
    expected = logits_of(write_gguf(tmp_path / "wide.gguf", dequantised(tensors)))
    with Engine(write_gguf(tmp_path / "m.gguf", tensors)) as engine:
        assert mean_kl(expected, engine.logits(TOKEN_IDS)) < 0.004
        assert engine.plan.facts["widened"].startswith(f"{kind} to float16")
        assert "becomes 896" in engine.plan.facts["widened"]  # KiB, in two layers


@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_16_bit_weights_and_float32_norms_are_not_rounded_again(tmp_path, kind):
    tensors = {
        name: (gguf.quantize(x, gguf.GGMLQuantizationType[kind]), kind)
        if x.ndim == 2
        else (x, "F32")
        for name, (x, _) in dequantised(random_tensors()).items()
    }
    settings = {"kv_cache_dtype": "float32", "options": {"cpu.arithmetic": "auto"}}
    expected = logits_of(write_gguf(tmp_path / "wide.gguf", dequantised(tensors)), **settings)
    assert torch.equal(logits_of(write_gguf(tmp_path / "m.gguf", tensors), **settings), expected)


def test_the_checksum_covers_every_part(splits, tmp_path):
    def checksum():
        before = ModelChecksum(str(first))
        with Engine(first) as engine:
            return before.compute(engine.plan.folder, engine.plan.files)

    first, _, last = (tmp_path / path.name for path in splits)
    for path in splits:
        (tmp_path / path.name).write_bytes(path.read_bytes())
    old = checksum()
    assert checksum() == old
    last.write_bytes(last.read_bytes()[:-4] + bytes(4))
    assert checksum() != old


def test_nothing_is_left_in_the_temporary_folder(model, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    logits_of(model)
    gc.collect()
    command = [sys.executable, "-m", "bedplate", "plan", model]
    subprocess.run(
        command, env=os.environ | {"TMPDIR": str(tmp_path)}, check=True, capture_output=True
    )
    assert not list(tmp_path.glob("bedplate-*"))


def test_what_a_killed_process_left_is_removed_but_not_what_is_in_use(model, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with Engine(model):
        [in_use] = tmp_path.glob("bedplate-*")
        (left := tmp_path / "bedplate-gguf-left").mkdir()
        for folder in in_use, left:
            os.utime(folder, (0, 0))
        logits_of(model)
        assert (in_use.exists(), left.exists()) == (True, False)


def test_keys_that_change_nothing_are_accepted(tmp_path, logits):
    idle = {"use_parallel_residual": True, "rope.scaling.attn_factor": 1.0, "expert_count": 0}
    path = write_gguf(tmp_path / "m.gguf", metadata={f"llama.{k}": v for k, v in idle.items()})
    assert torch.equal(logits_of(path), logits)


def without(name):
    return {key: value for key, value in random_tensors().items() if key != name}


NORM = np.ones(HIDDEN, np.float32), "F32"


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"architecture": "rwkv7"}, UnsupportedError, "architecture 'rwkv7'"),
        ({"metadata": {"general.type": "adapter"}}, UnsupportedError, "general.type"),
        ({"metadata": {"llama.logit_scale": 8}}, UnsupportedError, "llama.logit_scale=8"),
        ({"metadata": {"llama.pooling_type": 4}}, UnsupportedError, "llama.pooling_type"),
        ({"metadata": {"llama.attention.causal": False}}, UnsupportedError, "causal"),
        ({"metadata": {"llama.rope.dimension_count": 32}}, UnsupportedError, "dimension_count"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, UnsupportedError, "longrope"),
        ({"metadata": {"llama.rope.scaling.attn_factor": 1.2}}, UnsupportedError, "attn_factor"),
        ({"tensors": {"v.post_ln.weight": NORM}}, UnsupportedError, "Ollama's own"),
        ({"metadata": {"prism.hadamard.version": 1}}, UnsupportedError, "hadamard"),
        ({"metadata": {"llama.block_count": None}}, ModelError, "llama.block_count is required"),
        ({"metadata": {"llama.block_count": 3}}, ModelError, "lacks the tensor 'blk.2"),
        ({"metadata": {"llama.block_count": 1}}, ModelError, "no use for the tensor 'blk.1"),
        ({"metadata": {"llama.attention.head_count_kv": 4}}, ModelError, "attn_k.*256 rows"),
        ({"metadata": {"llama.feed_forward_length": 512}}, ModelError, r"metadata implies \[1024"),
        ({"tensors": without("blk.1.ffn_up.weight")}, ModelError, "lacks the tensor 'blk.1.ffn_up"),
        ({"tensors": random_tensors() | {"blk.0.ffn_up.scale": NORM}}, ModelError, "no use for"),
        (
            {"tensors": random_tensors() | {"x": (np.ones(4, np.int32), "I32")}},
            UnsupportedError,
            "I32",
        ),
        ({"endianess": gguf.GGUFEndian.BIG, "tensors": {}}, UnsupportedError, "big-endian"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, arguments, error, words):
    with pytest.raises(error, match=words) as caught:
        Engine(write_gguf(tmp_path / "odd.gguf", **arguments))
    assert "odd.gguf" in str(caught.value)


def header(num_tensors=0, num_keys=0, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, num_tensors, num_keys) + rest


def text(content):
    return struct.pack("<Q", len(content)) + content


def entry(name, offset, *shape):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, offset)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"version https://git-lfs.github.com/spec/v1\n",
        header()[:10],
        header(1 << 62),
        header(0, 1 << 62),
        header(0, 1, struct.pack("<Q", 1 << 62)),
        header(0, 1, text(b"k") + struct.pack("<IIQ", 9, 0, 1 << 30)),
        header(0, 1, text(b"k") + struct.pack("<IIQ", 9, 8, 1 << 28)),
        header(0, 1, text(b"k") + struct.pack("<IIQ", 9, 9, 1) * 9999),
        header(1, 0, entry(b"t", 0, 1 << 40, 1 << 40)),
        header(1, 0, entry(b"t", 1 << 62, 8)),
        header(1, 0, entry(b"t", 0, 0, 1 << 40)),
        header(2, 0, entry(b"a", 0, 1 << 20) + entry(b"b", 0, 1 << 20)),
    ],
    ids=range(13),
)
def test_absurd_claims_are_refused_in_little_memory(tmp_path, content):
    path = tmp_path / "bad.gguf"
    path.write_bytes(content)
    if len(content) > 20:
        os.truncate(path, 1 << 32)  # so that most claims fit in the file, which is sparse
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=r"bad\.gguf is truncated or damaged"):
            read_header(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_file_that_is_cut_anywhere_is_refused(model, tmp_path):
    content, path = model.read_bytes(), tmp_path / "cut.gguf"
    for size in [*range(0, 1600, 37), len(content) // 2, len(content) - 1]:
        path.write_bytes(content[:size])
        with pytest.raises(ModelError, match=r"cut\.gguf is truncated"):
            Engine(path)


def test_a_pipe_is_not_waited_for(tmp_path):
    for name in "pipe", "pipe.gguf":
        os.mkfifo(tmp_path / name)
        with pytest.raises(ModelError, match=name):
            Engine(tmp_path / name)
