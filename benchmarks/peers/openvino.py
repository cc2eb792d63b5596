"""OpenVINO GenAI, and optimum-intel to export models for it."""

from __future__ import annotations

import math
from pathlib import Path

from benchmarks.models import config_of
from benchmarks.peers.store import cached, checkpoint, converted, environment, pinned, run

_PEER = "openvino"


def python() -> Path:
    requirements = map(pinned, ("torch", "openvino-genai", "optimum-intel"))
    # Text needs no torchvision, and beside a torch built without CUDA it fails to import.
    return environment(_PEER, *requirements, without="torchvision")


def exported(model: str, weights: str) -> Path:
    """Return the folder of the model as `fp16`, `int8` or `int4`."""

    # Its default groups of 128 do not divide the rows of the smaller SmolLM2s.
    group = math.gcd(128, config_of(model)["hidden_size"])
    options = ("--group-size", str(group), "--ratio", "1.0") if weights == "int4" else ()

    def export(target: Path) -> None:
        run(
            *(python().with_name("optimum-cli"), "export", "openvino"),
            *("--model", checkpoint(model), "--task", "text-generation-with-past"),
            *("--weight-format", weights, *options, target),
        )

    return cached(converted(_PEER, model, f"{weights}-{group}" if options else weights), export)
