"""GGUF files of the families that transformers defines, made by llama.cpp's converter."""

import json
import shutil

import pytest
import torch

from bedplate import Engine, ModelError, SamplingParams, UnsupportedError
from bedplate_formats.gguf.fallback_tensors import LAYOUTS
from benchmarks.peers.store import checkpoint
from fallback.architectures import make_architecture, plain_logits
from formats.gguf_files import check_mutants, convert, make_exact_in_q8_0
from support.checkpoints import make_checkpoint
from support.marks import slow
from support.oracle import mean_kl

TOKEN_IDS = [(7 * n * n + n) % 290 + 5 for n in range(48)]

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_ALPHA = {"rope_type": "dynamic", "alpha": 50.0, "factor": 1.0}
_PLAIN_ROPE = {"rope_type": "default", "rope_theta": 5e4}
_HALF_ROPE = _PLAIN_ROPE | {"partial_rotary_factor": 0.5}
# A file has no place for what no published model varies, such as Phi-2's ratio of widths.
CASES = {
    "arcee": {"rope_parameters": _YARN},
    "cohere": {"use_qk_norm": True, "logit_scale": 0.5},
    "cohere2": {"logit_scale": 0.5},
    "ernie4_5": {},
    "ernie4_5_moe": {},
    "exaone4": {"rope_parameters": _LLAMA3 | {"rope_theta": 1e4}},
    "gemma": {},
    "glm4": {},
    "gpt_neox": {"use_parallel_residual": False},
    "granitemoe": {"attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "hunyuan_v1_dense": {
        "max_position_embeddings": 32768,
        "rope_parameters": _ALPHA | {"rope_theta": 1e4},
    },
    "lfm2_moe": {},
    "minimax_m2": {"rope_parameters": _HALF_ROPE},
    "nemotron": {},
    "olmo": {"clip_qkv": 1.5},
    "olmo2": {},
    "olmo3": {
        "rope_parameters": {
            "full_attention": _YARN | {"rope_theta": 5e4},
            "sliding_attention": _PLAIN_ROPE,
        }
    },
    "olmoe": {},
    "phi": {"intermediate_size": 256},
    "qwen2_moe": {},
    "qwen3_next": {},
    "seed_oss": {},
    "stablelm": {"use_qkv_bias": True},
    "starcoder2": {},
}
# The converter knows only the spellings that the configs were published with.
_PUBLISHED = {
    "cohere2": {"rotary_pct": 1.0},
    "minimax_m2": {"rotary_dim": 8},
}
_FLAGS = {"qwen3_next": ["--no-mtp"], "phi": ["--fuse-qkv"]}
# Rounding tips a random router's near ties, and the swaps would then decide the divergence.
_EVERY_EXPERT = {
    "ernie4_5_moe": {"moe_k": 8},
    **{
        name: {"num_experts_per_tok": 8}
        for name in ("granitemoe", "lfm2_moe", "minimax_m2", "olmoe", "qwen2_moe", "qwen3_next")
    },
}
QUICK = ["gpt_neox", "olmoe"]
EACH = [name if name in QUICK else slow(name) for name in CASES]


@pytest.fixture(scope="module")
def root(request, tmp_path_factory):
    """Convert the models of the selected tests in one go, since the converter starts slowly."""
    ours = (item for item in request.session.items if item.module is request.module)
    names = {item.callspec.params["name"] for item in ours if hasattr(item, "callspec")}
    root, lines = tmp_path_factory.mktemp("fallback"), []
    tokenizer = make_checkpoint(root / "llama", "llama")
    for name in {*names, *QUICK}:
        for kind, changes in ("f32", {}), ("q8_0", _EVERY_EXPERT.get(name, {})):
            folder = make_architecture(root / f"{name}-{kind}", name, **CASES[name], **changes)
            make_exact_in_q8_0(folder)
            for path in tokenizer.glob("tokenizer*"):
                shutil.copy(path, folder)
            config = json.loads((folder / "config.json").read_text())
            (folder / "config.json").write_text(json.dumps(config | _PUBLISHED.get(name, {})))
            flags = ["--outtype", kind, "--outfile", f"{folder}.gguf", *_FLAGS.get(name, ())]
            lines.append([folder, *flags])
    convert(*lines, are_tiny=True)
    return root


def test_every_layout_has_a_case():
    assert CASES.keys() == LAYOUTS.keys()


@pytest.mark.parametrize("name", EACH)
def test_a_file_gives_transformers_logits(root, name):
    [expected] = plain_logits(root / f"{name}-f32", [TOKEN_IDS])
    with Engine(root / f"{name}-f32.gguf", max_model_len=64) as engine:
        assert "through transformers" in engine.plan.facts
        assert mean_kl(expected, engine.logits(TOKEN_IDS)) < 1e-8


@pytest.mark.parametrize("name", EACH)
def test_a_quantised_file_stays_packed(root, name):
    folder = root / f"{name}-q8_0"
    [expected] = plain_logits(folder, [TOKEN_IDS])
    with Engine(f"{folder}.gguf", max_model_len=64) as engine:
        assert "Q8_0" in engine.plan.facts["checkpoint"]
        assert "dequantised" not in engine.plan.facts
        assert mean_kl(expected, engine.logits(TOKEN_IDS)) < 0.004


def test_a_packed_file_is_saved_and_woken_exactly(root, tmp_path):
    with Engine(root / "olmoe-q8_0.gguf") as engine:
        logits = engine.logits(TOKEN_IDS)
        engine.sleep(2)
        engine.wake()
        assert torch.equal(engine.logits(TOKEN_IDS), logits)
        engine.save_sharded_state(tmp_path / "saved")
    with Engine(tmp_path / "saved") as engine:
        assert torch.equal(engine.logits(TOKEN_IDS), logits)


def test_a_tensor_without_a_name_in_transformers_is_refused(root, tmp_path):
    content = (root / "gpt_neox-f32.gguf").read_bytes()
    (tmp_path / "odd.gguf").write_bytes(content.replace(b"output.weight", b"outlet.weight", 1))
    with pytest.raises(ModelError, match=r"odd\.gguf .* no use for the tensor '.*outlet\.weight'"):
        Engine(tmp_path / "odd.gguf")


def test_without_the_fallback_the_file_and_its_architecture_are_named(root):
    with pytest.raises(UnsupportedError, match=r"olmoe-f32\.gguf.*'OlmoeForCausalLM'"):
        Engine(root / "olmoe-f32.gguf", disabled_plugins=["transformers"])


@pytest.mark.slow
def test_a_mutated_header_runs_or_is_refused_with_its_culprit(root, tmp_path):
    culprits = "mutant.gguf", "max_model_len", "files may be damaged"
    check_mutants(sorted(root.glob("*-q8_0.gguf")), tmp_path, 400, culprits)


@pytest.mark.slow
def test_the_real_pythia_gives_the_same_text_from_a_file(tmp_path):
    folder = checkpoint("EleutherAI/pythia-70m")
    convert([folder, "--outtype", "f16", "--outfile", tmp_path / "pythia.gguf"])
    prompt, params = "The capital of France is", SamplingParams(temperature=0, max_tokens=16)
    with Engine(folder, dtype="float32") as engine:
        [reply] = engine.generate([prompt], params)
    token_ids = [*reply.prompt_token_ids, *reply.token_ids]
    [expected] = plain_logits(folder, [token_ids])
    with Engine(tmp_path / "pythia.gguf", dtype="float32") as engine:
        assert engine.generate([prompt], params)[0].text == reply.text
        assert mean_kl(expected, engine.logits(token_ids)) < 1e-6
