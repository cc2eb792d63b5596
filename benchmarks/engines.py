"""Who competes at each width of weights, and which of their settings are worth trying."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

from benchmarks.contenders.process import Launch
from benchmarks.models import QUANTIZATIONS
from benchmarks.peers import avx2_only, llama_cpp, openvino, transformers
from benchmarks.peers.ik_llama import IkLlama
from benchmarks.peers.store import checkpoint

Settings: TypeAlias = dict[str, Any]

OURS = "Bedplate"
OURS_WITH_INT8_CACHE = f"{OURS}, int8 cache"
IK_LLAMA = "ik_llama.cpp"

_CONTENDERS = "benchmarks.contenders.with_"
GGUF_TYPES = {16: ["f16", "bf16"], 8: ["Q8_0"], 4: ["Q4_0", "Q4_K_M", "IQ4_XS"]}
_IK_TYPES = GGUF_TYPES | {8: ["Q8_K_R8", "Q8_0"]}
_OPENVINO_TYPES = {16: "fp16", 8: "int8", 4: "int4"}


@dataclass(frozen=True)
class Entrant:
    """One engine at one width."""

    name: str
    launch: Callable[[str, Settings], Launch]
    """Takes a model. It installs the engine and converts the model if they are missing."""
    choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The values to try for each setting, the likeliest first."""
    long_choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Those that are worth trying only with a long context."""

    @property
    def first_choices(self) -> Settings:
        return {name: values[0] for name, values in self.choices.items()}


def is_ours(engine: str) -> bool:
    return engine.startswith(OURS)


def launch_bedplate(
    model: str, width: int, threads: int | None, kernels: str | None, **settings: Any
) -> Launch:
    fixed = {"model": str(checkpoint(model)), "threads": threads, "kernels": kernels}
    return Launch(
        f"{_CONTENDERS}bedplate", {**fixed, "quantization": QUANTIZATIONS[width], **settings}
    )


def launch_gguf(path: Path, threads: int, kernels: str | None) -> Launch:
    keywords = {"model": str(path), "threads": threads, "kernels": kernels}
    return Launch(f"{_CONTENDERS}bedplate", keywords)


def launch_transformers(model: str, threads: int, dtype: str) -> Launch:
    keywords = {"model": str(checkpoint(model)), "threads": threads, "dtype": dtype}
    return Launch(f"{_CONTENDERS}transformers", keywords, transformers.python())


def entrants(
    width: int, threads: int, kernels: str | None, ik_source: Path | None, is_avx2_only: bool
) -> Sequence[Entrant]:
    """Return the field, ours first. `ik_source` is a checkout of ik_llama.cpp."""

    def ours(name: str, **fixed: str) -> Entrant:
        return Entrant(
            name, lambda model, _: launch_bedplate(model, width, threads, kernels, **fixed)
        )

    found = [ours(OURS), ours(OURS_WITH_INT8_CACHE, kv_cache_dtype="int8")]
    if ik_source:
        found.append(_ik_llama(width, threads, IkLlama(ik_source, is_avx2_only)))
    found.append(llama_cpp_entrant(GGUF_TYPES[width], threads, is_avx2_only))
    found.append(_openvino(width, threads))
    return [_held_to_avx2(entrant) for entrant in found] if is_avx2_only else found


def _held_to_avx2(entrant: Entrant) -> Entrant:
    def launch(model: str, settings: Settings) -> Launch:
        usual = entrant.launch(model, settings)
        return replace(usual, variables={**usual.variables, **avx2_only.variables()})

    return replace(entrant, launch=launch)


def llama_cpp_entrant(types: Sequence[str], threads: int, is_avx2_only: bool = False) -> Entrant:
    def launch(model: str, settings: Settings) -> Launch:
        keywords = {"threads": threads, **settings}
        keywords["model"] = str(llama_cpp.gguf(model, keywords.pop("weights")))
        library = llama_cpp.library(avx2_only=is_avx2_only)
        return Launch(f"{_CONTENDERS}llama_cpp", keywords, llama_cpp.python(), library)

    choices: dict[str, Sequence[Any]] = {
        "weights": types,
        "flash_attention": [True, False],
    }
    return Entrant("llama.cpp", launch, choices, {"cache": ["f16", "q8_0"]})


def _ik_llama(width: int, threads: int, peer: IkLlama) -> Entrant:
    def launch(model: str, settings: Settings) -> Launch:
        keywords = {"binding": str(peer.library()), "threads": threads, **settings}
        keywords["model"] = str(peer.gguf(model, keywords.pop("weights")))
        return Launch(f"{_CONTENDERS}ik_llama", keywords)

    choices: dict[str, Sequence[Any]] = {
        "weights": _IK_TYPES[width],
        "cache": ["f16", "bf16", "q8_0"],
    }
    return Entrant(IK_LLAMA, launch, choices)


def _openvino(width: int, threads: int) -> Entrant:
    def launch(model: str, settings: Settings) -> Launch:
        folder = openvino.exported(model, _OPENVINO_TYPES[width])
        keywords = {"model": str(folder), "threads": threads, **settings}
        return Launch(f"{_CONTENDERS}openvino", keywords, openvino.python())

    choices: dict[str, Sequence[Any]] = {
        "step_tokens": [256, None],
        "kv_cache_precision": [None, "f16"],
    }
    if width < 16:
        # The largest number gives a whole token one scale.
        choices["dynamic_quantization_group_size"] = ["128", None, str(2**64 - 1)]
    return Entrant("OpenVINO", launch, choices)
