"""Tiny random checkpoints, saved by transformers as a publisher would save them."""

import contextlib
import copy
import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gpt2")
HYBRIDS = ("qwen3_5_text", "granitemoehybrid")
LATENT = ("deepseek_v2", "deepseek_v3")
RICHER_FAMILIES = (*HYBRIDS, "qwen3_moe", *LATENT)
"""Those with experts, or with a cache that is not only keys and values."""
RECENT_FAMILIES = (
    *("gemma2", "gemma3_text", "gemma4_text", "phi3", "gpt_oss", "ministral3", "mixtral"),
    *("qwen3_5_moe_text", "glm4_moe", "smollm3", "lfm2"),
)

VOCAB_SIZE = 300
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
"""They have the ids 0, 1 and 2."""
END_TOKEN_ID = 2

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_TOKENS = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": END_TOKEN_ID}
_DECODER = _TOKENS | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_HYBRID = _DECODER | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
_DEEPSEEK = _DECODER | {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "q_lora_rank": 40,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
_ENCODER = {k: v for k, v in _DECODER.items() if k != "num_key_value_heads"} | {"pad_token_id": 0}
_QWEN3_5 = _HYBRID | {
    "head_dim": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 36,
}
_PADDED = _DECODER | {"pad_token_id": 0}
_WINDOWED = _PADDED | {"head_dim": 32, "sliding_window": 24}
_TWO_KINDS = ["sliding_attention", "full_attention"]
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
_CONFIGS = {
    # Low caps, so that they matter.
    "gemma2": _WINDOWED
    | {"query_pre_attn_scalar": 20, "attn_logit_softcapping": 4.0, "final_logit_softcapping": 5.0},
    "gemma3_text": _WINDOWED
    | {
        "query_pre_attn_scalar": 90,
        "num_hidden_layers": 3,
        "layer_types": [*_TWO_KINDS, "sliding_attention"],
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    "gemma4_text": _WINDOWED
    | {
        "num_hidden_layers": 4,
        "layer_types": _TWO_KINDS * 2,
        "head_dim": 8,
        "global_head_dim": 16,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "hidden_size_per_layer_input": 32,
        "final_logit_softcapping": 5.0,
    },
    "gemma4_unified_text": _WINDOWED
    | {"layer_types": _TWO_KINDS, "head_dim": 8, "global_head_dim": 16, "attention_k_eq_v": True},
    "phi3": _PADDED | {"partial_rotary_factor": 0.75},
    "gpt_oss": _WINDOWED
    | {
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "swiglu_limit": 2.0,
        "rope_parameters": _YARN | {"truncate": False},
    },
    "ministral3": _PADDED
    | {
        "head_dim": 32,
        "rope_parameters": _YARN
        | {"llama_4_scaling_beta": 0.4, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "mixtral": _DECODER | {"num_local_experts": 4},
    "qwen3_5_moe_text": {key: x for key, x in _QWEN3_5.items() if key != "intermediate_size"}
    | {
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
    "glm4_moe": _DECODER
    | {
        "head_dim": 32,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "routed_scaling_factor": 1.5,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "smollm3": _PADDED | {"no_rope_layer_interval": 2},
    "lfm2": _PADDED
    | {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "intermediate_size": 130,
        "block_multiple_of": 32,
    },
    "qwen3_5_text": _QWEN3_5,
    "granitemoehybrid": _HYBRID
    | {
        "intermediate_size": 32,
        "shared_intermediate_size": 48,
        "num_local_experts": 6,
        "mamba_n_heads": 8,
        "mamba_n_groups": 2,
        "mamba_d_state": 12,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3,
        "residual_multiplier": 0.6,
        "logits_scaling": 0.8,
    },
    "qwen3_moe": _DECODER
    | {
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "deepseek_v2": _DEEPSEEK | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK,
    "bert": _ENCODER,
    "roberta": _ENCODER,
    "mpnet": _ENCODER | {"pad_token_id": 1, "max_position_embeddings": 302},
    "modernbert": _ENCODER
    | {"num_hidden_layers": 3, "local_attention": 20, "max_position_embeddings": 600}
    | {"cls_token_id": 1, "sep_token_id": 2},
    "xlm-roberta": _ENCODER,
    "arcee": _DECODER,
    "olmo2": _DECODER,
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": 24},
    "qwen2": _DECODER,
    "qwen3": _DECODER | {"head_dim": 32},
    "gpt2": _TOKENS | {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256},
}
# Changes that make other models of Gemma 4 and of Phi-3.
GEMMA4_MOE = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
}
LONGROPE = {
    "original_max_position_embeddings": 64,
    "rope_parameters": {
        "rope_type": "longrope",
        "short_factor": [1.0, 1.1, 1.2, 1.5, 2.0, 2.5],
        "long_factor": [1.0, 2.0, 4.0, 8.0, 9.0, 12.0],
    },
}


def make_checkpoint(
    folder,
    family="llama",
    *,
    dtype="float32",
    seed=0,
    tokenizer=True,
    max_shard_size=None,
    kind=None,
    **config_overrides,
):
    """Save a model of a few layers, 300 tokens and 256 positions in `folder`, and return that."""
    folder = Path(folder)
    # transformers writes into nested settings, which belong to the caller.
    settings = _CONFIGS[family] | copy.deepcopy(config_overrides)
    config = transformers.AutoConfig.for_model(family, **settings)
    with torch.random.fork_rng(devices=[]):
        is_encoder = "bert" in family or family == "mpnet"
        kind = kind or ("AutoModel" if is_encoder else "AutoModelForCausalLM")
        model = getattr(transformers, kind).from_config(config)
    _randomise(model, torch.Generator().manual_seed(seed))
    sharding = {} if max_shard_size is None else {"max_shard_size": max_shard_size}
    with no_progress_bars():
        model.to(getattr(torch, dtype)).save_pretrained(folder, **sharding)
    if tokenizer:
        make_tokenizer().save_pretrained(folder)
    return folder


@contextlib.contextmanager
def no_progress_bars():
    """Keep transformers' bars out of the stderr that a test captures."""
    previous = transformers.logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(previous)


def _randomise(model, generator):
    # Fresh models have zero biases, unit norms and flat attention, which would hide mistakes.
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 2:
            parameter.data.copy_(noise * 1.5 / model.config.hidden_size**0.5)
        elif parameter.ndim == 3:  # experts, and convolutions
            parameter.data.copy_(noise * 1.5 / parameter.shape[-1] ** 0.5)
        else:
            # A low A_log makes the state last, so that a fault in it shows many tokens later.
            centre = 0 if name.endswith("bias") else -3 if name.endswith("A_log") else 1
            if model.config.model_type in ("gemma2", "gemma3_text"):  # Norms are stored less 1.
                centre = 0
            parameter.data.copy_(noise * 0.3 + centre)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(torch.randn(buffer.shape, generator=generator) * 0.2)
        elif name.endswith("layer_scalar"):
            buffer.copy_(torch.rand(1, generator=generator) + 0.5)


def make_tokenizer():
    """Return a byte-level BPE with a token for each id: special ones, bytes, then some pairs."""
    singles = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = [("Ġ", letter) for letter in string.ascii_lowercase]
    merges += map(tuple, "th he in er an re on at en nd ti es or te ed".split())  # noqa: SIM905
    tokens = singles + ["".join(pair) for pair in merges]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(SPECIAL_TOKENS))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token=SPECIAL_TOKENS[0],
        bos_token=SPECIAL_TOKENS[1],
        eos_token=SPECIAL_TOKENS[2],
        chat_template=CHAT_TEMPLATE,
    )
