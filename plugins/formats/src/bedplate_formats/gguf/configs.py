"""Makes the `config.json` that transformers would have, from a file's metadata and tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, TypeAlias

import gguf
from gguf import GGMLQuantizationType as Kind

from bedplate.modeling import MAX_LAYERS
from bedplate.plugin import UnsupportedError
from bedplate_formats.gguf.blocks import FLOATS, map_bytes
from bedplate_formats.gguf.model_file import ModelFile

Config: TypeAlias = dict[str, Any]

EMBEDDING, HEAD, ROPE_FACTORS = "token_embd.weight", "output.weight", "rope_freqs.weight"

# The tensors say the same, or llama.cpp does not use them either.
_IDLE_KEYS = (
    *("vocab_size", "vocab_size_unpadded", "tensor_data_layout", "attention.value_length"),
    *("rope.scaling.finetuned", "rope.scaling.yarn_attn_factor", "rope.scaling.factor"),
    *("rope.scaling.original_context_length", "expert_used_count", "use_parallel_residual"),
    *("expert_shared_feed_forward_length", "full_attention_interval", "attention.recurrent_layers"),
)
_MOST_ROPE_FACTORS = 4096


def read_config(file: ModelFile) -> Config:
    """Return the config. Refuse a key that is not read, since it may change what is computed."""
    if file.architecture not in _READERS:
        raise UnsupportedError(
            f"Bedplate does not read the GGUF architecture {file.architecture[:100]!r} of "
            f"{file.path}. Choose a model of these: {', '.join(_READERS)}."
        )
    if any(name.startswith("v.") for name in file.tensors):
        raise UnsupportedError(
            f"{file.path} has an image encoder inside it, as Ollama's own conversions do, and "
            "their tensors differ from llama.cpp's. Use a file that llama.cpp converted."
        )
    config = _READERS[file.architecture](file)
    if unread := [key for key in file.unread_keys() if key not in _IDLE_KEYS]:
        raise file.fields.unsupported(unread[0])
    if rotated := [key for key in file.metadata if key.startswith("prism.hadamard.")]:
        raise file.general.unsupported(rotated[0])
    return config


def _base(file: ModelFile, architecture: str, model_type: str) -> Config:
    fields = file.fields
    # The layers that predict several tokens ahead come last, and are not used.
    extra = fields.count("nextn_predict_layers", 0, least=0, most=MAX_LAYERS)
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "dtype": _dtype(file),
        "vocab_size": file.need(EMBEDDING, 2).shape[0],
        "hidden_size": fields.count("embedding_length"),
        "intermediate_size": fields.count("feed_forward_length"),
        "num_hidden_layers": fields.count("block_count", least=extra + 1, most=MAX_LAYERS) - extra,
        "num_attention_heads": fields.count("attention.head_count"),
        "max_position_embeddings": fields.count("context_length"),
        "tie_word_embeddings": HEAD not in file.tensors,
    }


def _dtype(file: ModelFile) -> str:
    """Return the type of most of the bytes. Quantised values get one with float32's range."""
    sizes: Counter[Kind] = Counter()
    for info in file.tensors.values():
        sizes[info.kind] += info.size_bytes
    return FLOATS.get(max(sizes, key=sizes.__getitem__, default=Kind.F32), "bfloat16")


def _has(file: ModelFile, *endings: str) -> bool:
    return any(name.endswith(endings) for name in file.tensors)


def _decoder(file: ModelFile, architecture: str, model_type: str, rotated: str = "all") -> Config:
    """Read what families with Llama's keys share. `rotated` is "all" of a head, or a "part"."""
    fields, config = file.fields, _base(file, architecture, model_type)
    if not fields.flag("attention.causal", True):
        raise fields.unsupported("attention.causal", "Choose a model with causal attention.")
    heads = config["num_attention_heads"]
    head_size = fields.count("attention.key_length", config["hidden_size"] // heads)
    rope = _rope(file)
    size = fields.count("rope.dimension_count", head_size, most=head_size)
    if rotated == "part":
        rope["partial_rotary_factor"] = min(1, (size + 0.5) / head_size)  # It is rounded down.
    elif size != head_size:
        raise fields.unsupported("rope.dimension_count")
    return config | {
        "num_key_value_heads": _kv_heads(file, heads),
        "head_dim": head_size,
        "rms_norm_eps": fields.number("attention.layer_norm_rms_epsilon"),
        "hidden_act": fields.text("hidden_activation", "silu"),
        "attention_bias": _has(file, "attn_output.bias"),
        "mlp_bias": _has(file, "ffn_down.bias"),
        "rope_parameters": rope,
    }


def _kv_heads(file: ModelFile, default: int) -> int:
    key = "attention.head_count_kv"
    if not isinstance(file.fields.raw.get(key), list):
        return file.fields.count(key, default)
    # A hybrid has a count for each layer, which is zero in the recurrent ones.
    counts = set(file.fields.indices(key)) - {0}
    if len(counts) > 1:
        raise file.fields.unsupported(key)
    return min(counts, default=default)


def _rope(file: ModelFile) -> Config:
    fields = file.fields
    rope: Config = {"rope_theta": fields.number("rope.freq_base", 10000)}
    if fields.number("rope.scaling.attn_factor", 1) != 1:
        raise fields.unsupported("rope.scaling.attn_factor")
    factor_key = fields.spelling("rope.scale_linear", "rope.scaling.factor")
    factor = fields.number(factor_key, 1) if fields.raw.get(factor_key) else 1
    kind = fields.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise fields.unsupported("rope.scaling.type")
    is_scaled = kind != "none" and factor != 1
    if ROPE_FACTORS in file.tensors:
        if is_scaled:
            raise fields.unsupported(
                factor_key, f"It has {ROPE_FACTORS} too. Choose another model."
            )
        return rope | _factors_of_pairs(file)
    if kind == "linear" and is_scaled:
        return rope | {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        return rope | {"rope_type": "default"}
    if fields.number("rope.scaling.yarn_ext_factor", 1) != 1:
        raise fields.unsupported("rope.scaling.yarn_ext_factor")
    context = fields.count("context_length")
    return rope | {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": fields.count(
            "rope.scaling.original_context_length", context
        ),
        "beta_fast": fields.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": fields.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": fields.flag("rope.scaling.yarn_truncate", True),
    }


def _factors_of_pairs(file: ModelFile) -> Config:
    """Llama 3's scaling is stored as its result: what each pair's frequency is divided by."""
    info = file.need(ROPE_FACTORS, 1)
    if info.shape[0] > _MOST_ROPE_FACTORS:
        raise file.misfit(f"the tensor {ROPE_FACTORS!r} has the shape {list(info.shape)}")
    factors = gguf.dequantize(map_bytes(info), info.kind).tolist()
    return {
        "rope_type": "longrope",
        "short_factor": factors,
        "long_factor": factors,
        "factor": 1.0,
        "attention_factor": 1.0,
    }


def _llama(file: ModelFile) -> Config:
    if "attention.sliding_window" not in file.fields:
        return _decoder(file, "LlamaForCausalLM", "llama")
    window = file.fields.count("attention.sliding_window", least=0) or None
    return _decoder(file, "MistralForCausalLM", "mistral") | {"sliding_window": window}


def _qwen3_moe(file: ModelFile) -> Config:
    fields, config = file.fields, _decoder(file, "Qwen3MoeForCausalLM", "qwen3_moe")
    return config | {
        "num_local_experts": fields.count("expert_count"),
        "num_experts_per_tok": fields.count("expert_used_count"),
        "moe_intermediate_size": fields.count("expert_feed_forward_length"),
        "norm_topk_prob": True,  # The file does not say, and llama.cpp always normalises.
    }


def _layer_types(file: ModelFile, config: Config) -> list[str]:
    is_recurrent = (f"blk.{n}.ssm_a" in file.tensors for n in range(config["num_hidden_layers"]))
    return ["linear_attention" if each else "full_attention" for each in is_recurrent]


def _qwen3_5(file: ModelFile) -> Config:
    fields, config = file.fields, _decoder(file, "Qwen3_5ForCausalLM", "qwen3_5_text", "part")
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


def _granite(file: ModelFile) -> Config:
    fields, config = file.fields, _decoder(file, "GraniteMoeHybridForCausalLM", "granitemoehybrid")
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
        "mamba_conv_bias": _has(file, "ssm_conv1d.bias"),
        "mamba_proj_bias": _has(file, "ssm_in.bias"),
    }


def _deepseek(file: ModelFile) -> Config:
    fields = file.fields
    gating = fields.count("expert_gating_func", 0, least=0, most=gguf.ExpertGatingFuncType.SIGMOID)
    is_v3 = gating == gguf.ExpertGatingFuncType.SIGMOID or _has(file, "exp_probs_b.bias")
    version = 3 if is_v3 else 2
    config = _decoder(file, f"DeepseekV{version}ForCausalLM", f"deepseek_v{version}", "part")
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
    groups = fields.count("expert_group_count", 1, least=0) or 1
    return config | {
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": fields.count("attention.q_lora_rank", 0, least=0) or None,
        "kv_lora_rank": fields.count("attention.kv_lora_rank"),
        "qk_nope_head_dim": key_size - rope_size,
        "qk_rope_head_dim": rope_size,
        "v_head_dim": fields.count(value_key),
        "first_k_dense_replace": fields.count("leading_dense_block_count", 0, least=0),
        "n_routed_experts": fields.count("expert_count"),
        "num_experts_per_tok": fields.count("expert_used_count"),
        "n_shared_experts": fields.count("expert_shared_count", 0, least=0),
        "moe_intermediate_size": fields.count("expert_feed_forward_length"),
        "routed_scaling_factor": fields.number("expert_weights_scale", 1),
        "norm_topk_prob": fields.flag("expert_weights_norm", False),
        "topk_method": "noaux_tc" if is_v3 else "group_limited_greedy",
        "n_group": groups,
        "topk_group": fields.count("expert_group_used_count", groups, least=0) or groups,
    }


def _gpt2(file: ModelFile) -> Config:
    return _base(file, "GPT2LMHeadModel", "gpt2") | {
        "n_inner": file.need("blk.0.ffn_up.weight", 2).shape[0],
        "max_position_embeddings": file.need("position_embd.weight", 2).shape[0],
        "layer_norm_epsilon": file.fields.number("attention.layer_norm_epsilon"),
    }


def _bert(file: ModelFile) -> Config:
    """RoBERTa and XLM-R too, whose unused first positions the converter cuts off."""
    fields = file.fields
    if fields.flag("attention.causal", False):
        raise fields.unsupported("attention.causal", "Choose an encoder.")
    return _base(file, "BertModel", "bert") | {
        "tie_word_embeddings": False,
        "max_position_embeddings": file.need("position_embd.weight", 2).shape[0],
        "layer_norm_eps": fields.number("attention.layer_norm_epsilon"),
        "hidden_act": fields.text("hidden_activation", "gelu"),
        "pooling_mode": _pooling_mode(file),
    }


def _pooling_mode(file: ModelFile) -> str:
    modes = ("mean", "mean", "cls", "lasttoken")
    number = file.fields.count("pooling_type", 0, least=0)
    if number >= len(modes):
        raise file.fields.unsupported("pooling_type", "Choose an embedding model, not a reranker.")
    return modes[number]


_READERS: dict[str, Callable[[ModelFile], Config]] = {
    "bert": _bert,
    "deepseek2": _deepseek,
    "gpt2": _gpt2,
    "granite": _granite,
    "granitehybrid": _granite,
    "granitemoe": _granite,
    "llama": _llama,
    "qwen2": lambda file: _decoder(file, "Qwen2ForCausalLM", "qwen2"),
    "qwen3": lambda file: _decoder(file, "Qwen3ForCausalLM", "qwen3"),
    "qwen35": _qwen3_5,
    "qwen3moe": _qwen3_moe,
}
