"""Has an engine that chooses its kernels as it starts see a processor with nothing beyond AVX2."""

from __future__ import annotations

import os
from pathlib import Path

from benchmarks.peers.store import STORE, built, run


def variables() -> dict[str, str]:
    source, library = Path(__file__).with_suffix(".c"), STORE / "avx2-only" / "avx2_only.so"

    def build() -> None:
        run(os.environ.get("CC", "cc"), "-O2", "-shared", "-fPIC", source, "-o", library)

    built(library.parent, source.read_text(), build)
    return {"LD_PRELOAD": str(library)}
