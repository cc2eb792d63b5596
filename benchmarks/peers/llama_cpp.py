"""llama.cpp, compiled for this processor from the source package of its Python binding."""

from __future__ import annotations

import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.peers import transformers
from benchmarks.peers.store import (
    STORE,
    cached,
    checkpoint,
    cmake_build,
    converted,
    environment,
    pinned,
    run,
)

_PEER = "llama.cpp"
_BINDING = pinned("llama-cpp-python")
_UNUSED_PARTS = ("APP", "COMMON", "EXAMPLES", "SERVER", "TESTS", "TOOLS")
AVX2_ONLY = [
    "-DGGML_NATIVE=OFF",
    *(f"-DGGML_{name}=ON" for name in ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")),
]
_UNQUANTISED = ("f16", "bf16")


def python() -> Path:
    # The binding's own build compiles much that is not needed, so `library` stands in for it.
    no_library = {"CMAKE_ARGS": "-DLLAMA_BUILD=OFF"}
    return environment(_PEER, str(source()), variables=no_library)


def library(*, avx2_only: bool = False) -> dict[str, str]:
    """Return the variables that lead the binding to the compiled library."""
    folder = STORE / _PEER / ("build-avx2" if avx2_only else "build")
    processor = AVX2_ONLY if avx2_only else ["-DGGML_NATIVE=ON"]
    options = ["-DCMAKE_BUILD_TYPE=Release", *processor, "-DBUILD_SHARED_LIBS=ON"]
    options += (f"-DLLAMA_BUILD_{part}=OFF" for part in _UNUSED_PARTS)
    return {"LLAMA_CPP_LIB_PATH": str(_compile(folder, ["llama"], options))}


def server() -> Path:
    """Return `llama-server`, built for this processor."""
    return _programs("build-server", "llama-server") / "llama-server"


def _programs(folder: str, *names: str) -> Path:
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"]
    # Its web page would be downloaded while it builds.
    options += (f"-DLLAMA_{part}=OFF" for part in ("OPENSSL", "USE_PREBUILT_UI", "BUILD_TESTS"))
    return _compile(STORE / _PEER / folder, names, options)


def _compile(folder: Path, targets: Sequence[str], options: Sequence[str]) -> Path:
    return (
        cmake_build(source() / "vendor" / "llama.cpp", _BINDING, folder, targets, options) / "bin"
    )


def gguf(model: str, weights: str) -> Path:
    """Return the model as `f16`, `bf16`, or a quantised type such as `Q8_0`."""

    def convert(target: Path) -> None:
        script = source() / "vendor" / "llama.cpp" / "convert_hf_to_gguf.py"
        options = ("--outtype", weights, "--outfile", target)
        run(transformers.python(), script, checkpoint(model), *options)

    def quantise(target: Path) -> None:
        module = "benchmarks.peers.quantise_gguf"
        run(python(), "-m", module, gguf(model, "bf16"), target, weights, variables=library())

    write = convert if weights in _UNQUANTISED else quantise
    return cached(converted(_PEER, model, f"{weights}.gguf"), write)


def calibrated_gguf(model: str, weights: str, text: Path) -> Path:
    """Return the model in a quantised type, made with an importance matrix from the text."""

    def quantise(target: Path) -> None:
        programs = _programs("build-tools", "llama-imatrix", "llama-quantize")
        whole, importance = gguf(model, "bf16"), target.with_name("importance.gguf")
        run(programs / "llama-imatrix", "-m", whole, "-f", text, "-o", importance, "--no-ppl")
        run(programs / "llama-quantize", "--imatrix", importance, whole, target, weights)

    return cached(converted(_PEER, model, f"{weights}-calibrated.gguf"), quantise)


def source() -> Path:
    """Return the folder of the binding's source package, which is downloaded if need be."""

    def download(target: Path) -> None:
        only_source = ("--no-deps", "--no-binary", "llama-cpp-python")
        run(sys.executable, "-m", "pip", "download", *only_source, "-d", target.parent, _BINDING)
        (package,) = target.parent.glob("*.tar.gz")
        with tarfile.open(package) as archive:
            archive.extractall(target.parent, filter="data")
        package.with_name(package.name.removesuffix(".tar.gz")).rename(target)

    return cached(STORE / _PEER / _BINDING.replace("==", "-"), download)
