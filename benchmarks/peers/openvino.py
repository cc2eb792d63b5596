"""OpenVINO GenAI, and optimum-intel to export models for it."""

from __future__ import annotations

from pathlib import Path

from benchmarks.peers.store import cached, checkpoint, converted, environment, pinned, run

_PEER = "openvino"
# Its default groups of 128 do not divide the rows of SmolLM2's matrices.
_EXPORT_OPTIONS = {"int4": ("--group-size", "64", "--ratio", "1.0")}


def python() -> Path:
    requirements = map(pinned, ("torch", "openvino-genai", "optimum-intel"))
    # Text needs no torchvision, and beside a torch built without CUDA it fails to import.
    return environment(_PEER, *requirements, without="torchvision")


def exported(model: str, weights: str) -> Path:
    """Return the folder of the model as `fp16`, `int8` or `int4`."""

    def export(target: Path) -> None:
        run(
            *(python().with_name("optimum-cli"), "export", "openvino"),
            *("--model", checkpoint(model), "--task", "text-generation-with-past"),
            *("--weight-format", weights, *_EXPORT_OPTIONS.get(weights, ()), target),
        )

    return cached(converted(_PEER, model, weights), export)
