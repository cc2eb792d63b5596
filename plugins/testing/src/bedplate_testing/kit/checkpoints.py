"""Tiny seeded checkpoints, written without torch or the network."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

PLAIN = "Llama"
TWIN = "Llama with other weights"
ODD = "Llama of odd sizes"
WINDOWED = "Qwen3 with biases and a sliding window"
QWEN2 = "Qwen2 with a tied head"
SCALED = "Qwen3 with scaled RoPE"
WIDE = "Llama with heads of 256"
GPT2 = "GPT-2"

_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
MODELS: Mapping[str, Mapping[str, Any]] = {
    PLAIN: _LLAMA,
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
    QWEN2: {**_LLAMA, "architectures": ["Qwen2ForCausalLM"], "tie_word_embeddings": True},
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

# A tensor's name and shape, and the mean and the spread of its values.
_Recipe = tuple[str, tuple[int, ...], float, float]


def write_checkpoint(parent: Path, model: str, positions: int) -> Path:
    """Return the folder of `TWIN` or one of `MODELS`, writing it if need be."""
    folder = parent / f"model-{[*MODELS, TWIN].index(model)}-{positions}"
    if not (folder / "config.json").exists():
        shape = MODELS[PLAIN if model == TWIN else model]
        config = {**shape, "max_position_embeddings": positions, "dtype": "bfloat16"}
        random = np.random.default_rng(int(model == TWIN))
        tensors = {
            name: _exact_in_16_bits(random.normal(mean, spread, shape))
            for name, shape, mean, spread in (_gpt2 if model == GPT2 else _llama)(config)
        }
        folder.mkdir(exist_ok=True)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder


def _exact_in_16_bits(values: NDArray[np.float64]) -> NDArray[np.float32]:
    """Cut to bfloat16's digits, so that one float32 reference serves every dtype."""
    return (values.astype(np.float32).view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)


def _llama(config: Mapping[str, Any]) -> Iterator[_Recipe]:
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    query, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    table = (config["vocab_size"], hidden)
    yield "model.embed_tokens.weight", table, 0, hidden**-0.5
    if not config.get("tie_word_embeddings"):
        yield "lm_head.weight", table, 0, hidden**-0.5
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if config["architectures"] == ["Qwen3ForCausalLM"]:
        norms |= {"self_attn.q_norm": head, "self_attn.k_norm": head}
    biased = "qkvo" if config.get("attention_bias") else ""
    if config["architectures"] == ["Qwen2ForCausalLM"]:
        biased = "qkv"
    linears = {
        "self_attn.q": (query, hidden),
        "self_attn.k": (kv, hidden),
        "self_attn.v": (kv, hidden),
        "self_attn.o": (hidden, query),
        "mlp.gate": (inner, hidden),
        "mlp.up": (inner, hidden),
        "mlp.down": (hidden, inner),
    }
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        for name, size in norms.items():
            yield f"{layer}.{name}.weight", (size,), 1, 0.2
        for name, (outputs, inputs) in linears.items():
            yield f"{layer}.{name}_proj.weight", (outputs, inputs), 0, inputs**-0.5
            if name.startswith("self_attn") and name[-1] in biased:
                yield f"{layer}.{name}_proj.bias", (outputs,), 0, 0.2
    yield "model.norm.weight", (hidden,), 1, 0.2


def _gpt2(config: Mapping[str, Any]) -> Iterator[_Recipe]:
    hidden = config["hidden_size"]
    yield "wte.weight", (config["vocab_size"], hidden), 0, hidden**-0.5
    yield "wpe.weight", (config["max_position_embeddings"], hidden), 0, hidden**-0.5
    norms = ["ln_f"]
    linears = {
        "attn.c_attn": (hidden, 3 * hidden),
        "attn.c_proj": (hidden, hidden),
        "mlp.c_fc": (hidden, 4 * hidden),
        "mlp.c_proj": (4 * hidden, hidden),
    }
    for index in range(config["num_hidden_layers"]):
        norms += [f"h.{index}.ln_1", f"h.{index}.ln_2"]
        for name, (inputs, outputs) in linears.items():
            yield f"h.{index}.{name}.weight", (inputs, outputs), 0, inputs**-0.5
            yield f"h.{index}.{name}.bias", (outputs,), 0, 0.2
    for name in norms:
        yield f"{name}.weight", (hidden,), 1, 0.2
        yield f"{name}.bias", (hidden,), 0, 0.2
