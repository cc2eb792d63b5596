"""Tiny seeded checkpoints, written without torch or the network."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from bedplate_testing.kit.recipes import list_tensors

PLAIN = "Llama"
TWIN = "Llama with other weights"
DEEPER = "Llama of other sizes and constants"
ODD = "Llama of odd sizes"
WINDOWED = "Qwen3 with biases and a sliding window"
QWEN2 = "Qwen2 with a tied head"
SCALED = "Qwen3 with scaled RoPE"
WIDE = "Llama with heads of 256"
GPT2 = "GPT-2"
DELTA = "Qwen3.5"
MAMBA = "Granite 4 H"
LATENT = "DeepSeek-V2"
ENCODER = "BERT"
CONVOLVED = "LFM2"
TWO_ROPES = "Gemma 3"
CAPPED = "Gemma 2"
SINKS = "gpt-oss"
SHARING = "Gemma 4"
UNSHARED = "Gemma 4 without shared layers"
NEAR_ENCODER = "ModernBERT"
BIASED_ENCODER = "MPNet"
WITNESSED = "Llama above a runner of its own"
TORCH_WHOLE = "A torch model whose capture is 'whole'"
SEEING = "Llama with images"
SEEING_AHEAD = "Llama with images whose tokens see each other"
TORCH_NONE = "A torch model whose capture is 'none'"

_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    # No usual values, and others in the next models, so that a runner cannot hard-code them.
    "rms_norm_eps": 4e-3,
    "rope_theta": 700,
}
_OTHER_CONSTANTS = {"rms_norm_eps": 2e-5, "rope_theta": 60_000}
MODELS: Mapping[str, Mapping[str, Any]] = {
    PLAIN: _LLAMA,
    DEEPER: {
        **_LLAMA,
        **_OTHER_CONSTANTS,
        "vocab_size": 320,
        "hidden_size": 192,
        "intermediate_size": 128,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
    },
    ODD: {
        **_LLAMA,
        "vocab_size": 203,
        "hidden_size": 90,
        "intermediate_size": 101,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
        "head_dim": 40,
    },
    WINDOWED: {
        **_LLAMA,
        "architectures": ["Qwen3ForCausalLM"],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "attention_bias": True,
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 13,
        "max_window_layers": 1,
    },
    QWEN2: {
        **_LLAMA,
        **_OTHER_CONSTANTS,
        "architectures": ["Qwen2ForCausalLM"],
        "tie_word_embeddings": True,
    },
    SCALED: {
        **_LLAMA,
        "architectures": ["Qwen3ForCausalLM"],
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    WIDE: {**_LLAMA, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 256},
    GPT2: {
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": 256,
        "hidden_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    },
}
# Every expert is chosen, since rounding could turn a near tie. `ops` checks the choosing.
_EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 48}
_ONE_OF_EACH = ["linear_attention", "full_attention"]
_SLIDING = {**_LLAMA, "sliding_window": 13, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = {**_SLIDING, "tie_word_embeddings": True, "query_pre_attn_scalar": 50}
_GEMMA4 = {
    **_GEMMA,
    "architectures": ["Gemma4ForCausalLM"],
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
}
_OTHERS: Mapping[str, Mapping[str, Any]] = {
    DELTA: {
        **MODELS[WIDE],
        "architectures": ["Qwen3_5ForCausalLM"],
        "layer_types": _ONE_OF_EACH,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 24,
        "linear_value_head_dim": 40,
    },
    MAMBA: {
        **_LLAMA,
        **_EXPERTS,
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "layer_types": _ONE_OF_EACH,
        "intermediate_size": 48,
        "shared_intermediate_size": 64,
        "num_local_experts": 4,
        "attention_multiplier": 0.125,
        "residual_multiplier": 0.8,
        "mamba_n_heads": 4,
        "mamba_n_groups": 2,
        "mamba_d_state": 24,
    },
    LATENT: {
        **_LLAMA,
        **_EXPERTS,
        "architectures": ["DeepseekV2ForCausalLM"],
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "q_lora_rank": None,
        "kv_lora_rank": 48,
        "qk_nope_head_dim": 24,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
    },
    ENCODER: {**_LLAMA, "architectures": ["BertModel"]},
    CONVOLVED: {
        **_LLAMA,
        "architectures": ["Lfm2ForCausalLM"],
        "layer_types": ["conv", "full_attention"],
        "block_auto_adjust_ff_dim": False,
        "tie_word_embeddings": True,
    },
    TWO_ROPES: {**_GEMMA, "architectures": ["Gemma3ForCausalLM"], "rope_local_base_freq": 90},
    CAPPED: {
        **_GEMMA,
        "architectures": ["Gemma2ForCausalLM"],
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 3,
    },
    SINKS: {
        **_SLIDING,
        **_EXPERTS,
        "architectures": ["GptOssForCausalLM"],
        "attention_bias": True,
        "intermediate_size": 48,
        "num_local_experts": 4,
        "swiglu_limit": 1.5,
    },
    SHARING: {
        **_GEMMA4,
        "num_hidden_layers": 3,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        "num_kv_shared_layers": 1,
    },
    UNSHARED: {**_GEMMA4, "num_kv_shared_layers": 0},
    # The window is so narrow that an error of one position shows in the mean of a text's states.
    NEAR_ENCODER: {**_LLAMA, "architectures": ["ModernBertModel"], "local_attention": 6},
    BIASED_ENCODER: {**_LLAMA, "architectures": ["MPNetModel"]},
    WITNESSED: {**_LLAMA, "architectures": ["WitnessedLlama"]},
    TORCH_WHOLE: {**_LLAMA, "architectures": ["TorchLlama"], "capture": "whole"},
    SEEING: {**_LLAMA, "architectures": ["SeeingLlama"]},
    SEEING_AHEAD: {**_LLAMA, "architectures": ["SeeingLlama"], "sees_ahead": True},
    TORCH_NONE: {**_LLAMA, "architectures": ["TorchLlama"], "capture": "none"},
}
_FOR_FEATURES: Mapping[str, Mapping[str, Any]] = {
    "tied-embeddings": {"tie_word_embeddings": True},
    "qkv-bias": {"architectures": ["Qwen2ForCausalLM"]},
    "output-bias": {"attention_bias": True},
    "mlp-bias": {"mlp_bias": True},
    "head-norms": {"architectures": ["Qwen3ForCausalLM"]},
    "activations": {"hidden_act": "gelu"},
    "multipliers": {
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "layer_types": ["full_attention"] * 2,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "shared_intermediate_size": 256,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3,
        "residual_multiplier": 0.6,
        "logits_scaling": 2,
    },
    "scaled-rope": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
    "sliding-window": {"architectures": ["MistralForCausalLM"], "sliding_window": 13},
    "added-biases": {
        "architectures": ["ShiftedLlama"],
        "added_biases": {
            "layers.0.attention_norm": "model.layers.0.input_layernorm.bias",
            "layers.1.mlp_norm": "model.layers.1.post_attention_layernorm.bias",
            "final_norm": "model.norm.bias",
        },
    },
    "experts": {
        **_EXPERTS,
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_experts": 4,
        "mlp_only_layers": [0],
    },
}
BY_FEATURE = {feature: f"a model that needs {feature!r}" for feature in _FOR_FEATURES}
"""Each needs one feature, but "output-bias" brings "qkv-bias", and "experts" "head-norms"."""
_ALL = {
    **MODELS,
    TWIN: _LLAMA,
    **_OTHERS,
    **{BY_FEATURE[feature]: {**_LLAMA, **changes} for feature, changes in _FOR_FEATURES.items()},
}


def write_checkpoint(parent: Path, model: str, positions: int) -> Path:
    """Return the folder of one of these models, writing it if need be."""
    folder = parent / f"model-{[*_ALL].index(model)}-{positions}"
    if not (folder / "config.json").exists():
        config = {**_ALL[model], "max_position_embeddings": positions, "dtype": "bfloat16"}
        random = np.random.default_rng(int(model == TWIN))
        tensors = {
            name: _exact_in_16_bits(random.normal(mean, spread, shape))
            for name, shape, mean, spread in list_tensors(config)
        }
        folder.mkdir(exist_ok=True)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder


def _exact_in_16_bits(values: NDArray[np.float64]) -> NDArray[np.float32]:
    """Cut to bfloat16's digits, so that one float32 reference serves every dtype."""
    return (values.astype(np.float32).view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)
