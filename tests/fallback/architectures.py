"""A tiny random checkpoint of any causal architecture in transformers, and its logits."""

import dataclasses

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from support.checkpoints import VOCAB_SIZE, no_progress_bars

MODEL_TYPES = tuple(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
WINDOW = 32
"""Longer than the texts of the plugin's own checks, as a real model's window is."""

_MOST_PARAMETERS = 20_000_000


def _each(value, names):
    return dict.fromkeys(names.split(), value)


# These replace a config's defaults, wherever it has a field of that name.
_SMALL = {
    **_each(VOCAB_SIZE, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    **_each(VOCAB_SIZE, "encoder_hash_byte_group_vocab ngram_vocab_size_base shape_vocab_size"),
    **_each(256, "max_position_embeddings n_positions n_ctx max_seq_len context_length"),
    **_each(256, "max_target_positions original_max_position_embeddings keep_window_size"),
    **_each(64, "hidden_size d_model n_embd emb_dim embedding_size input_embedding_size"),
    **_each(64, "output_embedding_size backbone_hidden_size hidden_size_global"),
    **_each(64, "adapter_in_dim adapter_out_dim adapter_input_size"),
    **_each(96, "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_inner dff dim_ff"),
    **_each(96, "dense_intermediate_size first_dense_intermediate_size intermediate_size_mlp"),
    **_each(96, "ffn_hidden_size mlp_only_intermediate_size feed_forward_size"),
    **_each(32, "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size"),
    **_each(32, "shared_intermediate_size shared_experts_intermediate_size router_hidden_size"),
    **_each(32, "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank"),
    **_each(16, "hc_lowrank laurel_rank adapter_rank hidden_size_per_layer_input loop_gate_rank"),
    **_each(16, "shape_embed_dim pronunciation_embed_dim mm_embed_dim output_proj_dims"),
    **_each(16, "audio_embed_dim"),
    **_each(4, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    **_each(4, "num_decoder_layers num_encoder_layers"),
    **_each(4, "num_attention_heads n_head n_heads num_heads attention_heads"),
    **_each(4, "decoder_attention_heads encoder_attention_heads swa_num_attention_heads"),
    **_each(4, "num_decoder_attention_heads num_encoder_attention_heads"),
    **_each(2, "num_key_value_heads swa_num_key_value_heads max_window_layers o_groups"),
    **_each(16, "head_dim swa_head_dim dim_head kv_channels attention_head_size v_head_dim"),
    **_each(8, "qk_nope_head_dim qk_rope_head_dim rotary_dim"),
    **_each(8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_each(2, "num_experts_per_tok moe_k moe_topk zero_expert_num n_group"),
    **_each(1, "topk_group first_k_dense_replace num_dense_layers n_groups"),
    **_each(WINDOW, "sliding_window sliding_window_size window_size attention_window_size"),
    **_each(WINDOW, "attention_chunk_size index_topk indexer_budget"),
    **_each(WINDOW, "floor_scale log_scaling_n_floor rel_extent local_attention_window_len"),
    **_each(WINDOW, "chunk_size mamba_chunk_size"),
    **_each(16, "index_head_dim indexer_head_dim linear_head_dim mamba_head_dim"),
    **_each(16, "linear_key_head_dim linear_value_head_dim"),
    **_each(8, "index_n_heads index_num_heads indexer_n_heads"),
    **_each(4, "linear_num_heads linear_num_value_heads split_ngram_parts"),
    **_each(2, "linear_num_key_heads heads_per_ngram"),
    **_each(8, "mamba_n_heads mamba_num_heads mamba_d_state state_size ssm_state_size"),
    "local_attention": 2 * WINDOW,
    "mamba_d_ssm": 128,
}
_ALWAYS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "is_decoder": True}
_MIXED = ["linear_attention", "full_attention"] * 2
_TWO_KINDS = ["sliding_attention", "full_attention"] * 2
_SHARED_KV = {"layer_types": _TWO_KINDS, "num_kv_shared_layers": 2}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}

# What a config needs besides, to be valid or to have each of its kinds of layer.
_SPECIAL = {
    "bailing_hybrid": {"layer_group_size": 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "big_bird": {"attention_type": "original_full"},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "head_dim": 32,
        "index_topk": 8,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 32},
    },
    # Its scales are divided by this range. With the default, noise would saturate its attention.
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "initializer_range": 0.5},
    "dots3_note": {"vision_config": {"pyramid_num_routed": [0, 2, 2, 2]}},
    "dots3_note_text": {
        **_each(4, "swa_num_attention_heads swa_num_key_value_heads"),
        **_each(32, "swa_q_lora_rank swa_kv_lora_rank sliding_window"),
        **_each(16, "swa_head_dim swa_v_head_dim"),
        "swa_qk_nope_head_dim": 8,
    },
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3_text": {"layer_types": _TWO_KINDS},
    "gemma3n_text": _SHARED_KV,
    "gemma4_text": _SHARED_KV | {"global_head_dim": 32},
    "gemma4_unified_text": {"layer_types": _TWO_KINDS, "global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _MIXED},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": 4},
    "inkling2_loop_text": {
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "n_layers_per_attn_res_block": 1,
    },
    "inkling2_text": {"n_layers_per_attn_res_block": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": _MIXED},
    "kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        **_each(2, "index_num_heads index_compression index_num_sink_tokens"),
        **_each(16, "index_num_local_tokens index_pool_size"),
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"] * 2,
        "index_n_heads": 2,
        "index_block_size": 8,
        "index_topk_blocks": 4,
    },
    "ministral": {"head_dim": 16},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 8,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": WINDOW,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
    },
    "reformer": {
        "attn_layers": ["local"] * 2,
        "axial_pos_embds_dim": [16, 48],
        "axial_pos_shape": [16, 16],
        "local_attn_chunk_length": WINDOW,
    },
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xlstm": {"hidden_size": 128, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    # As transformers loads it, it overwrites the padding token's stored embedding with zeros.
    "youtu": {"pad_token_id": None},
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def _settings(config_class):
    defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
    settings = {key: x for key, x in _SMALL.items() if type(defaults.get(key)) is int}
    settings |= {key: x for key, x in _ALWAYS.items() if key in defaults}
    if "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    special = _SPECIAL.get(config_class.model_type, {})
    for name, part in config_class.sub_configs.items():
        if not dataclasses.is_dataclass(part):  # AutoConfig
            part = type(getattr(config_class(), name))
        if dataclasses.is_dataclass(part):
            settings[name] = _settings(part) | special.get(name, {})
    return settings | {key: x for key, x in special.items() if key not in config_class.sub_configs}


def make_architecture(folder, model_type, **overrides):
    """Save a model of about four layers in `folder`, as its publisher would, and return that."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    settings = _settings(config_class) | overrides
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(config_class(**settings))
    if (count := outline.num_parameters()) > _MOST_PARAMETERS:
        raise ValueError(f"the shrunken config still has {count:,} parameters")
    with torch.random.fork_rng(devices=[]), no_progress_bars():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config_class(**settings))
        _randomise(model)
        model.save_pretrained(folder)
    if type(model.config) is not config_class:  # The text model of a multimodal one.
        whole = config_class(**settings)
        whole.architectures, whole.dtype = model.config.architectures, "float32"
        whole.save_pretrained(folder)
    return folder


@torch.no_grad()
def _randomise(model):
    """Fresh models have zero biases, unit norms and flat attention, which would hide mistakes."""
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape)
        if name.endswith("A_log"):  # A low one makes the state last.
            parameter.copy_(noise * 0.3 - 3)
        elif parameter.ndim > 1:
            parameter.copy_(noise * 1.2 / parameter.shape[-1] ** 0.5)
        else:
            parameter.add_(noise * 0.2)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.copy_(torch.randn(buffer.shape) * 0.2)
        elif name.endswith("tid2eid"):
            buffer.copy_(torch.rand(len(buffer), 8).argsort()[:, : buffer.shape[1]])


def plain_logits(folder, texts):
    """Return the logits of transformers' plain float32 pass over each list of token ids."""
    with no_progress_bars(), torch.random.fork_rng(devices=[]):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
    with torch.no_grad():
        return [model(torch.tensor([ids]), use_cache=False).logits[0] for ids in texts]
