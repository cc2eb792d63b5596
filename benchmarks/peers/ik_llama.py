"""ik_llama.cpp, compiled for this processor from a checkout, since no package registry has it."""

from __future__ import annotations

import hashlib
import os
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks.peers import llama_cpp
from benchmarks.peers.store import STORE, built, cached, cmake_build, converted, run

_PEER = "ik_llama.cpp"
_BINDING = Path(__file__).with_name("ik_binding.cpp")
# Attention is compiled for each type of cache, so those below 6 bits are left out.
_OPTIONS = ("-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=ON", "-DGGML_IQK_FA_ALL_QUANTS=OFF")
_UNUSED_PARTS = ("EXAMPLES", "SERVER", "TESTS")
_QUANTISE = """import ctypes, os, sys
sys.exit(ctypes.CDLL(sys.argv[1]).quantise_to_q8_k_r8(*map(os.fsencode, sys.argv[2:])))"""


@cache
def _digest(source: Path) -> str:
    """Return a digest of the library's sources, which changes when the checkout is updated."""
    paths = (path for part in ("ggml", "include", "src") for path in (source / part).rglob("*"))
    files = sorted(path for path in paths if path.suffix in (".c", ".cpp", ".h"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


@dataclass(frozen=True)
class IkLlama:
    source: Path
    avx2_only: bool = False

    def library(self) -> Path:
        """Return `ik_binding.cpp` as a shared library."""
        build = self._build()

        def link() -> None:
            includes = (f"-I{self.source / part}" for part in ("include", "ggml/include"))
            run(
                *(os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-shared", "-fPIC", *includes),
                *(_BINDING, build / "src" / "libllama.so", f"-Wl,-rpath,{build / 'src'}"),
                *("-o", build / "binding" / "binding.so"),
            )

        return built(build / "binding", _BINDING.read_text(), link) / "binding.so"

    def _build(self) -> Path:
        folder = STORE / _PEER / ("build-avx2" if self.avx2_only else "build")
        options = [*_OPTIONS, *(f"-DLLAMA_BUILD_{part}=OFF" for part in _UNUSED_PARTS)]
        options += llama_cpp.AVX2_ONLY if self.avx2_only else ["-DGGML_NATIVE=ON"]
        return cmake_build(self.source, _digest(self.source), folder, ["llama"], options)

    def gguf(self, model: str, weights: str) -> Path:
        """Return the model in one of llama.cpp's types, or in `Q8_K_R8`."""
        if weights != "Q8_K_R8":
            return llama_cpp.gguf(model, weights)

        def quantise(target: Path) -> None:
            # In a process of its own, since it prints a line for every tensor.
            source = llama_cpp.gguf(model, "bf16")
            run(sys.executable, "-c", _QUANTISE, self.library(), source, target)

        return cached(converted(_PEER, model, f"{weights}.gguf"), quantise)
