"""transformers, at the version that the tests compare with."""

from __future__ import annotations

from pathlib import Path

from benchmarks.peers.store import ROOT, environment, pinned


def python() -> Path:
    # llama.cpp's converter runs here too, to save a copy of torch, and it needs sentencepiece.
    # transformers needs the last two to read a GGUF file.
    transformers = pinned("transformers", ROOT / "constraints.txt")
    return environment(
        "transformers", pinned("torch"), transformers, "sentencepiece", "gguf", "accelerate"
    )
