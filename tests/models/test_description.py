"""config.json is read as transformers reads it, or refused by name."""

import json
import subprocess
import sys

import pytest
import transformers

from bedplate.builtin.models import BUILTIN_MODELS
from bedplate.checkpoint.describe import describe_model
from bedplate.checkpoint.plain import PlainCheckpoint
from bedplate.plugin import ModelError, UnsupportedError
from models.harness import edit_config
from support.checkpoints import FAMILIES, make_checkpoint

ORIGINAL = "original_max_position_embeddings"


@pytest.fixture
def describe(tmp_path):
    def describe(model_type="llama", /, models=BUILTIN_MODELS, **raw):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | raw))
        return describe_model(PlainCheckpoint(tmp_path), models)[1]

    return describe


@pytest.mark.parametrize("family", FAMILIES)
def test_missing_keys_take_transformers_defaults(describe, family):
    spelt_out = transformers.AutoConfig.for_model(family).to_dict()
    assert describe(family) == describe(family, **spelt_out)


def test_a_null_is_not_always_a_missing_key(describe):
    usual = describe("mistral").layers[0]
    nulled = describe("mistral", sliding_window=None, num_key_value_heads=None).layers[0]
    assert (usual.sliding_window, usual.num_kv_heads) == (4096, 8)
    assert (nulled.sliding_window, nulled.num_kv_heads) == (None, 32)


def test_qwen_has_no_window_unless_it_is_switched_on(describe):
    spec = describe("qwen2", sliding_window=8, max_window_layers=0, use_sliding_window=False)
    assert {layer.sliding_window for layer in spec.layers} == {None}


@pytest.mark.parametrize(
    "old",
    [
        {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_theta": 500, "rope_scaling": {"rope_type": "linear", "factor": 2}},
        {"rope_parameters": {"rope_theta": 500}, "rope_scaling": {"type": "linear", "factor": 2}},
    ],
)
def test_old_spellings_mean_the_same(describe, old):
    new = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    spec = describe(**old, torch_dtype="bfloat16")
    assert spec == describe(rope_parameters=new, dtype="bfloat16")
    assert (spec.dtype, spec.rope.theta, spec.rope.scaling) == ("bfloat16", 500, "linear")


def test_gpt2_takes_the_common_names_for_its_dimensions(describe):
    common = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 3}
    assert describe("gpt2", **common, max_position_embeddings=9) == describe(
        "gpt2", n_embd=32, n_head=2, n_layer=3, n_positions=9
    )


@pytest.mark.parametrize(
    ("stated", "scaling", "limit"),
    [
        (4096, None, 4096),
        (4096, {"type": "dynamic", "factor": 4}, 4096),
        (4096, {"type": "linear", "factor": 4}, 16384),
        (16384, {"type": "linear", "factor": 4, ORIGINAL: 4096}, 16384),
        (40960, {"type": "yarn", "factor": 4, ORIGINAL: 32768}, 131072),
        (131072, {"type": "yarn", "factor": 4, ORIGINAL: 32768}, 131072),
        (
            131072,
            {"type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4},
            131072,
        ),
    ],
)
def test_the_context_limit_follows_the_scaling(describe, stated, scaling, limit):
    assert describe(max_position_embeddings=stated, rope_scaling=scaling).max_positions == limit


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(tmp_path, encoding):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}\r\n', encoding=encoding)
    assert (
        describe_model(PlainCheckpoint(tmp_path), BUILTIN_MODELS)[1].architecture
        == "GPT2LMHeadModel"
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"", "line 1"), (b'{"a": \xff}', "decode"), (b"[]", "JSON object")],
)
def test_an_unreadable_config_is_named_with_the_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ModelError, match=rf"config\.json.*{cause}"):
        describe_model(PlainCheckpoint(tmp_path), BUILTIN_MODELS)


def test_an_unstated_dtype_is_that_of_the_weights_or_else_float32(tmp_path):
    make_checkpoint(tmp_path, dtype="float16", tokenizer=False)
    edit_config(tmp_path, "dtype")
    assert describe_model(PlainCheckpoint(tmp_path), BUILTIN_MODELS)[1].dtype == "float16"
    (tmp_path / "model.safetensors").unlink()
    assert describe_model(PlainCheckpoint(tmp_path), BUILTIN_MODELS)[1].dtype == "float32"


def test_finding_and_describing_import_no_torch(tmp_path):
    make_checkpoint(tmp_path, dtype="bfloat16", tokenizer=False)
    edit_config(tmp_path, "dtype")
    program = """
import sys
from bedplate.builtin.models import BUILTIN_MODELS
from bedplate.checkpoint import describe, source
from bedplate.plugin import Config, Settings
found = source.find_checkpoint(sys.argv[1], None, print, print)
model_class, spec = describe.describe_model(found, BUILTIN_MODELS)
model_class.weight_specs(Config(model=spec, settings=Settings()))
print(spec.dtype, *{"torch", "transformers", "huggingface_hub.hf_api"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert output.split() == ["bfloat16"]


REMOTE = {"auto_map": {"AutoModelForCausalLM": "modeling.Custom"}}


@pytest.mark.parametrize(
    ("family", "raw", "named"),
    [
        ("t5", {}, "model_type 't5'.*LlamaForCausalLM"),
        ("llama", {"architectures": ["LlamaModel"]}, "'LlamaModel'.*GPT2LMHeadModel"),
        ("custom", REMOTE, "remote code"),
        ("llama", REMOTE, "auto_map.*remote code"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantization_config.*awq"),
        ("llama", {"quantization": {"bits": 4}}, "quantization"),
        ("llama", {"dtype": "float8_e4m3fn"}, "float8_e4m3fn"),
        ("llama", {"hidden_act": "relu2"}, "hidden_act.*relu2"),
        ("llama", {"rope_scaling": {"type": "xpos"}}, "xpos"),
        ("qwen2", {"rope_scaling": {"type": "mrope"}}, "mrope"),
        ("qwen2", {"rope_parameters": {"full_attention": {}}}, "rope_parameters.full_attention"),
        (
            "llama",
            {"partial_rotary_factor": 0.5, "rope_scaling": {"type": "linear", "factor": 2}},
            "partial_rotary_factor",
        ),
        ("llama", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("llama", {"sliding_window": 16}, "sliding_window"),
        ("qwen2", {"is_causal": False}, "is_causal"),
        ("qwen3", {"layer_types": ["full_attention"] * 31 + ["linear"]}, "without linear layers"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(describe, family, raw, named):
    with pytest.raises(UnsupportedError, match=named):
        describe(family, **raw)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "architectures", "LlamaForCausalLM"),
        ("llama", "architectures", ["MistralForCausalLM"]),
        ("llama", "model_type", None),
        ("llama", "hidden_size", "4096"),
        ("llama", "hidden_size", 4100),
        ("llama", "vocab_size", True),
        ("llama", "vocab_size", 2.5),
        ("llama", "intermediate_size", float("inf")),
        ("llama", "num_hidden_layers", 0),
        ("llama", "num_hidden_layers", 10**9),
        ("llama", "num_key_value_heads", 5),
        ("llama", "head_dim", 15),
        ("llama", "rms_norm_eps", float("nan")),
        ("llama", "rms_norm_eps", -1),
        ("llama", "tie_word_embeddings", "false"),
        ("llama", "rope_theta", 0),
        ("llama", "rope_scaling", "yarn"),
        ("llama", "rope_scaling", {"type": "linear"}),
        ("llama", "rope_scaling", {"type": "llama3", "factor": 8}),
        ("llama", "dtype", 16),
        ("mistral", "sliding_window", 0),
        ("qwen2", "layer_types", ["full_attention"]),
        ("qwen2", "layer_types", ["sliding_attention"] * 32),
        ("gpt2", "n_head", 7),
    ],
)
def test_a_senseless_value_is_named(describe, family, key, value):
    with pytest.raises(ModelError, match=key):
        describe(family, **{key: value})


def test_a_plugins_class_may_stand_for_remote_code(describe):
    class Custom(BUILTIN_MODELS["LlamaForCausalLM"]):
        pass

    models = {**BUILTIN_MODELS, "MyCustomForCausalLM": Custom}
    assert describe("my_custom", models=models, **REMOTE).architecture == "MyCustomForCausalLM"
