"""Finds each of a model's weights among a file's tensors, and undoes what the converter did to it.

GGUF's names are the same in every family, as Bedplate's canonical ones are, so most weights are a
tensor under another name.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from bedplate.plugin import QuantizedWeight
from bedplate.plugin.experimental import StoredTensor
from bedplate_formats.gguf import gemma
from bedplate_formats.gguf.decoder_config import HEAD, ROPE_TENSORS, Config
from bedplate_formats.gguf.model_file import ModelFile
from bedplate_formats.gguf.pieces import (
    Piece,
    Swap,
    computed,
    misshapen,
    stack,
    stacked,
    with_columns,
)
from bedplate_formats.gguf.tensors import SUFFIXES, Tensors

if TYPE_CHECKING:
    from torch import Tensor

# Each weight, and the tensors whose rows it has. Each of those has a weight and perhaps a bias.
_OUTER = {"final_norm": ["output_norm"], "embedding_norm": ["token_embd_norm"]}
_IN_LAYER = [
    ("attention_norm", ["attn_norm"]),
    ("attention_norm", ["attn_output_norm"]),
    ("q_norm", ["attn_q_norm"]),
    ("k_norm", ["attn_k_norm"]),
    ("q_down", ["attn_q_a"]),
    ("q_norm", ["attn_q_a_norm"]),
    ("latent_norm", ["attn_kv_a_norm"]),
    ("attention_output", ["attn_output"]),
    ("recurrent_input", ["ssm_in"]),
    ("recurrent_output", ["ssm_out"]),
    ("mlp_norm", ["ffn_norm"]),
    ("mlp_norm", ["post_attention_norm"]),
    ("mlp_norm", ["layer_output_norm"]),
    ("gate_up", ["ffn_gate", "ffn_up"]),
    ("gate_up", ["ffn_gate_shexp", "ffn_up_shexp"]),
    ("up", ["ffn_up"]),
    ("down", ["ffn_down"]),
    ("down", ["ffn_down_shexp"]),
    ("router", ["ffn_gate_inp"]),
    ("router", ["exp_probs_b"]),
]
# Where an architecture means something else by a name, or has one of its own. These come first.
_OWN = {
    "gemma2": gemma.WEIGHTS,
    "gemma3": gemma.WEIGHTS,
    "gemma4": gemma.WEIGHTS,
    "gpt-oss": [("sinks", ["attn_sinks"])],
    "phi3": [("gate_up", ["ffn_up"])],
    "lfm2": [
        ("recurrent_input", ["shortconv.in_proj"]),
        ("recurrent_output", ["shortconv.out_proj"]),
    ],
}
_STACKS = [
    ("experts_gate_up", ["ffn_gate_up_exps"]),
    ("experts_gate_up", ["ffn_gate_exps", "ffn_up_exps"]),
    ("experts_down", ["ffn_down_exps"]),
    ("key_up", ["attn_k_b"]),
    ("value_up", ["attn_v_b"]),
]
# The model's class reorders these itself, so it gets them under the names that transformers uses.
_LATENT_SOURCES = {
    "attn_q": "q_proj",
    "attn_q_b": "q_b_proj",
    "attn_kv_a_mqa": "kv_a_proj_with_mqa",
    "attn_kv_b": "kv_b_proj",
}
# llama.cpp rotates neighbouring features in these, so the converter interleaves each head's halves.
_INTERLEAVED = ("llama", "granite", "granitemoe", "granitehybrid", "mistral3", "smollm3")
_LAYER = re.compile(r"blk\.(\d{1,9})\.")


def list_weights(file: ModelFile, config: Config) -> list[StoredTensor]:
    """Return the weights. Any other tensor keeps its name, for the loader to refuse."""
    tensors = Tensors(file, dict(file.tensors), "")
    tensors.drop(*ROPE_TENSORS)
    found = list(_outer(tensors, config))
    num_layers = config["num_hidden_layers"]
    for index in range(num_layers):
        in_layer = _layer(Tensors(file, tensors.left, f"blk.{index}."), config, index)
        found += (
            replace(each, name=f"{'' if each.is_weight else 'model.'}layers.{index}.{each.name}")
            for each in in_layer
        )
    skipped = range(num_layers, file.fields.count("block_count"))
    for name, info in tensors.left.items():
        if not ((layer := _LAYER.match(name)) and int(layer[1]) in skipped):
            whole = stacked(name, Piece.whole(replace(info, shape=info.shape[-2:])))
            found.append(replace(whole, shape=info.shape))
    return found


def _outer(tensors: Tensors, config: Config) -> Iterator[StoredTensor]:
    if "pooling_mode" in config:
        tensors.drop(HEAD)
    is_tied = config["tie_word_embeddings"] and "pooling_mode" not in config
    yield from tensors.renamed("head" if is_tied else "embedding", ["token_embd"])
    if HEAD in tensors:
        yield stacked("head", tensors.take(HEAD))
    if tensors.file.architecture == "lfm2":  # Its final norm is named after the embedding.
        yield from tensors.renamed("final_norm", ["token_embd_norm"])
    for name, modules in _OUTER.items():
        yield from tensors.renamed(name, modules)
    for positions in tensors.renamed("position_embedding", ["position_embd"]):
        if "token_types.weight" not in tensors:
            yield positions
            continue
        # Every token has the first type. A lone type may have lost its axis.
        info = tensors.info("token_types.weight")
        if info.shape[-1] != positions.shape[-1]:
            raise misshapen(info, f"rows of {positions.shape[-1]}")
        types = stacked("", Piece.whole(replace(info, shape=(1, *info.shape)[-2:])))
        yield _kept_exact(
            computed(positions.name, positions.shape, lambda x, y: x + y[0], positions, types)
        )


def _kept_exact(table: StoredTensor) -> StoredTensor:
    def read() -> QuantizedWeight:
        values = table.read()
        assert not isinstance(values, QuantizedWeight)
        return QuantizedWeight([values])

    return replace(table, read=read)


def _layer(tensors: Tensors, config: Config, index: int) -> Iterator[StoredTensor]:
    architecture = tensors.file.architecture
    if architecture == "deepseek2":
        yield from _latent_attention(tensors)
    elif architecture == "gemma4":
        yield from gemma.layer_weights(tensors, config, index)
    elif "shortconv.conv.weight" in tensors:
        yield _taps(tensors, "shortconv.conv", tensors.take("shortconv.conv.weight"))
    elif "ssm_a" not in tensors:
        yield from _attention(tensors, config)
    elif "linear_num_value_heads" in config:
        yield from _delta_net(tensors, config)
    elif "mamba_n_heads" in config:
        yield from _mamba(tensors, config)
    if architecture == "qwen35moe":
        yield from _shared_expert(tensors, config)
    for name, modules in [*_OWN.get(architecture, ()), *_IN_LAYER]:
        yield from tensors.renamed(name, modules)
    for name, modules in _STACKS:
        if f"{modules[0]}.weight" in tensors:
            yield stack(name, *(tensors.info(f"{module}.weight") for module in modules))
        if f"{modules[0]}.bias" in tensors:
            yield _side_by_side(f"{name}_bias", *(tensors.take(f"{x}.bias") for x in modules))


def _side_by_side(name: str, *pieces: Piece) -> StoredTensor:
    """Return a matrix that has the columns of each of these, which are of one shape."""
    rows = stacked(name, *pieces)
    if len(rows.shape) != 2 or any(each.info.shape != pieces[0].info.shape for each in pieces):
        raise misshapen(pieces[-1].info, "a row of biases for each expert")
    count, size = pieces[0].info.shape
    shape = count, len(pieces) * size
    return computed(name, shape, lambda x: x.view(-1, count, size).transpose(0, 1), rows)


def _shared_expert(tensors: Tensors, config: Config) -> Iterator[StoredTensor]:
    """Qwen3.5's is a stack of one, with a router of its own."""
    size = config["hidden_size"]
    router = stacked("", tensors.vector("ffn_gate_inp_shexp.weight", size))
    yield computed("shared_router", (1, size), lambda x: x, router)
    for name, parts in ("shared_gate_up", ["gate", "up"]), ("shared_down", ["down"]):
        matrix = stacked(name, *(tensors.take(f"ffn_{part}_shexp.weight") for part in parts))
        yield replace(matrix, shape=(1, *matrix.shape))


def _attention(tensors: Tensors, config: Config) -> Iterator[StoredTensor]:
    architecture, heads = tensors.file.architecture, config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    size = config.get("head_dim", config["hidden_size"] // heads)
    has_gate = architecture in ("qwen35", "qwen35moe")
    sizes = {"attn_q": (1 + has_gate) * heads * size, "attn_k": kv_heads * size}
    for suffix, ours in SUFFIXES.items():
        if ours and "attn_q.bias" not in tensors and "attn_qkv.bias" not in tensors:
            continue
        query, key, value = tensors.split("attn_qkv", sizes | {"attn_v": kv_heads * size}, suffix)
        pieces = [query, key, value]
        if architecture in _INTERLEAVED:
            pieces[0] = query.swapped(Swap(heads, size // 2, 2, 1))
            pieces[1] = key.swapped(Swap(kv_heads, size // 2, 2, 1))
        elif has_gate:  # Each head's query is followed by its gate, but ours has the gates last.
            halves = query.cut(*[size] * (2 * heads))
            pieces = [*halves[::2], key, value, *halves[1::2]]
        yield stacked(f"qkv{ours}", *pieces)


def _latent_attention(tensors: Tensors) -> Iterator[StoredTensor]:
    if "attn_k_b.weight" in tensors and "attn_kv_b.weight" in tensors:
        tensors.info("attn_kv_b.weight")  # Some files have both forms.
    for module, source in _LATENT_SOURCES.items():
        for suffix in SUFFIXES:
            if module + suffix in tensors:
                tensor = stacked(f"self_attn.{source}{suffix}", tensors.take(module + suffix))
                yield replace(tensor, is_weight=False)


def _delta_net(tensors: Tensors, config: Config) -> Iterator[StoredTensor]:
    heads, groups = config["linear_num_value_heads"], config["linear_num_key_heads"]
    size, keys = config["linear_value_head_dim"], 2 * groups * config["linear_key_head_dim"]
    values = heads * size
    # The converter deals the value heads out to the groups in turn.
    by_head, by_value = Swap(1, heads // groups, groups, 1), Swap(1, heads // groups, groups, size)

    def regrouped(convolved: Piece) -> tuple[Piece, Piece]:
        queries_and_keys, rest = convolved.cut(keys, values)
        return queries_and_keys, rest.swapped(by_value)

    raw, gate = tensors.split("attn_qkv_gate", {"attn_qkv": keys + values, "attn_gate": values})
    strength, interval = tensors.split("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
    per_head = interval.swapped(by_head), strength.swapped(by_head)
    yield stacked("recurrent_input", gate.swapped(by_value), *regrouped(raw), *per_head)
    yield _taps(tensors, "ssm_conv1d", *regrouped(tensors.take("ssm_conv1d.weight")))
    yield _rates(*(tensors.vector(x, heads).swapped(by_head) for x in ("ssm_a", "ssm_dt.bias")))
    yield stacked("recurrent_norm", tensors.vector("ssm_norm.weight", size))
    output = tensors.take("ssm_out.weight")
    if output.info.shape[1:] != (values,):
        raise misshapen(output.info, f"rows of {values}")
    yield with_columns(stacked("recurrent_output", output), by_value.order, values)


def _mamba(tensors: Tensors, config: Config) -> Iterator[StoredTensor]:
    heads, inner = config["mamba_n_heads"], config["mamba_expand"] * config["hidden_size"]
    yield _taps(tensors, "ssm_conv1d", tensors.take("ssm_conv1d.weight"))
    yield _rates(*(tensors.vector(name, heads) for name in ("ssm_a", "ssm_dt.bias", "ssm_d")))
    yield stacked("recurrent_norm", tensors.vector("ssm_norm.weight", inner))


def _taps(tensors: Tensors, module: str, *pieces: Piece) -> StoredTensor:
    """Return the convolution as a row for each token, and then its bias."""
    parts = [stacked("", *pieces)]
    size, width = parts[0].shape[0], parts[0].shape[-1]
    if len(parts[0].shape) != 2:
        raise misshapen(pieces[0].info, "a matrix")
    if f"{module}.bias" in tensors:
        parts.append(stacked("", tensors.vector(f"{module}.bias", size)))

    def as_taps(weights: Tensor, bias: Tensor | float = 0) -> Tensor:
        taps = weights.new_empty(width + 1, size)
        taps[:width], taps[width] = weights.T, bias
        return taps

    return computed("taps", (width + 1, size), as_taps, *parts)


def _rates(*vectors: Piece) -> StoredTensor:
    """Return a row of each vector. The converter stores `-exp(A_log)` in place of the first."""
    heads = len(vectors[0].rows)

    def as_rates(stored: Tensor) -> Tensor:
        stored[:heads] = stored[:heads].neg().log()
        return stored

    return computed("rates", (len(vectors), heads), as_rates, stacked("", *vectors))
