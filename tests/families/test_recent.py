"""Gemma, Phi, gpt-oss and the other recent families, against transformers."""

import json

import pytest
import torch
import transformers

from bedplate import Engine, ModelError, SamplingParams, UnsupportedError
from bedplate.builtin.models import BUILTIN_MODELS
from bedplate_cpu import _native
from models.harness import TOKEN_IDS, edit_config, edit_tensors, load, run
from support.checkpoints import GEMMA4_MOE, LONGROPE, RECENT_FAMILIES, make_checkpoint
from support.marks import slow
from support.oracle import mean_kl, oracle_logits

VARIANTS = [
    *((family, {}) for family in RECENT_FAMILIES),
    ("gemma4_unified_text", {}),
    ("gemma2", {"attn_logit_softcapping": None, "attention_bias": True}),
    ("gemma4_text", GEMMA4_MOE),
    ("gemma4_text", {"attention_k_eq_v": True, "attention_bias": True, "num_kv_shared_layers": 1}),
    ("phi3", {"sliding_window": 20, "tie_word_embeddings": True, "partial_rotary_factor": 1.0}),
    ("mixtral", {"sliding_window": 20}),
    ("glm4_moe", {"use_qk_norm": False, "n_group": 2, "first_k_dense_replace": 0}),
    ("smollm3", {"use_sliding_window": True, "sliding_window": 20, "mlp_bias": True}),
    ("lfm2", {"conv_bias": True, "conv_L_cache": 4, "tie_word_embeddings": False}),
]
PROMPTS = [TOKEN_IDS[start : start + 9 + start] for start in range(0, 40, 5)]
SCORED = SamplingParams(max_tokens=24, temperature=0, ignore_eos=True, logprobs=3)


@pytest.mark.parametrize(("family", "changes"), VARIANTS, ids=lambda value: str(value)[:40])
def test_the_reference_and_every_level_of_kernels_match_transformers(tmp_path, family, changes):
    folder = make_checkpoint(tmp_path, family, **changes)
    model, expected = load(folder, max_num_seqs=1), oracle_logits(folder, TOKEN_IDS)
    for chunk_sizes in (None, [7, 1, 67, 2]):
        assert mean_kl(expected, run(model, chunk_sizes=chunk_sizes)) < 1e-8
    for level, tokens in zip(_native.supported_levels(), [2048, 13, 1] * 2, strict=False):
        settings = {"max_num_batched_tokens": tokens, "block_size": 16, "max_num_seqs": 1}
        with Engine(folder, options={"cpu.kernels": level}, **settings) as engine:
            assert (expected - engine.logits(TOKEN_IDS)).abs().max() < 0.002
            assert mean_kl(expected, engine.logits(TOKEN_IDS)) < 1e-8
            assert engine.plan.facts["graph"].endswith("one native call")


@pytest.mark.parametrize(
    ("family", "changes"), [*((x, {}) for x in RECENT_FAMILIES), ("gemma4_text", GEMMA4_MOE)]
)
def test_every_weight_matters(tmp_path, family, changes):
    """Otherwise the comparisons could pass with a part left out."""
    model = load(make_checkpoint(tmp_path, family, **changes), max_num_seqs=1)
    expected = run(model)
    for name, weight in model.weights.items():
        kept = weight.data
        weight.data = kept * torch.linspace(-2, 2, kept.numel()).view(kept.shape)
        assert mean_kl(expected, run(model)) > 1e-5, name
        weight.data = kept


@pytest.mark.parametrize("family", RECENT_FAMILIES)
def test_neighbours_chunks_threads_preemption_and_saving_change_no_bit(
    checkpoint, tmp_path, family
):
    folder, options = checkpoint(family, "bfloat16"), {"cpu.threads": 3}
    with Engine(folder, options={"cpu.threads": 1}, enforce_eager=True, max_num_seqs=1) as engine:
        alone = [engine.generate(prompt, SCORED)[0].logprobs for prompt in PROMPTS]
    settings = {"block_size": 16, "max_num_batched_tokens": 23, "max_model_len": 128}
    with Engine(folder, options=options, max_num_seqs=8, **settings) as engine:
        tight = engine.plan.cache_cost.total_bytes(engine.plan.config.blocks_held(128) + 1)
        engine.save_sharded_state(tmp_path / "saved")
        engine.load(tmp_path / "saved", kv_cache_memory_bytes=tight)
        assert [output.logprobs for output in engine.generate(PROMPTS, SCORED)] == alone
        assert engine.stats().preemptions


@pytest.mark.parametrize("family", [*RECENT_FAMILIES, "gemma4_unified_text"])
def test_a_key_that_is_left_out_has_transformers_default(family):
    stated = {"head_dim": 128} if family == "glm4_moe" else {}  # Its default is no model's.
    config = transformers.AutoConfig.for_model(family, **stated)
    name = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__
    read = BUILTIN_MODELS[name].read_spec
    assert read(stated) == read(json.loads(config.to_json_string(use_diff=False)))


@pytest.mark.parametrize(
    ("family", "changes", "ranks"),
    [
        slow(family, changes, {kind: 2})
        for family, changes in [*((x, {}) for x in RECENT_FAMILIES), ("gemma4_text", GEMMA4_MOE)]
        for kind in ("tensor_parallel_size", "pipeline_parallel_size")
        if kind == "tensor_parallel_size" or changes or family in ("gemma3_text", "lfm2")
    ],
)
def test_on_two_ranks(tmp_path, family, changes, ranks):
    folder = make_checkpoint(tmp_path, family, **changes)
    with Engine(folder, max_num_batched_tokens=23, block_size=16, **ranks) as engine:
        assert mean_kl(oracle_logits(folder, TOKEN_IDS), engine.logits(TOKEN_IDS)) < 1e-8


def test_longrope_is_exact_by_default_and_past_the_original_context(tmp_path):
    folder = make_checkpoint(tmp_path, "phi3", **LONGROPE)
    with Engine(folder) as engine:
        assert engine.plan.max_model_len == 64
        assert mean_kl(oracle_logits(folder, TOKEN_IDS[:64]), engine.logits(TOKEN_IDS[:64])) < 1e-8
        engine.load(folder, max_model_len=256)
        assert mean_kl(oracle_logits(folder, TOKEN_IDS), engine.logits(TOKEN_IDS)) < 1e-8


def test_a_connector_keeps_longropes_two_kinds_of_key_apart(tmp_path):
    folder = make_checkpoint(tmp_path / "phi3", "phi3", **LONGROPE)
    settings = {"kv_connector": "folder", "options": {"folder.path": tmp_path / "kv"}}
    reused = []
    for length in (64, 256, 256):
        with Engine(folder, max_model_len=length, block_size=16, **settings) as engine:
            reused.append(engine.generate(TOKEN_IDS[:35], SCORED)[0].num_cached_tokens)
    assert reused == [0, 0, 32]


_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 16, "head_dim": 16}
_QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}


@pytest.mark.parametrize(
    ("family", "whole", "parts"),
    [
        ("gemma3_text", "gemma3", {"vision_config": _VISION, "mm_tokens_per_image": 4}),
        ("gemma4_text", "gemma4", {"vision_config": _VISION | {"num_key_value_heads": 2}}),
        ("ministral3", "mistral3", {"vision_config": _VISION, "tie_word_embeddings": False}),
        ("mistral", "mistral3", {"vision_config": _VISION, "tie_word_embeddings": False}),
        ("qwen3_5_moe_text", "qwen3_5_moe", {"vision_config": _QWEN_VISION}),
    ],
)
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, checkpoint, family, whole, parts):
    text = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(family))
    config = transformers.AutoConfig.for_model(whole, text_config=text.config.to_dict(), **parts)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(tmp_path)
    if whole == "mistral3":  # As published, with a head of its own and no word of it.
        edit_config(tmp_path, "tie_word_embeddings")
    with torch.no_grad():
        expected = model(torch.tensor([TOKEN_IDS])).logits[0]
    assert mean_kl(expected, run(load(tmp_path, max_num_seqs=1))) < 1e-8
    edit_config(tmp_path, is_causal=False)  # transformers passes it on to the text model.
    with pytest.raises(UnsupportedError, match="is_causal"):
        load(tmp_path)


def test_ministrals_queries_grow_by_the_original_context_that_its_rope_has(tmp_path):
    edit_config(make_checkpoint(tmp_path, "ministral3"), original_max_position_embeddings=16)
    assert mean_kl(oracle_logits(tmp_path, TOKEN_IDS), run(load(tmp_path))) < 1e-8


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen3_moe", "glm4_moe", "mixtral"])
def test_experts_may_be_stored_one_by_one_or_stacked(tmp_path, checkpoint, family):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(family))
    model.save_pretrained(tmp_path, save_original_format=False)
    edit_tensors(tmp_path, lambda tensors: tensors["model.layers.1.mlp.experts.gate_up_proj"])
    assert torch.equal(run(load(tmp_path)), run(load(checkpoint(family))))


def test_configs_as_they_were_first_published(tmp_path):
    def check(family, *removed, made_with={}, **changes):  # noqa: B006
        folder = make_checkpoint(tmp_path / family, family, **made_with)
        expected = run(load(folder))
        edit_config(folder, *removed, **changes)
        assert torch.equal(run(load(folder)), expected)

    old = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "sliding_window_pattern": 2}
    check("gemma3_text", "rope_parameters", "layer_types", rope_theta=1e6, **old)
    old = {"global_head_dim": 16, "num_global_key_value_heads": 1}
    check("gemma4_text", "per_layer_config", made_with=GEMMA4_MOE, **old)
    scaling = {**LONGROPE["rope_parameters"], "type": "su", "rope_type": None}
    old = {"auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"}, "rope_scaling": scaling}
    check("phi3", "rope_parameters", made_with=LONGROPE, partial_rotary_factor=0.75, **old)
    check("lfm2", "layer_types", "intermediate_size", full_attn_idxs=[1], block_ff_dim=130)


@pytest.mark.parametrize(
    ("family", "key", "value", "error"),
    [
        ("gemma3_text", "use_bidirectional_attention", True, UnsupportedError),
        ("gemma3_text", "attn_logit_softcapping", 50, UnsupportedError),
        ("gemma2", "final_logit_softcapping", -1, ModelError),
        ("gemma4_text", "num_kv_shared_layers", 3, ModelError),
        ("gemma4_text", "per_layer_config", {"1": {"hidden_size": 8}}, UnsupportedError),
        ("gemma4_text", "vocab_size_per_layer_input", 200, UnsupportedError),
        ("smollm3", "no_rope_layers", [1], ModelError),
        ("lfm2", "layer_types", ["mamba"] * 3, UnsupportedError),
        ("gpt_oss", "num_experts_per_tok", 7, ModelError),
    ],
)
def test_what_is_not_implemented_or_makes_no_sense_is_named(tmp_path, family, key, value, error):
    edit_config(make_checkpoint(tmp_path, family), **{key: value})
    with pytest.raises(error, match=key):
        load(tmp_path)


@pytest.mark.parametrize(
    ("family", "feature"),
    [("gemma2", "soft-capping"), ("gpt_oss", "attention-sinks"), ("gemma4_text", "soft-capping")],
)
def test_a_device_without_the_feature_refuses_by_name(checkpoint, family, feature):
    with pytest.raises(UnsupportedError, match=f"'hpu' does not declare the feature '{feature}'"):
        Engine(checkpoint(family), device="hpu", simulate=True)
