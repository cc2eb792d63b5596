"""Gives a file's tensors the names, and the order of rows, that transformers' modules have."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from bedplate.plugin.experimental import StoredTensor
from bedplate_formats.gguf.decoder_config import ROPE_TENSORS, Config
from bedplate_formats.gguf.model_file import ModelFile
from bedplate_formats.gguf.pieces import Swap, computed, stack, stacked
from bedplate_formats.gguf.tensors import SUFFIXES, Tensors

# Llama's names, and those that most models with experts share.
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
}
_LAYER = re.compile(r"blk\.(\d{1,9})\.")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a family's names differ from Llama's, and what llama.cpp's converter did to it."""

    modules: Mapping[str, str] = field(default_factory=dict)
    """Within a layer, from GGUF's name. Each has a weight and perhaps a bias."""
    root: str = "model"
    embedding: str = "embed_tokens"
    final_norm: tuple[str, str] = ("output_norm", "norm")
    experts: str = "mlp.experts"
    expert_bias: str = "mlp.e_score_correction_bias"
    has_interleaved_heads: bool = False
    """Whether the converter interleaved the halves of each head of the query and the key."""
    has_offset_norms: bool = False
    """Whether the converter added 1 to the norms' weights."""


LAYOUTS: dict[str, Layout] = {
    **dict.fromkeys(("cohere", "cohere2", "ernie4_5", "exaone4", "olmo2", "olmo3"), Layout()),
    **dict.fromkeys(("olmoe", "minimax_m2", "qwen2_moe", "seed_oss", "stablelm"), Layout()),
    **dict.fromkeys(("arcee", "olmo"), Layout(has_interleaved_heads=True)),
    **dict.fromkeys(("gemma", "nemotron"), Layout(has_offset_norms=True)),
    "ernie4_5_moe": Layout(
        modules={f"ffn_{x}_shexp": f"mlp.shared_experts.{x}_proj" for x in ("gate", "up", "down")},
        expert_bias="mlp.gate.moe_statics.e_score_correction_bias",
    ),
    "glm4": Layout(
        modules={
            "ffn_up": "mlp.gate_up_proj",
            "post_attention_norm": "post_self_attn_layernorm",
            "post_ffw_norm": "post_mlp_layernorm",
        }
    ),
    "gpt_neox": Layout(
        modules={
            "attn_output": "attention.dense",
            "ffn_up": "mlp.dense_h_to_4h",
            "ffn_down": "mlp.dense_4h_to_h",
        },
        root="gpt_neox",
        embedding="embed_in",
        final_norm=("output_norm", "final_layer_norm"),
    ),
    "granitemoe": Layout(
        modules={"ffn_gate_inp": "block_sparse_moe.router"},
        experts="block_sparse_moe.experts",
        has_interleaved_heads=True,
    ),
    "hunyuan_v1_dense": Layout(
        modules={
            "attn_q_norm": "self_attn.query_layernorm",
            "attn_k_norm": "self_attn.key_layernorm",
        }
    ),
    "lfm2_moe": Layout(
        modules={
            "attn_norm": "operator_norm",
            "attn_q_norm": "self_attn.q_layernorm",
            "attn_k_norm": "self_attn.k_layernorm",
            "attn_output": "self_attn.out_proj",
            **{f"shortconv.{x}": f"conv.{x}" for x in ("in_proj", "conv", "out_proj")},
            "ffn_norm": "ffn_norm",
            "ffn_gate_inp": "feed_forward.gate",
            "ffn_gate": "feed_forward.w1",
            "ffn_down": "feed_forward.w2",
            "ffn_up": "feed_forward.w3",
        },
        final_norm=("token_embd_norm", "embedding_norm"),
        experts="feed_forward.experts",
        expert_bias="feed_forward.expert_bias",
    ),
    "phi": Layout(
        modules={"attn_output": "self_attn.dense", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
        final_norm=("output_norm", "final_layernorm"),
    ),
    "qwen3_next": Layout(
        modules={
            "ssm_ba": "linear_attn.in_proj_ba",
            "ssm_conv1d": "linear_attn.conv1d",
            "ssm_out": "linear_attn.out_proj",
        },
        has_offset_norms=True,
    ),
    "starcoder2": Layout(modules={"ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"}),
}
"""By `model_type`."""


def list_renamed(file: ModelFile, config: Config) -> list[StoredTensor]:
    """Return the tensors. Refuse one without a name there, which the loader might pass over."""
    layout, num_layers = LAYOUTS[config["model_type"]], config["num_hidden_layers"]
    tensors = Tensors(file, dict(file.tensors), "")
    tensors.drop(*ROPE_TENSORS)
    norm, norm_name = layout.final_norm
    outer = {
        "token_embd": f"{layout.root}.{layout.embedding}",
        norm: f"{layout.root}.{norm_name}",
        "output": "lm_head",
    }
    found = list(_modules(tensors, outer, layout))
    for index in range(num_layers):
        in_layer = _layer(Tensors(file, tensors.left, f"blk.{index}."), config, layout)
        found += (replace(x, name=f"{layout.root}.layers.{index}.{x.name}") for x in in_layer)
    skipped = range(num_layers, file.fields.count("block_count"))
    for name in tensors.left:
        if not ((layer := _LAYER.match(name)) and int(layer[1]) in skipped):
            raise file.misfit(f"Bedplate has no use for the tensor {name!r}")
    return [replace(each, is_weight=False) for each in found]


def _layer(tensors: Tensors, config: Config, layout: Layout) -> Iterator[StoredTensor]:
    if "ssm_a" in tensors and "linear_num_value_heads" in config:
        yield from _delta_net(tensors, config)
    elif "shortconv.conv.weight" not in tensors:
        yield from _attention(tensors, config, layout)
    if "ffn_down_exps.weight" in tensors:
        yield from _experts(tensors, config, layout)
    yield from _modules(tensors, {**_IN_LAYER, **layout.modules}, layout)


def _modules(tensors: Tensors, names: Mapping[str, str], layout: Layout) -> Iterator[StoredTensor]:
    for module, name in names.items():
        for suffix in SUFFIXES:
            if module + suffix not in tensors:
                continue
            tensor = stacked(name + suffix, tensors.take(module + suffix))
            if suffix == ".weight" and module.endswith("_norm") and layout.has_offset_norms:
                tensor = computed(tensor.name, tensor.shape, lambda x: x - 1, tensor)
            elif suffix == ".weight" and module.endswith(("conv", "conv1d")):
                tensor = _reshaped(tensor, tensor.shape[0], 1, *tensor.shape[1:])
            yield tensor


def _reshaped(tensor: StoredTensor, *shape: int) -> StoredTensor:
    return computed(tensor.name, shape, lambda x: x, tensor)


def _attention(tensors: Tensors, config: Config, layout: Layout) -> Iterator[StoredTensor]:
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    size, has_gate = config["head_dim"], config["model_type"] == "qwen3_next"
    sizes = {"attn_q": (1 + has_gate) * heads * size}
    sizes |= dict.fromkeys(("attn_k", "attn_v"), kv_heads * size)
    for suffix, is_bias in SUFFIXES.items():
        if is_bias and "attn_q.bias" not in tensors and "attn_qkv.bias" not in tensors:
            continue
        if config["model_type"] == "gpt_neox":  # Each head has its query, key and value in turn.
            joined = tensors.take(f"attn_qkv{suffix}").swapped(Swap(1, 3, heads, size))
            yield stacked(f"attention.query_key_value{suffix}", joined)
            continue
        query, key, value = tensors.split("attn_qkv", sizes, suffix)
        if layout.has_interleaved_heads:
            query = query.swapped(Swap(heads, size // 2, 2, 1))
            key = key.swapped(Swap(kv_heads, size // 2, 2, 1))
        for letter, piece in zip("qkv", (query, key, value), strict=True):
            yield stacked(f"self_attn.{letter}_proj{suffix}", piece)


def _experts(tensors: Tensors, config: Config, layout: Layout) -> Iterator[StoredTensor]:
    parts = ["gate_up"] if "ffn_gate_up_exps.weight" in tensors else ["gate", "up"]
    gate_up = (tensors.info(f"ffn_{part}_exps.weight") for part in parts)
    yield stack(f"{layout.experts}.gate_up_proj", *gate_up)
    yield (down := stack(f"{layout.experts}.down_proj", tensors.info("ffn_down_exps.weight")))
    if "exp_probs_b.bias" in tensors:
        bias = stacked(layout.expert_bias, tensors.vector("exp_probs_b.bias", down.shape[0]))
        yield _reshaped(bias, 1, *bias.shape) if config["model_type"] == "ernie4_5_moe" else bias
    if "ffn_gate_inp_shexp.weight" in tensors:
        gate = tensors.vector("ffn_gate_inp_shexp.weight", config["hidden_size"])
        yield _reshaped(stacked("mlp.shared_expert_gate.weight", gate), 1, config["hidden_size"])


def _delta_net(tensors: Tensors, config: Config) -> Iterator[StoredTensor]:
    heads, groups = config["linear_num_value_heads"], config["linear_num_key_heads"]
    size, key_size = config["linear_value_head_dim"], config["linear_key_head_dim"]
    name = "linear_attn.in_proj_qkvz.weight"
    if "ssm_in.weight" in tensors:  # Older files have it as transformers does.
        yield stacked(name, tensors.take("ssm_in.weight"))
    else:  # Each group has its query, key, values and gates in turn.
        keys, values = [key_size] * (2 * groups), [heads // groups * size] * groups
        pieces = tensors.take("attn_qkv.weight").cut(*keys, *values)
        pieces += tensors.take("attn_gate.weight").cut(*values)
        yield stacked(name, *(piece for group in range(groups) for piece in pieces[group::groups]))
    rates = stacked("", tensors.vector("ssm_a", heads))
    yield computed("linear_attn.A_log", (heads,), lambda x: x.neg().log(), rates)
    yield stacked("linear_attn.dt_bias", tensors.vector("ssm_dt.bias", heads))
    yield stacked("linear_attn.norm.weight", tensors.vector("ssm_norm.weight", size))
