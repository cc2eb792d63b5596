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
_CONFIGS = {
    "qwen3_5_text": _HYBRID
    | {
        "head_dim": 256,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 12,
        "linear_value_head_dim": 36,
    },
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
    "xlm-roberta": _ENCODER,
    "arcee": _DECODER,
    "olmo2": _DECODER,
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": 24},
    "qwen2": _DECODER,
    "qwen3": _DECODER | {"head_dim": 32},
    "gpt2": _TOKENS | {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256},
}


def make_checkpoint(
    folder,
    family="llama",
    *,
    dtype="float32",
    seed=0,
    tokenizer=True,
    max_shard_size=None,
    **config_overrides,
):
    """Save a model of a few layers, 300 tokens and 256 positions in `folder`, and return that."""
    folder = Path(folder)
    # transformers writes into nested settings, which belong to the caller.
    settings = _CONFIGS[family] | copy.deepcopy(config_overrides)
    config = transformers.AutoConfig.for_model(family, **settings)
    with torch.random.fork_rng(devices=[]):
        kind = transformers.AutoModel if "bert" in family else transformers.AutoModelForCausalLM
        model = kind.from_config(config)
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
            parameter.data.copy_(noise * 0.3 + centre)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(torch.randn(buffer.shape, generator=generator) * 0.2)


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
