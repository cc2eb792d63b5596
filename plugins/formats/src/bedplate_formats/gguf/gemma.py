"""The configs of Gemma 2, 3 and 4, and the weights that only they have."""

from __future__ import annotations

from collections.abc import Iterator

from bedplate.plugin.experimental import StoredTensor
from bedplate_formats.gguf.decoder_config import (
    FULL,
    SLIDING,
    Config,
    read_decoder,
    read_layer_types,
)
from bedplate_formats.gguf.model_file import ModelFile
from bedplate_formats.gguf.pieces import columns_of, computed, misshapen, stacked
from bedplate_formats.gguf.tensors import Tensors

WEIGHTS = [
    ("post_attention_norm", ["post_attention_norm"]),
    ("post_mlp_norm", ["post_ffw_norm"]),
    ("dense_output_norm", ["post_ffw_norm_1"]),
    ("experts_norm", ["pre_ffw_norm_2"]),
    ("experts_output_norm", ["post_ffw_norm_2"]),
    ("token_gate", ["inp_gate"]),
    ("token_output", ["proj"]),
    ("token_output_norm", ["post_norm"]),
]
"""Each weight of a layer, and the tensor that it is. The converter has added any 1 to the norms."""

_TABLE = "per_layer_token_embd.weight"


def read_gemma2(file: ModelFile) -> Config:
    config = _read_gemma(file, "Gemma2ForCausalLM", "gemma2", period=2)
    cap = {"attn_logit_softcapping": _read_cap(file, "attn_logit_softcapping")}
    return config | cap | _score_scale(config, layers_of_27b=46)


def read_gemma3(file: ModelFile) -> Config:
    config = _read_gemma(file, "Gemma3ForCausalLM", "gemma3_text", period=6)
    return config | _ropes(file, config) | _score_scale(config, layers_of_27b=62)


def read_gemma4(file: ModelFile) -> Config:
    fields, config = file.fields, _read_gemma(file, "Gemma4ForCausalLM", "gemma4_text", period=6)
    kinds, size = config["layer_types"], fields.count("attention.key_length_swa")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        if fields.count(key, size) != size:
            raise fields.unsupported(key)
    kv_heads = _for_each_layer(file, "attention.head_count_kv", len(kinds))
    mlp_sizes = _for_each_layer(file, "feed_forward_length", len(kinds))
    first_full = f"blk.{kinds.index(FULL) if FULL in kinds else 0}"
    layer_size = fields.count("embedding_length_per_layer_input", 0, least=0)
    num_experts = fields.count("expert_count", 0, least=0)
    return config | {
        **_ropes(file, config),
        "per_layer_config": {
            str(index): {
                "head_dim": config["head_dim"] if kind == FULL else size,
                "num_key_value_heads": kv_heads[index],
            }
            for index, kind in enumerate(kinds)
        },
        "attention_k_eq_v": f"{first_full}.attn_k.weight" in file.tensors
        and f"{first_full}.attn_v.weight" not in file.tensors,
        "num_kv_shared_layers": fields.count("attention.shared_kv_layers", 0, least=0),
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "hidden_size_per_layer_input": layer_size,
        "vocab_size_per_layer_input": file.need(_TABLE, 2).shape[0] if layer_size else None,
        "enable_moe_block": num_experts > 0,
        "num_experts": num_experts,
        "top_k_experts": fields.count("expert_used_count", 0, least=0),
        "moe_intermediate_size": fields.count("expert_feed_forward_length", 0, least=0),
    }


def layer_weights(tensors: Tensors, config: Config, index: int) -> Iterator[StoredTensor]:
    """Yield the weights of a layer of Gemma 4 that are more than a tensor under another name."""
    hidden, num_layers = config["hidden_size"], config["num_hidden_layers"]
    if index >= num_layers - config["num_kv_shared_layers"]:
        tensors.drop("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")
    modules = [x for x in ("attn_qkv", "attn_q", "attn_k", "attn_v") if f"{x}.weight" in tensors]
    yield from tensors.renamed("qkv", modules or ["attn_q"])
    scale = stacked("", tensors.vector("layer_output_scale.weight", 1))
    yield computed("output_scale", (hidden,), lambda x: x.repeat(hidden), scale)
    if config["enable_moe_block"]:
        yield stacked("router_norm", tensors.take("ffn_gate_inp.scale"))
        yield stacked("expert_scales", tensors.take("ffn_down_exps.scale"))
    if size := config["hidden_size_per_layer_input"]:
        outer = Tensors(tensors.file, tensors.left, "")
        table = outer.info(_TABLE)
        if table.shape[1] != num_layers * size:
            raise misshapen(table, f"rows of {num_layers * size}")
        yield columns_of("token_embedding", table, index * size, size)
        projections = outer.take("per_layer_model_proj.weight").cut(*[size] * num_layers)
        yield stacked("token_projection", projections[index])
        yield stacked("token_norm", outer.take("per_layer_proj_norm.weight"))


def _read_gemma(file: ModelFile, architecture: str, model_type: str, *, period: int) -> Config:
    fields, config = file.fields, read_decoder(file, architecture, model_type)
    return config | {
        "hidden_activation": fields.text("hidden_activation", "gelu_pytorch_tanh"),
        "final_logit_softcapping": _read_cap(file, "final_logit_softcapping"),
        **read_layer_types(file, config["num_hidden_layers"], period),
    }


def _read_cap(file: ModelFile, key: str) -> float | None:
    return file.fields.number(key) if file.fields.raw.get(key) else None


def _ropes(file: ModelFile, config: Config) -> Config:
    near = {"rope_type": "default", "rope_theta": file.fields.number("rope.freq_base_swa", 10000)}
    return {"rope_parameters": {FULL: config["rope_parameters"], SLIDING: near}}


def _score_scale(config: Config, *, layers_of_27b: int) -> Config:
    """The file does not say, so tell the one size that differs by its layers, as llama.cpp does."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    of_27b = config["hidden_size"] // config["num_attention_heads"]
    return {"query_pre_attn_scalar": of_27b if is_27b else config["head_dim"]}


def _for_each_layer(file: ModelFile, key: str, count: int) -> list[int]:
    fields = file.fields
    if not isinstance(fields.raw.get(key), list):
        return [fields.count(key)] * count
    if len(values := fields.indices(key)) != count:
        raise fields.invalid(key, f"must have an entry for each of the {count} layers")
    return values
