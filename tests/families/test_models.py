"""Hybrid, expert and latent families on the reference ops, against transformers."""

import json

import pytest
import torch
import transformers

from bedplate import Engine, ModelError, SamplingParams, UnsupportedError
from models.harness import TOKEN_IDS, edit_config, edit_tensors, load, run
from support.checkpoints import RICHER_FAMILIES, make_checkpoint
from support.oracle import mean_kl, oracle_logits
from support.reference_device import ReferenceDevice

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = [
    *((family, {}) for family in RICHER_FAMILIES),
    ("qwen3_5_text", {"attention_bias": True, "tie_word_embeddings": True}),
    ("qwen3_5_text", {"rope_parameters": {**YARN, "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}),
    ("granitemoehybrid", {"position_embedding_type": "rope", "num_local_experts": 0}),
    ("granitemoehybrid", {"mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_d_conv": 2}),
    ("granitemoehybrid", {"layer_types": ["linear_attention"] * 3, "tie_word_embeddings": True}),
    ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [1]}),
    ("qwen3_moe", {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 9}),
    ("deepseek_v2", {"q_lora_rank": None, "topk_method": "greedy", "attention_bias": True}),
    ("deepseek_v2", {"rope_parameters": {**YARN, "mscale": 0.7, "mscale_all_dim": 0.9}}),
    ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False, "n_shared_experts": 2}),
]


@pytest.mark.parametrize(("family", "changes"), VARIANTS, ids=lambda value: str(value)[:50])
def test_whole_in_odd_chunks_and_token_by_token(tmp_path, family, changes):
    folder = make_checkpoint(tmp_path, family, **changes)
    model, expected = load(folder, max_num_seqs=1), oracle_logits(folder, TOKEN_IDS)
    for chunk_sizes in (None, [7, 1, 67, 2], [1]):
        assert mean_kl(expected, run(model, chunk_sizes=chunk_sizes)) < 1e-8


@pytest.mark.parametrize("family", RICHER_FAMILIES)
def test_every_weight_matters(checkpoint, family):
    """Otherwise the comparisons could pass with a part left out."""
    model = load(checkpoint(family), max_num_seqs=1)
    expected = run(model)
    for name, weight in model.weights.items():
        kept, weight.data = weight.data, weight.data.flip(0).roll(1, -1)
        assert mean_kl(expected, run(model)) > 1e-4, name
        weight.data = kept


def test_qwen3_5_from_its_multimodal_checkpoint(tmp_path, checkpoint):
    text = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("qwen3_5_text"))
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=vision)
    whole = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(2, 2)}))
    (tmp_path / "generation_config.json").unlink()
    with torch.no_grad():
        expected = whole(torch.tensor([TOKEN_IDS])).logits[0]
    with Engine(tmp_path, plugins=[ReferenceDevice()]) as engine:
        assert mean_kl(expected, engine.logits(TOKEN_IDS)) < 1e-8
        ending = SamplingParams(max_tokens=2, logit_bias={2: 100}, temperature=0)
        (output,) = engine.generate(TOKEN_IDS, ending)
        assert (list(output.token_ids), output.finish_reason) == ([2], "stop")


def test_configs_as_they_were_first_published(tmp_path):
    granite = make_checkpoint(tmp_path / "granite", "granitemoehybrid")
    expected = run(load(granite))
    edit_config(granite, "time_step_limit", layer_types=["mamba", "attention", "mamba"])
    assert torch.equal(run(load(granite)), expected)

    deepseek = make_checkpoint(tmp_path / "deepseek", "deepseek_v3")
    expected = run(load(deepseek))
    remote = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    edit_config(deepseek, auto_map=remote, topk_method="noaux_tc", scoring_func="sigmoid")
    edit_tensors(deepseek, lambda t: t.update({"model.layers.2.eh_proj.weight": torch.ones(2)}))
    assert torch.equal(run(load(deepseek)), expected)


@pytest.mark.parametrize("architecture", ["DeepseekV32ForCausalLM", "DeepseekV4ForCausalLM"])
def test_sparse_attention_is_refused_by_name(tmp_path, architecture):
    (tmp_path / "model.safetensors").touch()
    config = {"architectures": [architecture], "quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UnsupportedError, match=f"{architecture}.*sparse attention"):
        Engine(tmp_path)


@pytest.mark.parametrize(
    ("family", "key", "value", "error"),
    [
        ("deepseek_v3", "index_topk", 2048, UnsupportedError),
        ("deepseek_v3", "scoring_func", "softmax", UnsupportedError),
        ("deepseek_v3", "n_group", 5, ModelError),
        ("deepseek_v3", "topk_group", 9, ModelError),
        ("deepseek_v2", "norm_topk_prob", True, UnsupportedError),
        ("deepseek_v2", "moe_layer_freq", 2, UnsupportedError),
        ("qwen3_moe", "num_experts_per_tok", 9, ModelError),
        ("qwen3_5_text", "layer_types", ["conv"] * 3, UnsupportedError),
        ("qwen3_5_text", "linear_num_key_heads", 3, ModelError),
        ("granitemoehybrid", "time_step_limit", [0, 1], UnsupportedError),
        ("granitemoehybrid", "mamba_d_head", 7, ModelError),
        ("bert", "position_embedding_type", "relative_key", UnsupportedError),
        ("bert", "is_decoder", True, UnsupportedError),
    ],
)
def test_what_is_not_implemented_or_makes_no_sense_is_named(tmp_path, family, key, value, error):
    edit_config(make_checkpoint(tmp_path, family), **{key: value})
    with pytest.raises(error, match=key):
        load(tmp_path)
