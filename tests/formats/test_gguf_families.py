"""Tiny checkpoints of every family, through llama.cpp's converter, against transformers."""

import json

import pytest
import torch
import transformers

from bedplate import Engine
from families.test_embeddings import write_recipe
from formats.gguf_files import check_mutants, convert, make_exact_in_q8_0
from support.checkpoints import GEMMA4_MOE, LONGROPE, make_checkpoint
from support.marks import slow
from support.oracle import mean_kl, oracle_logits
from support.reference_device import ReferenceDevice

TOKEN_IDS = [(7 * n * n + n) % 290 + 5 for n in range(48)]

# Every row is whole blocks of 32, so that the converter quantises it.
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_DEEPSEEK = {
    **dict.fromkeys(("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"), 32),
    "q_lora_rank": 64,
    "moe_intermediate_size": 32,
}
_GRANITE = {"shared_intermediate_size": 64}
CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama3": ("llama", {"rope_parameters": _LLAMA3, "tie_word_embeddings": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "fused": ("llama", {"attention_bias": True}, "--fuse-qkv"),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"rope_parameters": _YARN}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3_5": (
        "qwen3_5_text",
        {"linear_value_head_dim": 32, "linear_num_value_heads": 6},
        "--no-mtp",
    ),
    "granite": ("granitemoehybrid", _GRANITE),
    "granite_dense": (
        "granitemoehybrid",
        _GRANITE
        | {
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "layer_types": ["full_attention"] * 3,
            "position_embedding_type": "rope",
        },
    ),
    "deepseek_v2": ("deepseek_v2", _DEEPSEEK | {"q_lora_rank": None}),
    "deepseek_v3": (
        "deepseek_v3",
        _DEEPSEEK | {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    ),
    # A file has no place for another scale, pattern of windows or limit than the published ones.
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 32}),
    "gemma3": (
        "gemma3_text",
        {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "layer_types": None},
    ),
    "gemma4": ("gemma4_text", {}),
    "gemma4_moe": ("gemma4_text", GEMMA4_MOE),
    "phi3": ("phi3", LONGROPE | {"sliding_window": 20}),
    "gpt_oss": ("gpt_oss", {"swiglu_limit": 7.0}),
    "ministral3": ("ministral3", {}),
    "mixtral": ("mixtral", {}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        {"linear_value_head_dim": 32},
        "--no-mtp",
        "--fuse-gate-up-exps",
    ),
    "glm4_moe": ("glm4_moe", {}, "--no-mtp"),
    "smollm3": ("smollm3", {}),
    "lfm2": ("lfm2", {}),
    "gpt2": ("gpt2", {"n_ctx": 256}),
    "bert": ("bert", {}),
    "xlm-roberta": ("xlm-roberta", {"type_vocab_size": 1, "pad_token_id": 1}),
}
# Rounding tips a random router's near ties, and the swaps would then decide the divergence.
EVERY_EXPERT = {
    "qwen3_moe": {"num_experts_per_tok": 8},
    "granite": {"num_experts_per_tok": 6},
    "gemma4_moe": {"top_k_experts": 6},
    "gpt_oss": {"num_experts_per_tok": 6},
    "mixtral": {"num_experts_per_tok": 4},
    **{key: {"num_experts_per_tok": 8} for key in ("qwen3_5_moe", "glm4_moe")},
    **{key: {"num_experts_per_tok": 12, "topk_group": 4} for key in ("deepseek_v2", "deepseek_v3")},
}
ENCODERS = ["bert", "xlm-roberta"]
DECODERS = [name for name in CASES if name not in ENCODERS]


def respell_layers(folder):
    """The converter knows only the spelling that Granite's configs are published with."""
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "granitemoehybrid":
        spellings = {"linear_attention": "mamba", "full_attention": "attention"}
        config["layer_types"] = [spellings.get(kind, kind) for kind in config["layer_types"]]
        (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, lines = tmp_path_factory.mktemp("families"), []
    every = {
        f"{name}-every": (CASES[name][0], CASES[name][1] | changes, *CASES[name][2:])
        for name, changes in EVERY_EXPERT.items()
    }
    for name, (family, config, *flags) in (CASES | every).items():
        folder = make_checkpoint(root / name, family, **config)
        make_exact_in_q8_0(folder)
        respell_layers(folder)
        for kind in ["q8_0"] if name in every else ["f32", "q8_0"]:
            lines.append(
                [folder, "--outtype", kind, "--outfile", root / f"{name}-{kind}.gguf", *flags]
            )
    convert(*lines, are_tiny=True)
    return root


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_is_read_exactly(root, name):
    expected = oracle_logits(root / name, TOKEN_IDS)
    with Engine(root / f"{name}-f32.gguf") as engine:
        assert engine.plan.config.dtype == "float32"
        assert mean_kl(expected, engine.logits(TOKEN_IDS)) < 1e-8
    with Engine(root / f"{name}-q8_0.gguf", plugins=[ReferenceDevice()], dtype="float32") as engine:
        assert mean_kl(expected, engine.logits(TOKEN_IDS)) < 1e-8


def check_packed(root, name, **settings):
    """Check the logits of the cpu kernels, which round activations, and return their engine."""
    name = f"{name}-every" if name in EVERY_EXPERT else name
    expected, bound = oracle_logits(root / name, TOKEN_IDS), 0.004
    # These magnify the rounding past that bound, in transformers too.
    if name in ("qwen3_5", "qwen3_5_moe-every"):
        bound = 1.5 * mean_kl(expected, logits_with_rounded_inputs(root / name))
        assert 0.004 < bound < 0.03
    engine = Engine(root / f"{name}-q8_0.gguf", **settings)
    assert "Q8_0" in engine.plan.facts["checkpoint"]
    assert "dequantised" not in engine.plan.facts
    assert mean_kl(expected, engine.logits(TOKEN_IDS)) < bound
    return engine


def logits_with_rounded_inputs(folder):
    def to_8_bits(module, arguments):
        groups = arguments[0].unflatten(-1, (-1, 32))
        units = groups.abs().amax(dim=-1, keepdim=True) / 127
        return ((groups / units).round() * units).flatten(-2)

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(to_8_bits)
    with torch.no_grad():
        return model(torch.tensor([TOKEN_IDS]), use_cache=False).logits[0]


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_runs_packed(root, name):
    check_packed(root, name).close()


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize(("kind", "tolerance"), [("f32", 1e-5), ("q8_0", 0.01)])
def test_an_encoder_gives_the_mean_of_transformers_states(root, name, kind, tolerance):
    with torch.no_grad():
        model = transformers.AutoModel.from_pretrained(root / name)
        mean = model(torch.tensor([TOKEN_IDS])).last_hidden_state[0].mean(dim=0)
    with Engine(root / f"{name}-{kind}.gguf") as engine:
        [vector] = engine.embed([TOKEN_IDS])
    assert (vector - mean / mean.norm()).norm() < tolerance


def test_a_decoder_with_a_pooling_type_embeds(tmp_path):
    folder = make_checkpoint(tmp_path / "model", "qwen3")
    write_recipe(folder, {"pooling_mode_lasttoken": True}, "Normalize")
    convert([folder, "--outtype", "f32", "--outfile", tmp_path / "model.gguf"], are_tiny=True)
    with Engine(folder) as engine:
        expected = engine.embed(TOKEN_IDS)
        engine.load(tmp_path / "model.gguf")
        torch.testing.assert_close(engine.embed(TOKEN_IDS), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "qwen3_moe",
        "qwen3_5",
        "granite",
        "deepseek_v3",
        "gpt2",
        "gemma4",
        "gpt_oss",
        "lfm2",
    ],
)
def test_a_family_runs_on_tensor_ranks_and_saves(root, name, tmp_path):
    with check_packed(root, name, tensor_parallel_size=2) as engine:
        logits = engine.logits(TOKEN_IDS)
        engine.save_sharded_state(tmp_path / "saved")
    with Engine(tmp_path / "saved", tensor_parallel_size=2) as engine:
        assert torch.equal(engine.logits(TOKEN_IDS), logits)


@pytest.mark.parametrize("count", [60, slow(1500)])
def test_a_mutated_header_runs_or_is_refused_by_the_files_name(root, tmp_path, count):
    check_mutants([root / f"{name}-q8_0.gguf" for name in CASES], tmp_path, count)
