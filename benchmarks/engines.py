"""Who competes at each width of weights, and which of their settings are worth trying."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

from benchmarks.contenders.process import Launch
from benchmarks.models import QUANTIZATIONS
from benchmarks.peers import avx2_only, llama_cpp, openvino, transformers
from benchmarks.peers.store import checkpoint

Settings: TypeAlias = dict[str, Any]

OURS = "Bedplate"
IK_LLAMA = "ik_llama.cpp"

_CONTENDERS = "benchmarks.contenders.with_"
GGUF_TYPES = {16: ["f16", "bf16"], 8: ["Q8_0"], 4: ["Q4_0"]}
_OPENVINO_TYPES = {16: "fp16", 8: "int8", 4: "int4"}


@dataclass(frozen=True)
class Entrant:
    """One engine at one width."""

    name: str
    launch: Callable[[str, Settings], Launch]
    """Takes a model. It installs the engine and converts the model if they are missing."""
    choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The values to try for each setting, the likeliest first."""
    trial_share: float = 1
    """Shortens the trials of an engine that has a very slow choice."""
    gives_logits: bool = True

    @property
    def first_choices(self) -> Settings:
        return {name: values[0] for name, values in self.choices.items()}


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
    width: int, threads: int, kernels: str | None, ik_llama: Path | None, is_avx2_only: bool
) -> Sequence[Entrant]:
    """Return the field, ours first. `ik_llama` is that fork's `llama-batched-bench`."""
    ours = Entrant(OURS, lambda model, _: launch_bedplate(model, width, threads, kernels))
    found = [ours, llama_cpp_entrant(GGUF_TYPES[width], threads, is_avx2_only)]
    found.append(_openvino(width, threads))
    if width == 16:
        found.append(_transformers(threads))
    if ik_llama:
        found.append(_ik_llama(width, threads, ik_llama))
    return [_held_to_avx2(entrant) for entrant in found] if is_avx2_only else found


def _held_to_avx2(entrant: Entrant) -> Entrant:
    def launch(model: str, settings: Settings) -> Launch:
        usual = entrant.launch(model, settings)
        return replace(usual, variables={**usual.variables, **avx2_only.variables()})

    return replace(entrant, launch=launch)


def _with_gguf(model: str, threads: int, settings: Settings) -> Settings:
    rest = dict(settings)
    return {"model": str(llama_cpp.gguf(model, rest.pop("weights"))), "threads": threads, **rest}


def llama_cpp_entrant(types: Sequence[str], threads: int, is_avx2_only: bool = False) -> Entrant:
    def launch(model: str, settings: Settings) -> Launch:
        keywords = _with_gguf(model, threads, settings)
        library = llama_cpp.library(avx2_only=is_avx2_only)
        return Launch(f"{_CONTENDERS}llama_cpp", keywords, llama_cpp.python(), library)

    choices: dict[str, Sequence[Any]] = {
        "weights": types,
        "flash_attention": [True, False],
        "ubatch": [512, 128],
        "unified_cache": [False, True],
    }
    return Entrant("llama.cpp", launch, choices)


def _ik_llama(width: int, threads: int, program: Path) -> Entrant:
    def launch(model: str, settings: Settings) -> Launch:
        keywords = {"program": str(program), **_with_gguf(model, threads, settings)}
        return Launch(f"{_CONTENDERS}ik_llama", keywords)

    # The flag for flash attention differs between its versions; one that is refused is skipped.
    flags = ["-rtr", "-rtr -fa", "-rtr -fa off", "-rtr -ub 128", ""]
    choices = {"weights": GGUF_TYPES[width], "flags": flags}
    return Entrant(IK_LLAMA, launch, choices, gives_logits=False)


def _openvino(width: int, threads: int) -> Entrant:
    def launch(model: str, settings: Settings) -> Launch:
        folder = openvino.exported(model, _OPENVINO_TYPES[width])
        keywords = {"model": str(folder), "threads": threads, **settings}
        return Launch(f"{_CONTENDERS}openvino", keywords, openvino.python())

    choices: dict[str, Sequence[Any]] = {
        "step_tokens": [256, 4096, None],
        "kv_cache_precision": [None, "f16"],
    }
    if width < 16:
        choices["dynamic_quantization_group_size"] = [None, "64", "0"]
    return Entrant("OpenVINO", launch, choices)


def _transformers(threads: int) -> Entrant:
    return Entrant(
        "transformers",
        lambda model, settings: launch_transformers(model, threads, **settings),
        {"dtype": ["float32", "bfloat16"]},
        trial_share=0.25,
    )
