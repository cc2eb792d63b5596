"""Every family and feature computes what transformers does."""

from dataclasses import replace

import pytest
import torch

from bedplate.builtin.hub import bedplate_remote
from bedplate.checkpoint.source import find_checkpoint
from bedplate.plugin import Batch, Cache, Ops
from models.harness import TOKEN_IDS, TOLERANCE, distance, edit_config, ignore, load, run
from support.checkpoints import FAMILIES, make_checkpoint
from support.marks import slow
from support.oracle import mean_kl, oracle_logits, prose_tokens

MIXED_LAYERS = ["sliding_attention", "full_attention"]
WINDOWED = {"use_sliding_window": True, "sliding_window": 9}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def rope(*parts, **parameters):
    return {"rope_parameters": dict(*parts, **parameters)}


def noticed(first, second):
    return distance(first, second) > 10 * TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_however_the_prompt_is_cut(tmp_path, family):
    make_checkpoint(tmp_path, family, tokenizer=False)
    expected, model = oracle_logits(tmp_path, TOKEN_IDS), load(tmp_path)
    for chunk_sizes in (None, [7, 1, 33], [1]):
        assert distance(run(model, chunk_sizes=chunk_sizes), expected) < TOLERANCE


# A family, settings with a feature, and changes to config.json that take the feature away.
FEATURES = {
    "window": ("mistral", {}, {"sliding_window": None}),
    "window edge": ("mistral", {"sliding_window": 9}, {"sliding_window": 10}),
    "no window": ("mistral", {"sliding_window": None}, {"sliding_window": 24}),
    "mistral layer_types": (
        "mistral",
        {"layer_types": MIXED_LAYERS, "head_dim": 16},
        {"layer_types": None},
    ),
    "qwen2 layer_types": ("qwen2", WINDOWED | {"layer_types": MIXED_LAYERS}, {"layer_types": None}),
    "qwen3 windows": ("qwen3", WINDOWED | {"max_window_layers": 1}, {"sliding_window": 50}),
    "rms_norm_eps": ("qwen3", {"rms_norm_eps": 0.01}, {"rms_norm_eps": 1e-6}),
    "gelu": ("llama", {"hidden_act": "gelu"}, {"hidden_act": "gelu_new"}),
    "gelu_tanh": ("llama", {"hidden_act": "gelu_pytorch_tanh"}, {"hidden_act": "gelu"}),
    "relu": ("gpt2", {"activation_function": "relu"}, {"activation_function": "gelu_new"}),
    "layer_norm_epsilon": ("gpt2", {"layer_norm_epsilon": 0.01}, {"layer_norm_epsilon": 1e-5}),
    "unscaled scores": ("gpt2", {"scale_attn_weights": False}, {"scale_attn_weights": True}),
    "scores by depth": (
        "gpt2",
        {"scale_attn_by_inverse_layer_idx": True},
        {"scale_attn_by_inverse_layer_idx": False},
    ),
    "theta": ("llama", rope(rope_theta=5e5), rope()),
    "linear": ("llama", rope(rope_type="linear", factor=2.0), rope()),
    "llama3": ("llama", rope(LLAMA3), rope()),
    "llama3 band": ("llama", rope(LLAMA3, low_freq_factor=0.5), rope(LLAMA3)),
    "yarn": ("qwen2", rope(YARN), rope()),
    "yarn implied factor": ("qwen3", rope(YARN, factor=None), rope()),
    "yarn attention_factor": ("qwen2", rope(YARN, attention_factor=0.9), rope(YARN)),
    "yarn mscale": ("qwen2", rope(YARN, mscale=0.7, mscale_all_dim=1.2), rope(YARN)),
    "yarn beta_fast": ("qwen2", rope(YARN, beta_fast=2.0), rope(YARN)),
    "yarn beta_slow": ("qwen2", rope(YARN, beta_slow=0.1), rope(YARN)),
    "yarn truncate": ("qwen2", rope(YARN, truncate=False), rope(YARN)),
}


@pytest.mark.parametrize(("family", "settings", "undoing"), FEATURES.values(), ids=FEATURES)
def test_a_feature_matches_and_matters(tmp_path, family, settings, undoing):
    make_checkpoint(tmp_path, family, tokenizer=False, **settings)
    expected = oracle_logits(tmp_path, TOKEN_IDS)
    model = load(tmp_path)
    for chunk_sizes in (None, [7, 1, 33], [1]):
        assert distance(run(model, chunk_sizes=chunk_sizes), expected) < TOLERANCE
    edit_config(tmp_path, **undoing)
    assert noticed(run(load(tmp_path)), expected)


UNREAD = {
    "attn_factor": {"rope_scaling": YARN | {"attn_factor": 0.88}},
    "any other": {"rope_scaling": LLAMA3 | {"mrope_section": [2, 3, 3], "extrapolation": {}}},
    "no type": {"rope_scaling": {"factor": 2.0}},
    "partial": {"partial_rotary_factor": 0.5},
    "other families": {
        "alibi": True,
        "clip_qkv": 0.1,
        "dual_chunk_attention_config": {"chunk_size": 8},
        "pruned_heads": {"0": [1]},
        "rope_interleaved": True,
        "use_mrope": True,
    },
}


@pytest.mark.parametrize("keys", UNREAD.values(), ids=UNREAD)
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_keys_that_transformers_ignores_are_ignored(tmp_path, family, keys):
    make_checkpoint(tmp_path, family, tokenizer=False)
    edit_config(tmp_path, **keys)
    assert distance(run(load(tmp_path)), oracle_logits(tmp_path, TOKEN_IDS)) < TOLERANCE


SHAPES = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "attention bias alone": ("qwen3", {"attention_bias": True}),
    "mlp bias alone": ("llama", {"mlp_bias": True}),
    "qkv bias": ("qwen2", {}),
    "head_dim": ("mistral", {"head_dim": 24}),
    "one kv head": ("llama", {"num_key_value_heads": 1}),
    "ungrouped heads": ("llama", {"num_key_value_heads": 4}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "gpt2": ("gpt2", {"n_inner": 40}),
    "untied gpt2": ("gpt2", {"tie_word_embeddings": False}),
}


@pytest.mark.parametrize(("family", "settings"), SHAPES.values(), ids=SHAPES)
def test_a_shape_matches_and_each_of_its_weights_matters(tmp_path, family, settings):
    make_checkpoint(tmp_path, family, tokenizer=False, **settings)
    expected, model = oracle_logits(tmp_path, TOKEN_IDS), load(tmp_path)
    assert distance(run(model), expected) < TOLERANCE
    for name, weight in model.weights.items():
        assert weight.data.shape == weight.spec.shape
        whole, weight.data = weight.data, weight.data / 2
        assert noticed(run(model), expected), name
        weight.data = whole


def test_dynamic_scaling_matches_up_to_its_limit(tmp_path):
    settings = rope(rope_type="dynamic", factor=4.0) | {"max_position_embeddings": len(TOKEN_IDS)}
    model = load(make_checkpoint(tmp_path, tokenizer=False, **settings))
    assert model.config.max_model_len == len(TOKEN_IDS)
    assert distance(run(model), oracle_logits(tmp_path, TOKEN_IDS)) < TOLERANCE


@pytest.mark.parametrize("scaling", [{"type": "linear", "factor": 4.0}, YARN])
def test_a_scaling_added_to_a_config_serves_past_the_stated_length(tmp_path, scaling):
    make_checkpoint(tmp_path, "qwen2", tokenizer=False, max_position_embeddings=64)
    edit_config(tmp_path, "rope_parameters", rope_theta=1e6, rope_scaling=scaling)
    model = load(tmp_path)
    assert model.weights["rotary_table"].spec.shape == (256, 16)
    assert distance(run(model), oracle_logits(tmp_path, TOKEN_IDS)) < TOLERANCE


def test_an_old_qwen_config_puts_windows_on_the_later_layers(tmp_path):
    make_checkpoint(tmp_path, "qwen2", tokenizer=False)
    edit_config(tmp_path, "layer_types", **WINDOWED, max_window_layers=1)
    model = load(tmp_path)
    assert [layer.sliding_window for layer in model.config.model.layers] == [None, 9]
    assert distance(run(model), oracle_logits(tmp_path, TOKEN_IDS)) < TOLERANCE


class Symbol:
    """A value that allows nothing: no operators, no indexing, no attributes."""

    __slots__ = ()
    __bool__ = None


class SymbolicOps:
    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        assert hasattr(Ops, name)

        def op(*arguments):
            self.calls.append(name)
            if name == "rotate_heads":
                return [Symbol() for _ in arguments[0]]
            return [Symbol() for _ in arguments[1]] if name == "split" else Symbol()

        return op


class SymbolicCache(Cache):
    read_block = write_block = None


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_computes_only_through_its_ops(tmp_path, family):
    model = load(make_checkpoint(tmp_path, family, tokenizer=False))
    weights = {name: replace(weight, data=Symbol()) for name, weight in model.weights.items()}
    ops = SymbolicOps()
    batch = Batch(token_ids=Symbol(), positions=Symbol(), rows=Symbol(), attention=Symbol())
    layers = [Symbol(), Symbol()]
    cache = SymbolicCache(model.config, layout="", num_blocks=0, size_bytes=0, layers=layers)
    assert isinstance(type(model)(model.config, weights, ops).forward(batch, cache), Symbol)
    assert ops.calls.count("attention") == 2


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", slow("openai-community/gpt2")]
)
def test_a_real_model_matches(name):
    token_ids = prose_tokens(name, 160)
    expected = oracle_logits(name, token_ids)
    found = find_checkpoint(name, None, ignore, ignore, find_remote=bedplate_remote)
    actual = run(load(found.folder), token_ids, [101, 1, 58])
    assert mean_kl(expected, actual) < 1e-8
    assert torch.equal(actual.argmax(dim=1), expected.argmax(dim=1))
