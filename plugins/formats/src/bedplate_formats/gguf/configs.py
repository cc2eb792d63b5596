"""The `config.json` of each family that Bedplate implements, from a file's metadata and tensors."""

from __future__ import annotations

from collections.abc import Callable

import gguf

from bedplate_formats.gguf import gemma
from bedplate_formats.gguf.decoder_config import (
    Config,
    has_tensor,
    read_base,
    read_decoder,
    read_experts,
    read_window,
)
from bedplate_formats.gguf.model_file import ModelFile


def _llama(file: ModelFile) -> Config:
    if file.fields.count("expert_count", 0, least=0):
        config = read_decoder(file, "MixtralForCausalLM", "mixtral")
        return config | read_experts(file, "num_local_experts") | read_window(file)
    if "attention.sliding_window" not in file.fields:
        return read_decoder(file, "LlamaForCausalLM", "llama")
    return read_decoder(file, "MistralForCausalLM", "mistral") | read_window(file)


def _ministral(file: ModelFile) -> Config:
    fields, config = file.fields, read_decoder(file, "Ministral3ForCausalLM", "ministral3")
    rope = config["rope_parameters"]
    if fields.raw.get("rope.scaling.yarn_log_multiplier"):
        rope |= {"mscale": 1, "mscale_all_dim": fields.number("rope.scaling.yarn_log_multiplier")}
    if fields.raw.get("attention.temperature_scale"):
        rope["llama_4_scaling_beta"] = fields.number("attention.temperature_scale")
    return config | read_window(file)


def _smollm3(file: ModelFile) -> Config:
    config = read_decoder(file, "SmolLM3ForCausalLM", "smollm3")
    pattern = file.fields.raw.get("attention.rope_pattern")
    flags = [int(bool(flag)) for flag in pattern] if isinstance(pattern, list) else None
    return config | {"no_rope_layers": flags}


def _phi3(file: ModelFile) -> Config:
    config = read_decoder(file, "Phi3ForCausalLM", "phi3", "part") | read_window(file)
    original = file.fields.count(
        "rope.scaling.original_context_length", config["max_position_embeddings"]
    )
    return config | {"original_max_position_embeddings": original}


def _gpt_oss(file: ModelFile) -> Config:
    config = read_decoder(file, "GptOssForCausalLM", "gpt_oss")
    # The first files lack the key, and the model was trained without truncating.
    config["rope_parameters"]["truncate"] = file.fields.flag("rope.scaling.yarn_truncate", False)
    size = {"intermediate_size": file.fields.count("expert_feed_forward_length")}
    return config | size | read_experts(file, "num_local_experts") | read_window(file)


def _glm4_moe(file: ModelFile) -> Config:
    config = read_decoder(file, "Glm4MoeForCausalLM", "glm4_moe", "part")
    sigmoid = int(gguf.ExpertGatingFuncType.SIGMOID)
    file.fields.count("expert_gating_func", sigmoid, least=sigmoid, most=sigmoid)
    return config | {
        **_grouped_experts(file),
        "attention_bias": has_tensor(file, "attn_q.bias", "attn_qkv.bias"),
        "use_qk_norm": has_tensor(file, "attn_q_norm.weight"),
    }


def read_lfm2(file: ModelFile) -> Config:
    config = read_decoder(file, "Lfm2ForCausalLM", "lfm2")
    layers = range(config["num_hidden_layers"])
    convolves = (f"blk.{n}.shortconv.conv.weight" in file.tensors for n in layers)
    return config | {
        "layer_types": ["conv" if each else "full_attention" for each in convolves],
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": file.fields.count("shortconv.l_cache"),
        "conv_bias": has_tensor(file, "shortconv.conv.bias"),
    }


def _qwen3_moe(file: ModelFile) -> Config:
    fields, config = file.fields, read_decoder(file, "Qwen3MoeForCausalLM", "qwen3_moe")
    return config | {
        **read_experts(file, "num_local_experts"),
        "moe_intermediate_size": fields.count("expert_feed_forward_length"),
        "norm_topk_prob": True,  # The file does not say, and llama.cpp always normalises.
    }


def _layer_types(file: ModelFile, config: Config) -> list[str]:
    is_recurrent = (f"blk.{n}.ssm_a" in file.tensors for n in range(config["num_hidden_layers"]))
    return ["linear_attention" if each else "full_attention" for each in is_recurrent]


def read_qwen3_5(file: ModelFile) -> Config:
    fields, config = file.fields, read_decoder(file, "Qwen3_5ForCausalLM", "qwen3_5_text", "part")
    fields.indices("rope.dimension_sections")  # A text has one position on all their axes.
    heads = fields.count("ssm.time_step_rank")
    return config | {
        "layer_types": _layer_types(file, config),
        "linear_num_value_heads": heads,
        "linear_num_key_heads": fields.divisor("ssm.group_count", None, "its heads", heads),
        "linear_key_head_dim": fields.count("ssm.state_size"),
        "linear_value_head_dim": fields.count("ssm.inner_size", least=heads) // heads,
        "linear_conv_kernel_dim": fields.count("ssm.conv_kernel"),
    }


def _qwen3_5_moe(file: ModelFile) -> Config:
    return read_qwen3_5(file) | {
        **read_experts(file, "num_experts"),
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "moe_intermediate_size": file.fields.count("expert_feed_forward_length"),
        "shared_expert_intermediate_size": file.need("blk.0.ffn_down_shexp.weight", 2).shape[1],
    }


def read_granite(file: ModelFile) -> Config:
    fields, config = (
        file.fields,
        read_decoder(file, "GraniteMoeHybridForCausalLM", "granitemoehybrid"),
    )
    experts = fields.count("expert_count", 0, least=0)
    if experts and "blk.0.ffn_down_shexp.weight" not in file.tensors:
        raise fields.unsupported(
            "expert_count", "It has Granite's experts only beside a shared MLP."
        )
    shared = file.need("blk.0.ffn_down_shexp.weight" if experts else "blk.0.ffn_down.weight", 2)
    has_rope = fields.flag("rope.scaling.finetuned", True)
    inner = fields.count("ssm.inner_size", 2 * config["hidden_size"])
    return config | {
        "layer_types": _layer_types(file, config),
        "position_embedding_type": "rope" if has_rope else "nope",
        "shared_intermediate_size": shared.shape[1],
        "num_local_experts": experts,
        "num_experts_per_tok": fields.count("expert_used_count", 0, least=0),
        "attention_multiplier": fields.number("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": fields.number("embedding_scale", 1),
        "residual_multiplier": fields.number("residual_scale", 1),
        "logits_scaling": fields.number("logit_scale", 1),
        "mamba_expand": inner // config["hidden_size"],
        "mamba_n_heads": fields.count("ssm.time_step_rank", 1),
        "mamba_n_groups": fields.count("ssm.group_count", 1),
        "mamba_d_state": fields.count("ssm.state_size", 1),
        "mamba_d_conv": fields.count("ssm.conv_kernel", 4),
        "mamba_conv_bias": has_tensor(file, "ssm_conv1d.bias"),
        "mamba_proj_bias": has_tensor(file, "ssm_in.bias"),
    }


def _deepseek(file: ModelFile) -> Config:
    fields = file.fields
    gating = fields.count("expert_gating_func", 0, least=0, most=gguf.ExpertGatingFuncType.SIGMOID)
    is_v3 = gating == gguf.ExpertGatingFuncType.SIGMOID or has_tensor(file, "exp_probs_b.bias")
    version = 3 if is_v3 else 2
    config = read_decoder(file, f"DeepseekV{version}ForCausalLM", f"deepseek_v{version}", "part")
    # Newer files give the latent's sizes under the plain keys, and a head's under their own.
    key_size = fields.count(fields.spelling("attention.key_length_mla", "attention.key_length"))
    value_key = fields.spelling("attention.value_length_mla", "attention.value_length")
    rope_size = fields.count("rope.dimension_count", most=key_size - 1)
    rope = config["rope_parameters"]
    del rope["partial_rotary_factor"], config["head_dim"]
    if fields.raw.get("rope.scaling.yarn_log_multiplier"):
        rope["mscale"] = rope["mscale_all_dim"] = 10 * fields.number(
            "rope.scaling.yarn_log_multiplier"
        )
    return config | {
        **_grouped_experts(file),
        "topk_method": "noaux_tc" if is_v3 else "group_limited_greedy",
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": fields.count("attention.q_lora_rank", 0, least=0) or None,
        "kv_lora_rank": fields.count("attention.kv_lora_rank"),
        "qk_nope_head_dim": key_size - rope_size,
        "qk_rope_head_dim": rope_size,
        "v_head_dim": fields.count(value_key),
    }


def _grouped_experts(file: ModelFile) -> Config:
    fields = file.fields
    groups = fields.count("expert_group_count", 1, least=0) or 1
    return {
        "first_k_dense_replace": fields.count("leading_dense_block_count", 0, least=0),
        **read_experts(file, "n_routed_experts"),
        "n_shared_experts": fields.count("expert_shared_count", 0, least=0),
        "moe_intermediate_size": fields.count("expert_feed_forward_length"),
        "routed_scaling_factor": fields.number("expert_weights_scale", 1),
        "norm_topk_prob": fields.flag("expert_weights_norm", False),
        "n_group": groups,
        "topk_group": fields.count("expert_group_used_count", groups, least=0) or groups,
    }


def _gpt2(file: ModelFile) -> Config:
    return read_base(file, "GPT2LMHeadModel", "gpt2") | {
        "n_inner": file.need("blk.0.ffn_up.weight", 2).shape[0],
        "max_position_embeddings": file.need("position_embd.weight", 2).shape[0],
        "layer_norm_epsilon": file.fields.number("attention.layer_norm_epsilon"),
    }


def _bert(file: ModelFile) -> Config:
    """RoBERTa and XLM-R too, whose unused first positions the converter cuts off."""
    fields = file.fields
    if fields.flag("attention.causal", False):
        raise fields.unsupported("attention.causal", "Choose an encoder.")
    return read_base(file, "BertModel", "bert") | {
        "tie_word_embeddings": False,
        "max_position_embeddings": file.need("position_embd.weight", 2).shape[0],
        "layer_norm_eps": fields.number("attention.layer_norm_epsilon"),
        "hidden_act": fields.text("hidden_activation", "gelu"),
        "pooling_mode": read_pooling_mode(file),
    }


def read_pooling_mode(file: ModelFile) -> str:
    modes = ("mean", "mean", "cls", "lasttoken")
    number = file.fields.count("pooling_type", 0, least=0)
    if number >= len(modes):
        raise file.fields.unsupported("pooling_type", "Choose an embedding model, not a reranker.")
    return modes[number]


READERS: dict[str, Callable[[ModelFile], Config]] = {
    "bert": _bert,
    "deepseek2": _deepseek,
    "gemma2": gemma.read_gemma2,
    "gemma3": gemma.read_gemma3,
    "gemma4": gemma.read_gemma4,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "granite": read_granite,
    "granitehybrid": read_granite,
    "lfm2": read_lfm2,
    "llama": _llama,
    "mistral3": _ministral,
    "phi3": _phi3,
    "qwen2": lambda file: read_decoder(file, "Qwen2ForCausalLM", "qwen2"),
    "qwen3": lambda file: read_decoder(file, "Qwen3ForCausalLM", "qwen3"),
    "qwen35": read_qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
    "smollm3": _smollm3,
}
