"""Folders and hub names become checkpoints, with no more traffic than they need."""

import itertools
import json
import os
import pickle
import shutil
import sys

import pytest
import torch
from huggingface_hub import (
    constants,
    get_session,
    hf_hub_download,
    scan_cache_dir,
    snapshot_download,
)
from loguru import logger

from bedplate import Engine, ModelChecksum
from bedplate.builtin.hub import bedplate_remote
from bedplate.builtin.models import BUILTIN_MODELS
from bedplate.checkpoint.describe import describe_model
from bedplate.checkpoint.files import list_text_files
from bedplate.checkpoint.source import find_checkpoint
from bedplate.plugin import ModelError, SettingsError, UnsupportedError, hookimpl
from bedplate.plugin.experimental import Remote, Repository
from models.harness import ignore, load, run
from models.stub_hub import COMMIT, REPOSITORY, serve_hub
from support.checkpoints import make_checkpoint

CLUTTER = ("consolidated.safetensors", "pytorch_model.bin", "onnx/config.json", "README.md")
TEMPLATE = "chat_template.jinja"


def describe(found):
    return describe_model(found, BUILTIN_MODELS)


def find(model=REPOSITORY, revision=None, progress=ignore, vet=describe):
    return find_checkpoint(model, revision, progress, vet, find_remote=bedplate_remote).folder


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("published"), max_shard_size="200KB")


@pytest.fixture(autouse=True)
def hub(published, tmp_path, monkeypatch):
    files = files_in(published) | dict.fromkeys(CLUTTER, b"clutter")
    yield from serve_hub(files, tmp_path / "cache", monkeypatch)


@pytest.fixture
def pauses(monkeypatch):
    """The waits between tries, ours and the client's, which are skipped."""
    seconds = []
    monkeypatch.setattr("time.sleep", seconds.append)
    return seconds


@pytest.fixture
def warnings():
    messages = []
    logger.enable("bedplate")
    sink = logger.add(messages.append, level="WARNING", format="{message}")
    yield messages
    logger.remove(sink)
    logger.disable("bedplate")


@pytest.fixture
def offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def new_weights(hub):
    return {name: data + b" " for name, data in hub.files.items() if name.startswith("model-")}


def fetch_all_but_the_template(hub):
    """As another program might."""
    for name in hub.files.keys() - {TEMPLATE}:
        hf_hub_download(REPOSITORY, name)
    hub.downloads.clear()


def test_a_first_download_draws_no_warning_from_the_client(hub, caplog):
    hub.lists_trees = True
    find()
    assert [each.message for each in caplog.records if each.levelname == "WARNING"] == []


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
        ("model.Q4.gguf", ModelError, "need a plugin.*bedplate-formats"),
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
        ("model.Q4.gguf training_args.bin", ModelError, "need a plugin.*bedplate-formats"),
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


@pytest.mark.parametrize(("revision", "count"), [(None, 1), ("v1", 1), (COMMIT, 0)])
@pytest.mark.parametrize("by_us", [True, False])
def test_a_cached_model_costs_one_request_at_most(hub, revision, count, by_us):
    hub.lists_trees = True
    find(revision=revision) if by_us else snapshot_download(REPOSITORY, revision=revision)
    hub.requests.clear()
    assert find(revision=revision, progress=lambda *report: pytest.fail("progress")).name == COMMIT
    assert len(hub.requests) == count
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_what_another_program_left_out_is_fetched(hub, revision):
    fetch_all_but_the_template(hub)
    assert (find(revision=revision) / TEMPLATE).exists()
    assert hub.downloads == [TEMPLATE]


def test_a_model_does_not_start_without_a_file_that_the_hub_lists(hub, pauses):
    fetch_all_but_the_template(hub)
    hub.fault = lambda call: call == f"GET {TEMPLATE}" and 503
    with pytest.raises(ModelError, match=f"503.*{TEMPLATE}"):
        find()


def test_older_tokenizers_and_modules_are_fetched(hub):
    wanted = {"vocab.txt", "modules.json", "2_Dense/config.json", "2_Dense/model.safetensors"}
    del hub.files["tokenizer.json"]
    hub.files |= {name: name.encode() for name in [*wanted, "2_Dense/pytorch_model.bin"]}
    folder = find()
    assert wanted <= set(hub.downloads) & set(list_text_files(folder))
    assert not any(name.endswith(".bin") for name in hub.downloads)


@pytest.mark.parametrize("revision", [None, "main"])
def test_a_cached_model_follows_its_branch(hub, offline, revision):
    old = find(revision=revision)
    hub.push({TEMPLATE: b"new"})
    hub.downloads.clear()
    new = find(revision=revision)
    assert ((new / TEMPLATE).read_bytes(), hub.downloads) == (b"new", [TEMPLATE])
    assert find(revision=COMMIT) == old
    offline()
    assert find(revision=revision) == new


def test_the_checksum_is_that_of_the_files_at_the_revision(hub, published):
    def checksum(model, revision=None):
        watch = ModelChecksum(model)
        return watch.compute(find(model, revision))

    first = checksum(str(published))
    assert checksum(REPOSITORY) == first
    hub.push({"README.md": b"reworded"})
    assert checksum(REPOSITORY) == first
    hub.push(new_weights(hub))
    assert checksum(REPOSITORY) != first == checksum(REPOSITORY, COMMIT)


@pytest.mark.parametrize("fault", [429, 503])
@pytest.mark.parametrize("period", [2, 3])
def test_a_busy_hub_is_asked_again_on_every_call(hub, published, pauses, fault, period):
    hub.lists_trees = True
    faults = itertools.cycle([fault] + [None] * period)
    hub.fault = lambda call: next(faults)
    assert files_in(find()) == files_in(published)
    hub.push(new_weights(hub))
    assert find().name == hub.commit


def test_a_dropped_connection_does_not_end_a_download(hub, published, pauses):
    faults = itertools.cycle(["drop", None, None, None])
    hub.fault = lambda call: call != "info" and next(faults)
    assert files_in(find()) == files_in(published)


@pytest.mark.parametrize(
    ("stalled", "spared"),
    [
        ("info", 0),
        ("tree", 0),
        (f"HEAD {TEMPLATE}", 0),
        (f"HEAD {TEMPLATE}", 1),
        (f"GET {TEMPLATE}", 0),
    ],
)
def test_a_stall_ends_by_the_clients_timeouts(hub, pauses, monkeypatch, stalled, spared):
    hub.lists_trees = True
    hub.files = {name: hub.files[name] for name in ("config.json", TEMPLATE)} | {
        "model.safetensors": b"weights"
    }
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.125)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.25)
    # A slow machine must not miss these timeouts, so the hub's stall is played in the transport.
    transport, waits, calls = type(get_session()._transport), [], itertools.count()
    send, library = transport.handle_request, sys.modules[transport.__module__.partition(".")[0]]

    def send_or_time_out(self, request):
        call = {"revision": "info", "tree": "tree"}.get(request.url.path.split("/")[-2])
        call = call or f"{request.method} {request.url.path.split('/')[-1]}"
        if call == stalled and next(calls) >= spared:
            waits.append(request.extensions["timeout"]["read"])
            raise library.ReadTimeout("timed out")
        request.extensions["timeout"] = {}
        return send(self, request)

    monkeypatch.setattr(transport, "handle_request", send_or_time_out)
    if stalled == "tree":
        assert find(vet=ignore).name == COMMIT
    else:
        with pytest.raises(ModelError, match=f"connection to {hub.url}"):
            find()
    assert set(waits) == {0.25 if stalled.startswith("GET") else 0.125}
    assert len(waits) <= {"info": 1, "tree": 2}.get(stalled, 7)


def test_other_users_of_the_client_keep_their_timeouts(hub):
    find()
    assert get_session().head(hub.url, timeout=77).request.extensions["timeout"]["read"] == 77


@pytest.mark.parametrize("fault", [401, 429, 503, "drop", "stall", "down"])
def test_a_cached_model_starts_when_the_hub_fails(hub, pauses, warnings, monkeypatch, fault):
    hub.lists_trees = True
    folder = find()
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1 if fault == "stall" else 10)
    hub.fault = lambda call: fault
    if fault == "down":
        hub.shutdown()
        hub.server_close()
    assert find() == folder
    assert sum(pauses) < 2
    (warning,) = warnings
    assert f"cached commit {COMMIT}" in warning


@pytest.mark.parametrize("lists_trees", [True, False])
def test_a_cached_model_starts_offline(hub, offline, warnings, lists_trees):
    hub.lists_trees = lists_trees
    folder = find()
    offline()
    hub.requests.clear()
    assert (find(), find(revision=COMMIT), hub.requests) == (folder, folder, [])
    assert ["no list" in warning for warning in warnings] == ([] if lists_trees else [True] * 2)


@pytest.mark.parametrize("lost", [TEMPLATE, "generation_config.json", "*2-of-*"])
@pytest.mark.parametrize("is_offline", [True, False])
def test_an_incomplete_model_does_not_start_without_the_hub(hub, offline, lost, is_offline):
    hub.lists_trees = True
    (path,) = find().glob(lost)
    path.unlink()
    hub.fault = lambda call: "drop"
    if is_offline:
        offline()
    with pytest.raises(ModelError, match=f"cached copy lacks {path.name}"):
        find()


def test_a_model_that_was_cached_for_text_starts_offline_and_is_completed_later(
    hub, offline, monkeypatch
):
    hub.lists_trees = True
    hub.push({"preprocessor_config.json": b"{}"})
    path = find() / "preprocessor_config.json"
    path.unlink()
    offline()
    assert find() == path.parent
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    find()
    assert path.exists()


def test_an_older_commit_is_offered_when_another_program_moved_the_branch(hub, offline):
    find()
    hub.push(new_weights(hub))
    hf_hub_download(REPOSITORY, "config.json")
    offline()
    with pytest.raises(ModelError, match=f"lacks model.safetensors.*revision: {COMMIT}"):
        find()


@pytest.mark.parametrize("breaks", ["by the hub", "by the user", "by its config"])
def test_a_broken_update_leaves_the_model_that_worked(hub, pauses, offline, breaks):
    def cancel(task, done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    old = find()
    hub.push(new_weights(hub))
    if breaks == "by the user":
        with pytest.raises(KeyboardInterrupt):
            find(progress=cancel)
    elif breaks == "by the hub":
        hub.fault = lambda call: call.startswith("GET model-00002") and 503
        assert find() == old
    else:
        hub.push({"config.json": json.dumps({"architectures": ["NewForCausalLM"]}).encode()})
        assert find() == old
    offline()
    assert find() == old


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
    with pytest.raises(ModelError, match="'someone/else' is neither a path here nor a model"):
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


def test_offline_mode_is_named(offline):
    offline()
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        find()


def test_a_hub_that_is_down_is_named_without_a_wait(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail("the client retried"))
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ModelError, match=f"connection to {hub.url}"):
        find()


def test_without_the_hubs_plugin_nothing_is_downloaded(hub):
    with pytest.raises(ModelError, match=r"no folder or file.*'builtin-hub'.*disabled_plugins"):
        Engine(REPOSITORY, disabled_plugins="builtin-hub")
    assert hub.requests == []


@pytest.mark.parametrize("name", ["shelf://models/tiny", REPOSITORY])
def test_a_plugin_fetches_names_of_its_own_and_comes_before_the_hub(hub, published, name):
    class Shelf(Remote):
        @hookimpl
        def bedplate_remote(self, name):
            self.name = name
            return self

        def download(self, revision, read, vet, progress):
            self.revision = revision
            return read(Repository(name=self.name, folder=published, files=files_in(published)))

    shelf = Shelf()
    with Engine(name, revision="v7", plugins=[shelf]) as engine:
        assert engine.plan.folder == published
    assert (shelf.name, shelf.revision, hub.requests) == (name, "v7", [])


def test_a_model_that_is_no_name_is_refused():
    with pytest.raises(ModelError, match="NoneType"):
        find_checkpoint(None, None, ignore, ignore)


def test_a_damaged_branch_in_the_cache_is_written_again(hub):
    folder = find()
    ref = folder.parents[1] / "refs/main"
    ref.write_bytes(b"\xff")
    assert find() == folder
    assert ref.read_text() == COMMIT
