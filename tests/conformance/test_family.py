"""`bedplate check --model` holds a model's class against transformers."""

import json

import pytest

from bedplate_testing.kit.family import check_model
from support.checkpoints import make_checkpoint

FORGETFUL = """
from bedplate.modeling import Attention, Decoder, DecoderLayer, Fields, GatedMlp, RmsNorm
from bedplate.modeling import read_decoder_spec
from bedplate.plugin import Manifest, hookimpl

manifest = Manifest(contract=1)


class Forgetful(Decoder):
    read_spec = classmethod(lambda cls, raw: read_decoder_spec(Fields(raw)))

    @classmethod
    def list_layer_weights(cls, weights, model, index):
        DecoderLayer.list_weights(weights, model)
        Attention.list_weights(weights, model, index)
        GatedMlp.list_weights(weights, model)

    def make_layer(self, layer):
        ops, attention, mlp = layer.ops, Attention(layer), GatedMlp(layer)
        first, second = RmsNorm(layer, "attention_norm"), RmsNorm(layer, "mlp_norm")

        def forward(x, batch, cache):
            x = ops.add(x, ops.all_reduce(attention(first(x), batch, cache)))
            return ops.add(x, mlp(second(x)))

        return forward


@hookimpl
def bedplate_models():
    return {"LlamaForCausalLM": Forgetful}
"""


def test_a_missing_all_reduce_fails_only_on_tensor_ranks(llama, tmp_path, monkeypatch):
    (tmp_path / "forgetful.py").write_text(FORGETFUL)
    (info := tmp_path / "forgetful-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: forgetful\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[bedplate.plugins]\nforgetful = forgetful\n")
    monkeypatch.syspath_prepend(tmp_path)
    report = check_model(str(llama), {"device": "cpu"}, {})
    assert [each.name for each in report.results if each.failure] == ["tensor-ranks"]
    assert not any(each.notes for each in report.results)
    assert "5 of 6 checks passed for LlamaForCausalLM on device 'cpu'" in str(report)
    assert "all_reduce" in str(report)


@pytest.mark.slow
def test_the_command_passes_a_built_in_family(python, tmp_path):
    folder = make_checkpoint(tmp_path / "model", "qwen3_5_text")
    done = python("bedplate", "check", "--model", str(folder), "--device", "cpu", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["model"] == "Qwen3_5ForCausalLM"
