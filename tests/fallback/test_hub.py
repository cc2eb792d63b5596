"""A model on the hub is judged by its config, before its weights are downloaded."""

import json

import pytest

from bedplate import Engine
from bedplate.plugin import ModelError, UnsupportedError
from bedplate_transformers import survey
from fallback.sweep import TEXTS
from models.harness import edit_tensors
from models.stub_hub import REPOSITORY, serve_hub
from support.oracle import mean_kl


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in tiny("gpt_neox")[0].iterdir()}
    yield from serve_hub(files, tmp_path / "cache", monkeypatch)


def publish(hub, **changes):
    config = json.loads(hub.files["config.json"]) | changes
    hub.push({"config.json": json.dumps(config).encode()})


def test_a_model_is_surveyed_once_although_only_its_weights_give_its_dtype(
    hub, tiny, copy_of, monkeypatch
):
    folder, calls, original = copy_of("gpt_neox"), [], survey.survey
    edit_tensors(folder, lambda tensors: tensors.update({k: x.half() for k, x in tensors.items()}))
    hub.push({"model.safetensors": (folder / "model.safetensors").read_bytes()})
    publish(hub, dtype=None, note="No other test has surveyed this config.")
    monkeypatch.setattr(survey, "survey", lambda *given: calls.append(given) or original(*given))
    with Engine(REPOSITORY) as engine:
        assert engine.plan.config.dtype == "float16"
        assert mean_kl(tiny("gpt_neox")[1][0], engine.logits(TEXTS[0])) < 1e-3
    assert len(calls) == 1


def test_a_device_without_the_feature_downloads_no_weight(hub):
    with pytest.raises(UnsupportedError, match="torch-models"):
        Engine(REPOSITORY, device="hpu", simulate=True)
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"vocab_size": 10**12}, "weight.*1000000000000, 64"),
        ({"hidden_size": 2**17}, "embed_in.weight.*131072"),
        ({"intermediate_size": 10**12}, "dense_h_to_4h.weight.*1000000000000"),
        ({"max_position_embeddings": 10**30}, "context of 1,000,000"),
        ({"num_labels": 10**5}, "num_labels=100000 must be at most"),
        ({"other": {"n_routed_experts": 10**5}}, "other.n_routed_experts=100000"),
    ],
)
def test_an_absurd_size_is_refused_without_the_weights(hub, changes, complaint):
    publish(hub, **changes)
    with pytest.raises(ModelError, match=complaint):
        Engine(REPOSITORY)
    assert "model.safetensors" not in hub.downloads
