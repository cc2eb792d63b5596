"""Folders and hub names become checkpoints, with no more traffic than they need."""

import json
import os
import pickle
import shutil
import socket
import threading

import pytest
import torch
from huggingface_hub import close_session, constants, scan_cache_dir, snapshot_download

from bedplate.models import BUILTIN_MODELS
from bedplate.models.description import describe_model
from bedplate.models.source import find_checkpoint
from bedplate.plugin import ModelError, SettingsError, UnsupportedError
from models.harness import ignore, load, run
from models.stub_hub import COMMIT, REPOSITORY, StubHub
from support.checkpoints import make_checkpoint

CLUTTER = ("consolidated.safetensors", "pytorch_model.bin", "onnx/config.json", "README.md")


def find(model=REPOSITORY, revision=None, progress=ignore):
    return find_checkpoint(
        model, revision, progress, lambda folder: describe_model(folder, BUILTIN_MODELS)
    )


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("published"), max_shard_size="200KB")


@pytest.fixture(autouse=True)
def hub(published, tmp_path, monkeypatch):
    server = StubHub(files_in(published) | dict.fromkeys(CLUTTER, b"clutter"))
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "DOWNLOAD_CHUNK_SIZE": 50_000,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "*")
    connect = socket.create_connection

    def connect_to_stub(address, *args, **kwargs):
        if address != server.server_address:
            pytest.fail(f"the hub's client was about to reach {address}")
        return connect(address, *args, **kwargs)

    monkeypatch.setattr(socket, "create_connection", connect_to_stub)
    # The client keeps its proxies and connections, which must not pass in or out of a test.
    close_session()
    threading.Thread(target=server.serve_forever, args=[0.005]).start()
    yield server
    close_session()
    server.shutdown()
    server.server_close()


def test_a_folder_is_found_by_any_kind_of_path(published, monkeypatch):
    monkeypatch.setenv("HOME", str(published.parent))
    monkeypatch.chdir(published.parent)
    spellings = (published, f"{published}/", f"~/{published.name}", published.name)
    assert {find(spelling) for spelling in spellings} == {published}


@pytest.mark.parametrize("name", ["./absent", "/absent/model", "~absent/model", "a/b/c", "a\0", ""])
def test_a_missing_folder_is_not_looked_for_on_the_hub(hub, name):
    with pytest.raises(ModelError, match=r"no folder|empty"):
        find(name)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "error", "words"),
    [
        ("model.Q4.gguf", UnsupportedError, "GGUF"),
        ("model.pt", UnsupportedError, "pickled"),
        ("model.safetensors", ModelError, "is a file. Give the folder"),
    ],
)
def test_a_file_is_refused_for_what_it_is(tmp_path, name, error, words):
    (tmp_path / name).touch()
    with pytest.raises(error, match=words):
        find(tmp_path / name)


@pytest.mark.parametrize(
    ("names", "error", "words"),
    [
        ("config.json pytorch_model.bin", UnsupportedError, "pickled.*pytorch_model.bin"),
        ("model.Q4.gguf training_args.bin", UnsupportedError, "GGUF"),
        ("adapter_config.json adapter_model.safetensors", UnsupportedError, "LoRA"),
        ("config.json model-1-of-2.safetensors", ModelError, "neither.*index.json"),
        ("model.safetensors", ModelError, "no config.json"),
        ("README.md", ModelError, "no model.safetensors"),
    ],
)
def test_other_contents_are_refused_here_and_on_the_hub(hub, tmp_path, names, error, words):
    hub.files = dict.fromkeys(names.split(), b"")
    for name in hub.files:
        (tmp_path / name).touch()
    for model in (tmp_path, REPOSITORY):
        with pytest.raises(error, match=words):
            find(model)
    assert hub.downloads == []


def test_a_pickle_is_never_opened(published, tmp_path):
    class Tripwire:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    folder = shutil.copytree(published, tmp_path / "model")
    for name in ("pytorch_model.bin", "training_args.bin", "consolidated.pth"):
        (folder / name).write_bytes(pickle.dumps(Tripwire()))
    assert torch.equal(run(load(find(folder))), run(load(published)))
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    with pytest.raises(UnsupportedError, match="pickled"):
        find(folder)
    assert not (tmp_path / "unpickled").exists()


def test_a_folder_has_no_revisions(published):
    with pytest.raises(SettingsError, match="revision='v1'"):
        find(published, "v1")


def test_a_download_takes_what_is_needed_and_prints_nothing(hub, published, capfd):
    folder = find()
    assert capfd.readouterr() == ("", "")
    assert sorted(hub.downloads) == sorted(files_in(published))
    assert torch.equal(run(load(folder)), run(load(published)))


def test_a_single_file_is_preferred_to_shards(hub):
    hub.files["model.safetensors"] = b"whole"
    find()
    assert [name for name in hub.downloads if "safetensors" in name] == ["model.safetensors"]


def test_progress_counts_the_bytes_of_all_shards(published):
    reports = []
    find(progress=lambda task, done, total: reports.append((done, total)))
    sizes = [path.stat().st_size for path in published.glob("*.safetensors")]
    assert reports == sorted(reports)
    assert reports[-1] == (sum(sizes), sum(sizes))
    assert len(set(reports)) > 2 * len(sizes)


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    hub.files["config.json"] = json.dumps({"architectures": ["NewForCausalLM"]}).encode()
    with pytest.raises(UnsupportedError, match="NewForCausalLM"):
        find()
    assert not any(name.endswith(".safetensors") for name in hub.downloads)


@pytest.mark.parametrize("revision", [None, "v1", COMMIT])
@pytest.mark.parametrize("listed", [True, False], ids=["with a listing", "without"])
def test_a_cached_model_needs_no_request(hub, revision, listed):
    folder = find(revision=revision)
    if not listed:
        shutil.rmtree(folder.parents[1] / "bedplate")
    hub.requests.clear()
    assert find(revision=revision) == folder
    assert hub.requests == []


@pytest.mark.parametrize("fetch", [find, lambda: snapshot_download(REPOSITORY)], ids=["us", "hf"])
def test_a_file_that_was_never_published_is_not_asked_for_again(hub, fetch):
    hub.lists_trees = True
    del hub.files["tokenizer_config.json"]
    fetch()
    hub.requests.clear()
    find()
    assert hub.requests == []
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []


def test_the_pooling_that_transformers_leaves_behind_is_fetched(hub):
    del hub.files["generation_config.json"]
    shutil.rmtree(find().parents[1] / "bedplate")
    hub.files |= {"modules.json": b"[]", "1_Pooling/config.json": b"{}"}
    assert (find() / "1_Pooling/config.json").exists()


@pytest.mark.parametrize("pattern", ["*2-of-*", "*.index.json", "tokenizer.json", "*.jinja"])
def test_a_partial_download_is_completed(hub, pattern):
    (lost,) = find().glob(pattern)
    lost.resolve().unlink()
    lost.unlink()
    hub.downloads.clear()
    assert (find() / lost.name).exists()
    assert hub.downloads == [lost.name]


def test_progress_can_cancel_a_download_which_later_completes(published):
    def cancel(task, done, total):
        if done:
            raise InterruptedError("enough")

    with pytest.raises(InterruptedError, match="enough"):
        find(progress=cancel)
    assert files_in(find()) == files_in(published)


def test_an_unknown_model_or_revision_is_named():
    with pytest.raises(ModelError, match="'someone/else' is neither a folder here nor a model"):
        find("someone/else")
    with pytest.raises(ModelError, match="no revision 'v2'"):
        find(revision="v2")


def test_a_gated_model_says_how_to_get_in(hub):
    hub.gated = True
    with pytest.raises(ModelError, match=r"gated.*HF_TOKEN"):
        find()


def test_a_shard_that_the_hub_lacks_is_named(hub):
    shard = max(name for name in hub.files if name.startswith("model-"))
    del hub.files[shard]
    with pytest.raises(ModelError, match=f"lacks {shard}"):
        find()


def test_offline_mode_is_named(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        find()


def test_a_hub_that_is_down_is_named_without_a_wait(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail("the client retried"))
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ModelError, match=f"connection to {hub.url}"):
        find()


def test_a_model_that_is_no_name_is_refused():
    with pytest.raises(ModelError, match="NoneType"):
        find_checkpoint(None, None, ignore, ignore)
