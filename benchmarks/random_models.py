"""Models with random weights, for timing families and sizes that are not at hand."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.models import SMALL
from benchmarks.peers import llama_cpp
from benchmarks.peers.store import STORE, cached, checkpoint, run

VOCAB_SIZE = 49152
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 1024,
    "tie_word_embeddings": True,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DENSE = {"num_hidden_layers": 18, "intermediate_size": 3584}
_GEMMA = _DENSE | {"num_attention_heads": 4, "num_key_value_heads": 2}
_DELTA = {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
_EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 256}
_UNTIED = {"tie_word_embeddings": False}  # llama.cpp needs a head for these.
SHAPES: Mapping[str, Mapping[str, Any]] = {
    "qwen3_5_text": _DELTA | {"num_hidden_layers": 12, "intermediate_size": 3584},
    "qwen3_moe": _EXPERTS | {"num_hidden_layers": 9, "num_experts": 32},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma4_text": _GEMMA
    | {
        "num_hidden_layers": 12,
        "num_kv_shared_layers": 6,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "hidden_size_per_layer_input": 128,
    },
    "phi3": _DENSE,
    "gpt_oss": _UNTIED
    | {"num_hidden_layers": 8, "num_local_experts": 16, "intermediate_size": 512},
    "ministral3": _DENSE | {"num_attention_heads": 8, "num_key_value_heads": 2},
    "mixtral": {"num_hidden_layers": 8, "intermediate_size": 1280},
    "qwen3_5_moe_text": _DELTA
    | _EXPERTS
    | {"num_hidden_layers": 8, "num_experts": 32, "shared_expert_intermediate_size": 256},
    "glm4_moe": _EXPERTS
    | {"num_hidden_layers": 10, "intermediate_size": 3584, "n_routed_experts": 32, "head_dim": 64},
    "smollm3": _DENSE,
    "lfm2": {"num_hidden_layers": 16, "intermediate_size": 5376, "full_attn_idxs": [2, 5, 8, 11]},
}
"""A model of each family, with about 300M parameters in the published proportions."""

QWEN3_4B, QWEN3_30B = "Qwen3-4B-shape", "Qwen3-30B-A3B-shape"
_QWEN3 = {"num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 40960}
CUT_SHAPES: Mapping[str, Mapping[str, Any]] = {
    QWEN3_4B: _QWEN3
    | {
        "model_type": "qwen3",
        "num_hidden_layers": 6,
        "vocab_size": 151936,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_key_value_heads": 8,
    },
    # With its own vocabulary, the head would be most of a step through so few layers.
    QWEN3_30B: _QWEN3
    | {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 2,
        "hidden_size": 2048,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}
"""Published models' layers, as many as four engines can hold at once and time within the hour."""


def random_model(family: str) -> Path:
    """Return the folder of the model in bfloat16, which has SmolLM2's tokenizer."""
    shape = {"model_type": family, **SHAPES[family]}
    return cached(STORE / "random" / f"{family}-model", partial(_write, shape))


def cut_model(name: str) -> Path:
    """Return the same for one of `CUT_SHAPES`."""
    return cached(STORE / "random" / name, partial(_write, CUT_SHAPES[name]))


def random_gguf(family: str) -> Path:
    def convert(target: Path) -> None:
        source = llama_cpp.source() / "vendor" / "llama.cpp"
        # From a family's own name, llama.cpp would expect that family's special tokens.
        options = ["--outtype", "f16", "--outfile", str(target), "--model-name", "random"]
        options += ["--no-mtp"] if family.startswith(("qwen3_5", "glm4")) else []
        script = Path(__file__).with_name("peers") / "convert_random.py"
        run(sys.executable, "-P", script, source, random_model(family), *options)

    return cached(STORE / "random" / f"{family}.gguf", convert)


def _write(shape: Mapping[str, Any], folder: Path) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**{**_COMMON, **shape})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(checkpoint(SMALL) / name, folder / name)
