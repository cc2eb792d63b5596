"""LoRA adapters and the base model share a batch, and each matches a model with it merged in."""

from __future__ import annotations

import json
from contextlib import ExitStack, closing
from pathlib import Path
from random import Random

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from bedplate import SamplingParams
from bedplate_testing.kit.checkpoints import PLAIN
from bedplate_testing.kit.checks.generation import require_reference_logprobs
from bedplate_testing.kit.lab import Lab
from bedplate_testing.kit.oracle import Oracle
from bedplate_testing.kit.script import random_tokens
from bedplate_testing.kit.tolerance import tolerance_for
from bedplate_testing.kit.verdict import CheckError, expecting

# Each adapter's rank, and the ends of the names of the modules that it changes.
_ADAPTERS = {
    "all": (8, ("_proj", "lm_head", "embed_tokens")),
    "values": (3, ("v_proj", "up_proj")),
    "outputs": (5, ("o_proj", "down_proj")),
}


def check_adapters(lab: Lab) -> None:
    if "adapters" not in lab.features:
        lab.notes.append("Not tried: it is not declared")
        return
    folder = lab.new_path()
    folder.mkdir()
    base = _write_base(lab.checkpoint(PLAIN), folder / "base", lab.configure().dtype)
    for seed, name in enumerate(_ADAPTERS):
        _write_adapter(base, folder / name, seed, *_ADAPTERS[name])
    adapters = {name: folder / name for name in _ADAPTERS}
    with expecting("An engine starts with three adapters and two slots."):
        rig = lab.start(
            str(base), adapters=adapters, max_adapters=2, max_adapter_rank=8, quantization=None
        )
    engine, bound = rig.engine, tolerance_for(rig.config).logits
    compiles = engine.stats().counters.get("compiles")
    prompt = random_tokens(Random(0), rig.config, rig.config.settings.block_size + 5)
    names = [*_ADAPTERS, None]
    params = [
        SamplingParams(max_tokens=4, ignore_eos=True, seed=0, logprobs=128, adapter=name)
        for name in names
    ]
    with ExitStack() as stack:
        merged = [folder / name / "merged" if name else base for name in names]
        oracles = [stack.enter_context(closing(Oracle(each))) for each in merged]
        for turn in "first", "second":  # The second finds the prompt cached, for each adapter.
            outputs = engine.generate([prompt] * len(names), params)
            for used, oracle, output in zip(names, oracles, outputs, strict=True):
                what = f"the adapter {used!r}" if used else "no adapter"
                expected = f"In a mixed batch, the {turn} time, the logits with {what} are right"
                require_reference_logprobs(oracle, output, bound, expected)
    now = engine.stats().counters.get("compiles")
    if now != compiles and not rig.config.settings.enforce_eager:
        raise CheckError(
            "No adapter compiles anything.", f"The count rose from {compiles} to {now}."
        )
    lab.notes.append("Three adapters and the base model, through two slots")


def _write_base(source: Path, folder: Path, dtype: str) -> Path:
    """Copy a model as one of this dtype, since one that is narrowed to float16 takes no adapter."""
    folder.mkdir()
    config = json.loads((source / "config.json").read_bytes()) | {"dtype": dtype}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    (folder / "model.safetensors").write_bytes((source / "model.safetensors").read_bytes())
    return folder


def _write_adapter(base: Path, folder: Path, seed: int, rank: int, ends: tuple[str, ...]) -> None:
    """Write it as peft would, and within it the model that merging it gives."""
    random = np.random.default_rng(seed)
    pairs: dict[str, NDArray[np.float32]] = {}
    weights = load_file(base / "model.safetensors")
    for name, weight in weights.items():
        if not (module := name.removesuffix(".weight")).endswith(ends):
            continue
        is_table = module.endswith("embed_tokens")
        outputs, inputs = weight.T.shape if is_table else weight.shape
        down = random.normal(0, rank**-0.5, (rank, inputs)).astype(np.float32)
        up = random.normal(0, weight.std() / 4, (outputs, rank)).astype(np.float32)
        part = "lora_embedding_{}" if is_table else "lora_{}.weight"
        pairs |= {
            f"base_model.model.{module}.{part.format(x)}": y for x, y in (("A", down), ("B", up))
        }
        weights[name] = weight + 2 * ((up @ down).T if is_table else up @ down)
    folder.mkdir()
    save_file(pairs, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
    (folder / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
    save_file(weights, _write_base(base, folder / "merged", "float32") / "model.safetensors")
