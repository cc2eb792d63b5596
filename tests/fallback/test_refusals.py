"""What the fallback cannot run rightly, it refuses by name."""

import json

import pytest
import torch

from bedplate import Engine
from bedplate.plugin import (
    FEATURES,
    Manifest,
    ModelError,
    Ops,
    UnsupportedError,
    hookimpl,
)
from bedplate_transformers.attention import MaskRule, NotPlainError
from bedplate_transformers.describing import describe
from fallback.sweep import TEXTS, start_engine
from models.harness import edit_config, edit_tensors
from support.oracle import mean_kl


@pytest.mark.parametrize(
    ("model_type", "changes", "complaint"),
    [
        ("roberta", {"is_decoder": False}, "RobertaForCausalLM is not causal"),
        ("gpt_neox", {"architectures": ["GPTNeoXForSequenceClassification"]}, "ForSequenceClass"),
        ("gpt_neox", {"architectures": ["OtherForCausalLM"]}, "not implement.*OtherForCausalLM"),
        ("gpt_neox", {"quantization": {"bits": 4}}, "the checkpoint is quantised"),
        ("gpt_neox", {"num_attention_heads": 7}, "GPTNeoXForCausalLM.*Check config.json"),
    ],
)
def test_another_model_is_refused(copy_of, model_type, changes, complaint):
    edit_config(folder := copy_of(model_type), **changes)
    with pytest.raises(UnsupportedError, match=complaint):
        Engine(folder)


def test_an_absurd_depth_is_refused_before_anything_is_built(copy_of):
    edit_config(folder := copy_of("gpt_neox"), num_hidden_layers=10**9)
    with pytest.raises(ModelError, match="num_hidden_layers"):
        Engine(folder)


def test_a_native_familys_save_cannot_be_forced(tiny, tmp_path):
    with Engine(tiny("llama")[0]) as engine:
        engine.save_sharded_state(tmp_path / "saved")
    with pytest.raises(UnsupportedError, match="saved from Bedplate's own LlamaForCausalLM"):
        start_engine(tmp_path / "saved")


def test_damaged_weights_are_blamed_and_not_the_way(copy_of):
    folder = copy_of("gpt_neox")
    edit_tensors(folder, lambda tensors: tensors["gpt_neox.final_layer_norm.bias"].fill_(torch.nan))
    with pytest.raises(ModelError, match=r"GPTNeoXForCausalLM gives NaN.*damaged"):
        Engine(folder)


def test_an_embedding_model_is_refused(copy_of):
    (pooling := copy_of("gpt_neox") / "1_Pooling").mkdir()
    (pooling / "config.json").write_text(json.dumps({"pooling_mode": "lasttoken"}))
    with pytest.raises(UnsupportedError, match=r"an embedding model.*GPTNeoXForCausalLM"):
        Engine(pooling.parent)


def test_a_checkpoints_own_code_is_not_run(copy_of, tmp_path):
    folder, mark = copy_of("gpt_neox"), tmp_path / "mark"
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w').close()")
    edit_config(folder, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    with pytest.raises(UnsupportedError, match=r"auto_map.*remote code"):
        Engine(folder)
    assert not mark.exists()


def test_kernels_that_a_config_names_are_ignored(tiny):
    raw = json.loads((tiny("gpt_neox")[0] / "config.json").read_text())
    spec = describe(raw | {"_attn_implementation": "someone/kernel"}, "traced")
    assert "someone" not in spec.blueprint.config_json


def test_the_plugin_can_be_left_out(tiny):
    with pytest.raises(UnsupportedError, match=r"not implement.*GPTNeoXForCausalLM"):
        Engine(tiny("gpt_neox")[0], disabled_plugins=["transformers"])


def test_several_ranks_are_refused(tiny):
    with pytest.raises(UnsupportedError, match="GPTNeoXForCausalLM cannot be divided"):
        Engine(tiny("gpt_neox")[0], tensor_parallel_size=2)


def test_a_device_that_runs_layers_refuses_before_any_weight_loads(copy_of):
    (folder := copy_of("gpt_neox")).joinpath("model.safetensors").write_bytes(b"")
    with pytest.raises(UnsupportedError, match=r"'hpu'.*'torch-models'.*GPTNeoXForCausalLM"):
        Engine(folder, device="hpu", simulate=True)


LAYER = "gpt_neox.layers.0."


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda t: t.pop(f"{LAYER}attention.dense.bias"), "lacks.*attention.dense.bias"),
        (lambda t: t.update({f"{LAYER}extra.weight": torch.ones(2)}), "no use for.*extra"),
        (lambda t: t.update({f"{LAYER}attention.dense.bias": torch.ones(2)}), "has the shape"),
    ],
)
def test_weights_that_do_not_fit_are_refused(copy_of, edit, complaint):
    edit_tensors(folder := copy_of("gpt_neox"), edit)
    with pytest.raises(ModelError, match=complaint):
        Engine(folder)


def test_old_buffers_and_other_heads_are_skipped(tiny, copy_of):
    others = {f"{LAYER}attention.bias": torch.ones(1, 1, 4, 4) > 0, "v_head.weight": torch.ones(2)}
    edit_tensors(folder := copy_of("gpt_neox"), lambda tensors: tensors.update(others))
    with Engine(folder) as engine:
        assert mean_kl(tiny("gpt_neox")[1][0], engine.logits(TEXTS[0])) < 1e-8


def test_a_missing_expert_is_refused(copy_of):
    name = "model.layers.0.mlp.experts.3.up_proj.weight"
    edit_tensors(folder := copy_of("olmoe"), lambda tensors: tensors.pop(name))
    with pytest.raises(ModelError, match=r"layers\.0\.mlp\.experts"):
        Engine(folder)


def test_a_tied_head_that_differs_from_its_embedding_is_refused(copy_of):
    edit_config(folder := copy_of("olmo3"), tie_word_embeddings=True)
    with pytest.raises(ModelError, match="set tie_word_embeddings to false"):
        Engine(folder)


def test_the_check_at_load_refuses_a_model_that_differs(tiny):
    class SwappedKeys(Ops):
        def attention(self, query, key, value, *others):
            return self.fallback.attention(query, value, key, *others)

    class Saboteur:
        manifest = Manifest(contract=1, features=set(FEATURES))

        @hookimpl(wrapper=True)
        def bedplate_ops(self):
            return SwappedKeys((yield))

    with pytest.raises(UnsupportedError, match=r"differs.*transformers\.way=stateful"):
        start_engine(tiny("gpt_neox")[0], Saboteur(), warm_up=False)


def test_a_mask_is_judged_beyond_the_length_of_the_checks():
    def in_window(sequence, head, query, key):
        return (key <= query) & (key > query - 4096)

    def in_chunk(sequence, head, query, key):
        return (key <= query) & (key // 4096 == query // 4096)

    assert MaskRule(in_window, 4096).plain_window(32768) == 4096
    for rule in (MaskRule(in_chunk, 4096), MaskRule(in_window, None)):
        with pytest.raises(NotPlainError):
            rule.plain_window(32768)


def test_a_config_far_larger_than_its_weights_is_refused_before_it_runs(copy_of):
    edit_config(folder := copy_of("gpt_neox"), hidden_size=2048)
    with pytest.raises(ModelError, match=r"describes [\d,]+ values, but the weights hold"):
        Engine(folder)
