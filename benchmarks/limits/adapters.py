"""What LoRA adapters cost a batch: four of them in use, and slots that are empty."""

from __future__ import annotations

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from bedplate.builtin.commands.workloads import BATCH, format_spread
from benchmarks.limits.check import Check, Finding, Rig, ratios
from benchmarks.models import MEDIUM, vocab_size
from benchmarks.peers.store import checkpoint

_COUNT, _RANK = 4, 16


def _write_adapter(model: str, folder: Path) -> str:
    """Write a random adapter for every linear layer, and return its path."""
    random, pairs = np.random.default_rng(int(folder.name)), {}
    for path in Path(checkpoint(model)).glob("*.safetensors"):
        with safe_open(path, framework="numpy") as file:
            for name in (each for each in file.keys() if each.endswith("_proj.weight")):  # noqa: SIM118
                outputs, inputs = file.get_slice(name).get_shape()
                for side, shape in {"A": (_RANK, inputs), "B": (outputs, _RANK)}.items():
                    stored = name.replace(".weight", f".lora_{side}.weight")
                    pairs[stored] = random.normal(0, 0.01, shape).astype(np.float32)
    folder.mkdir()
    save_file(pairs, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "lora_alpha": _RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
    return str(folder)


def measure(rig: Rig, model: str, width: int) -> list[Finding]:
    with TemporaryDirectory() as scratch:
        paths = {str(n): _write_adapter(model, Path(scratch, str(n))) for n in range(_COUNT)}
        with rig.start(model, width) as plain, rig.start(model, width, adapters=paths) as slotted:
            rates: list[list[float]] = [[], [], []]
            turns = (plain, ()), (slotted, tuple(paths)), (slotted, ())
            for number in range(1 + rig.rounds):  # The first fills the slots.
                for own, (engine, names) in zip(rates, turns, strict=True):
                    engine.call("use_adapters", names)
                    own.append(BATCH.rate(engine.run(BATCH, vocab_size(model), seed=number)))
    base, in_use, idle = (each[1:] for each in rates)
    detail = f"the base has {format_spread(base)} tokens/s"
    return [
        Finding("Batch with four adapters / without", ratios(in_use, base), 0.85, False, detail),
        Finding("Batch with idle slots / without", ratios(idle, base), 0.95, False, detail),
    ]


CHECK = Check(measure, [MEDIUM], [16, 4])
