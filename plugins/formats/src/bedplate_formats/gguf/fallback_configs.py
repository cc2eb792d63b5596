"""The `config.json` of each family that runs through transformers, from a file's metadata.

Where a file does not say, the value is that of the family's published models.
"""

from __future__ import annotations

from collections.abc import Callable

import gguf

from bedplate_formats.gguf.configs import read_granite, read_lfm2, read_qwen3_5
from bedplate_formats.gguf.decoder_config import (
    FULL,
    LAYER_NORM,
    RMS_NORM,
    SLIDING,
    Config,
    has_tensor,
    read_decoder,
    read_experts,
    read_layer_types,
    read_window,
)
from bedplate_formats.gguf.model_file import ModelFile

_WINDOW_PERIOD = 4


def _named(architecture: str, model_type: str) -> Config:
    return {"architectures": [architecture], "model_type": model_type}


def _activation(file: ModelFile, default: str) -> Config:
    return {"hidden_act": file.fields.text("hidden_activation", default)}


def _qkv_bias(file: ModelFile, key: str) -> Config:
    return {key: has_tensor(file, "attn_q.bias", "attn_qkv.bias")}


def _clamp(file: ModelFile) -> Config:
    key = "attention.clamp_kqv"
    return {"clip_qkv": file.fields.number(key) if file.fields.raw.get(key) else None}


def _require_sigmoid(file: ModelFile) -> None:
    sigmoid = int(gguf.ExpertGatingFuncType.SIGMOID)
    file.fields.count("expert_gating_func", sigmoid, least=sigmoid, most=sigmoid)


def _expert_size(file: ModelFile, key: str = "moe_intermediate_size") -> Config:
    """The tensors say, since older files lack the key."""
    file.fields.count("expert_feed_forward_length", 0, least=0)
    name = next((x for x in file.tensors if x.endswith("ffn_down_exps.weight")), None)
    return {key: file.need(name or "blk.0.ffn_down_exps.weight", 3).shape[2]}


def _qwen_experts(file: ModelFile) -> Config:
    shared = file.need("blk.0.ffn_down_shexp.weight", 2).shape[1]
    experts = read_experts(file, "num_experts") | _expert_size(file)
    return experts | {"shared_expert_intermediate_size": shared}


def _arcee(file: ModelFile) -> Config:
    return read_decoder(file, "ArceeForCausalLM", "arcee") | _activation(file, "relu2")


def _cohere(file: ModelFile) -> Config:
    return read_decoder(file, "CohereForCausalLM", "cohere", norm=LAYER_NORM) | {
        "logit_scale": file.fields.number("logit_scale", 1),
        "use_qk_norm": has_tensor(file, "attn_q_norm.weight"),
    }


def _cohere2(file: ModelFile) -> Config:
    config = _cohere(file) | _named("Cohere2ForCausalLM", "cohere2")
    return config | read_layer_types(file, config["num_hidden_layers"], _WINDOW_PERIOD)


def _ernie(file: ModelFile) -> Config:
    config = read_decoder(file, "Ernie4_5ForCausalLM", "ernie4_5")
    return config | _qkv_bias(file, "use_bias")


def _ernie_moe(file: ModelFile) -> Config:
    count = file.fields.count
    config = _ernie(file) | _named("Ernie4_5_MoeForCausalLM", "ernie4_5_moe") | _expert_size(file)
    shared = next((x for x in file.tensors if x.endswith("ffn_down_shexp.weight")), None)
    count("expert_shared_count", 0, least=0)  # Older files lack it.
    shared_size = file.need(shared, 2).shape[1] if shared else 0
    return config | {
        "moe_num_experts": count("expert_count"),
        "moe_k": count("expert_used_count"),
        "moe_num_shared_experts": shared_size // config["moe_intermediate_size"],
        "moe_layer_interval": count("interleave_moe_layer_step"),
        "moe_layer_start_index": count("leading_dense_block_count", 0, least=0),
    }


def _exaone4(file: ModelFile) -> Config:
    config = read_decoder(file, "Exaone4ForCausalLM", "exaone4")
    return config | read_layer_types(file, config["num_hidden_layers"], _WINDOW_PERIOD)


def _gemma(file: ModelFile) -> Config:
    return read_decoder(file, "GemmaForCausalLM", "gemma") | _activation(file, "gelu_pytorch_tanh")


def _glm4(file: ModelFile) -> Config:
    config = read_decoder(file, "Glm4ForCausalLM", "glm4", "part")
    return config | _qkv_bias(file, "attention_bias")


def _gpt_neox(file: ModelFile) -> Config:
    config = read_decoder(file, "GPTNeoXForCausalLM", "gpt_neox", "part", LAYER_NORM)
    is_parallel = file.fields.flag("use_parallel_residual", True)
    return config | _activation(file, "gelu") | {"use_parallel_residual": is_parallel}


def _granite_moe(file: ModelFile) -> Config:
    if "blk.0.ffn_down_shexp.weight" in file.tensors:
        return read_granite(file)
    fields, config = file.fields, read_decoder(file, "GraniteMoeForCausalLM", "granitemoe")
    return config | {
        **read_experts(file, "num_local_experts"),
        "attention_multiplier": fields.number("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": fields.number("embedding_scale", 1),
        "residual_multiplier": fields.number("residual_scale", 1),
        "logits_scaling": fields.number("logit_scale", 1),
    }


def _lfm2_moe(file: ModelFile) -> Config:
    _require_sigmoid(file)
    return read_lfm2(file) | {
        **_named("Lfm2MoeForCausalLM", "lfm2_moe"),
        **read_experts(file, "num_experts"),
        **_expert_size(file),
        "num_dense_layers": file.fields.count("leading_dense_block_count", 0, least=0),
        "use_expert_bias": has_tensor(file, "exp_probs_b.bias"),
    }


def _minimax_m2(file: ModelFile) -> Config:
    _require_sigmoid(file)
    config = read_decoder(file, "MiniMaxM2ForCausalLM", "minimax_m2", "part")
    return (
        config | read_experts(file, "num_local_experts") | _expert_size(file, "intermediate_size")
    )


def _nemotron(file: ModelFile) -> Config:
    config = read_decoder(file, "NemotronForCausalLM", "nemotron", "part", LAYER_NORM)
    file.fields.number(RMS_NORM, 1)  # The converter writes the epsilon under both keys.
    return config | _activation(file, "relu2") | {"norm_eps": config["layer_norm_eps"]}


def _olmo(file: ModelFile) -> Config:
    return read_decoder(file, "OlmoForCausalLM", "olmo", norm=LAYER_NORM) | _clamp(file)


def _olmo2(file: ModelFile) -> Config:
    config = read_decoder(file, "Olmo2ForCausalLM", "olmo2")
    if not read_window(file)["sliding_window"]:
        return config
    rope = config["rope_parameters"]
    theta = file.fields.number("rope.freq_base_swa", rope["rope_theta"])
    return config | {
        **_named("Olmo3ForCausalLM", "olmo3"),
        **read_layer_types(file, config["num_hidden_layers"], _WINDOW_PERIOD),
        "rope_parameters": {FULL: rope, SLIDING: {"rope_type": "default", "rope_theta": theta}},
    }


def _olmoe(file: ModelFile) -> Config:
    return read_decoder(file, "OlmoeForCausalLM", "olmoe") | read_experts(file, "num_experts")


def _phi2(file: ModelFile) -> Config:
    config = read_decoder(file, "PhiForCausalLM", "phi", "part", LAYER_NORM)
    return config | _activation(file, "gelu_new")


def _qwen2_moe(file: ModelFile) -> Config:
    config = read_decoder(file, "Qwen2MoeForCausalLM", "qwen2_moe")
    return config | _qwen_experts(file) | _qkv_bias(file, "qkv_bias")


def _qwen3_next(file: ModelFile) -> Config:
    return read_qwen3_5(file) | _named("Qwen3NextForCausalLM", "qwen3_next") | _qwen_experts(file)


def _seed_oss(file: ModelFile) -> Config:
    config = read_decoder(file, "SeedOssForCausalLM", "seed_oss")
    out_bias = {"attention_out_bias": config["attention_bias"]}
    return config | out_bias | _qkv_bias(file, "attention_bias")


def _stablelm(file: ModelFile) -> Config:
    config = read_decoder(file, "StableLmForCausalLM", "stablelm", "part", LAYER_NORM)
    # The converter's flag is true wherever the config lacked it, so llama.cpp goes by the norms.
    is_parallel = not has_tensor(file, "ffn_norm.weight")
    return config | _qkv_bias(file, "use_qkv_bias") | {"use_parallel_residual": is_parallel}


def _starcoder2(file: ModelFile) -> Config:
    config = read_decoder(file, "Starcoder2ForCausalLM", "starcoder2", norm=LAYER_NORM)
    return config | {
        **_activation(file, "gelu_pytorch_tanh"),
        **_qkv_bias(file, "use_bias"),
        "norm_epsilon": config["layer_norm_eps"],
        "sliding_window": 4096,
    }


READERS: dict[str, Callable[[ModelFile], Config]] = {
    "arcee": _arcee,
    "cohere2": _cohere2,
    "command-r": _cohere,
    "ernie4_5": _ernie,
    "ernie4_5-moe": _ernie_moe,
    "exaone4": _exaone4,
    "gemma": _gemma,
    "glm4": _glm4,
    "gptneox": _gpt_neox,
    "granitemoe": _granite_moe,
    "hunyuan-dense": lambda x: read_decoder(x, "HunYuanDenseV1ForCausalLM", "hunyuan_v1_dense"),
    "lfm2moe": _lfm2_moe,
    "minimax-m2": _minimax_m2,
    "nemotron": _nemotron,
    "olmo": _olmo,
    "olmo2": _olmo2,
    "olmoe": _olmoe,
    "phi2": _phi2,
    "qwen2moe": _qwen2_moe,
    "qwen3next": _qwen3_next,
    "seed_oss": _seed_oss,
    "stablelm": _stablelm,
    "starcoder2": _starcoder2,
}
