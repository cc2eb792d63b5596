"""The checkpoints that are measured, and the text that they are measured on."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from benchmarks.peers.store import checkpoint

SMALL, MEDIUM, LARGE = (
    f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")
)

QUANTIZATIONS = {16: None, 8: "int8", 4: "int4"}
"""Bedplate's `quantization` for each width of weights, in bits."""

TEXT = Path(__file__).with_name("text.txt").read_text(encoding="utf-8")
"""A story and a technical note, written by a model for this benchmark, so in no training set."""


def short_name(model: str) -> str:
    return Path(model).name.removesuffix("-Instruct")


def config_of(model: str) -> dict[str, Any]:
    return dict(json.loads((checkpoint(model) / "config.json").read_text()))


def vocab_size(model: str) -> int:
    return int(config_of(model)["vocab_size"])


def text_tokens(model: str) -> list[int]:
    tokenizer = Tokenizer.from_file(str(checkpoint(model) / "tokenizer.json"))
    return list(tokenizer.encode(TEXT, add_special_tokens=False).ids)
