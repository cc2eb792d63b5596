"""What each way of running in FP8 costs in accuracy, on the simulated Gaudi 2 and Gaudi 3."""

from __future__ import annotations

import argparse
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

from bedplate import Engine, SamplingParams
from benchmarks.models import SMALL, TEXT
from benchmarks.peers.store import checkpoint
from benchmarks.quality import mean_kl
from benchmarks.table import markdown_row, markdown_table

_TOKENS, _MEASURED_TEXTS = 256, 4
_LIMITS: Mapping[str, Any] = {"max_model_len": 512, "kv_cache_memory_bytes": "32MiB"}
_CARDS = ("gaudi2", "gaudi3")
_QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
_STATIC = {"mode": "QUANTIZE", "scale_method": "maxabs_hw"}
_BY_CHANNEL = {**_STATIC, "scale_method": "act_maxabs_hw_weights_pcs_maxabs_pow2"}
_DYNAMIC = {**_STATIC, "scale_method": "maxabs_pcs_pow2", "dynamic_quantization": True}


class Mode(NamedTuple):
    label: str
    recipe: Mapping[str, Any] | None = None
    settings: Mapping[str, Any] = {}
    options: Mapping[str, Any] = {}
    is_published: bool = False


_FP8_CACHE = {"kv_cache_dtype": "fp8"}
_MODES = (
    Mode("Measuring, in bfloat16", {"mode": "MEASURE"}),
    Mode("`maxabs_hw`", _STATIC),
    Mode("The same, with a static `fp8` cache", _STATIC, _FP8_CACHE),
    Mode("The same, with a dynamic one", _STATIC, _FP8_CACHE, {"hpu.dynamic_kv_scales": True}),
    Mode("`act_maxabs_hw_weights_pcs_maxabs_pow2`", _BY_CHANNEL),
    Mode("`unit_scale`", {**_STATIC, "scale_method": "unit_scale"}),
    Mode("`maxabs_pcs_pow2`, dynamic", _DYNAMIC),
    Mode("`--quantization fp8`", None, {"quantization": "fp8"}),
    Mode("An FP8 checkpoint, by channel", is_published=True),
)


def publish_in_fp8(source: Path, target: Path) -> Path:
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors", "onnx", "runs"))
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scales = tensors[f"{name}_scale"] = tensors[name].float().abs().amax(1, keepdim=True) / 448
        tensors[name] = (tensors[name] / scales).to(torch.float8_e4m3fn)
    save_file(tensors, target / "model.safetensors")
    config = json.loads((source / "config.json").read_bytes())
    config["quantization_config"] = {"quant_method": "fbgemm_fp8"}
    (target / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return target


def measure(card: str, folder: Path, published: Path, scratch: Path) -> Iterator[str]:
    """Yield each mode's KL divergence, on text that the measuring did not see."""
    token_ids = transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
    judged, *measured = torch.tensor(token_ids).split(_TOKENS)[: 1 + _MEASURED_TEXTS]  # type: ignore[no-untyped-call]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    wanted = model(judged[None]).logits[0].detach().numpy()
    for mode in _MODES:
        options = {"simulator.card": card, **mode.options}
        if mode.recipe:
            options["hpu.quant_config"] = path = scratch / "recipe.json"
            recipe = {**mode.recipe, "dump_stats_path": str(scratch / card)}
            path.write_text(json.dumps(recipe), encoding="utf-8")
        settings = {"max_num_seqs": 1, "simulate": True, "enforce_eager": True, **mode.settings}
        source = published if mode.is_published else folder
        with Engine(source, device="hpu", options=options, **_LIMITS, **settings) as engine:
            if mode is _MODES[0]:
                for each in measured:
                    engine.logits(each.tolist())
                shutil.copyfile(file := scratch / f"{card}_hooks_maxabs_0_1.json", scratch / "kept")
            found = engine.logits(judged.tolist()).numpy()
            [reply] = engine.chat([_QUESTION], SamplingParams(temperature=0, max_tokens=10))
        shutil.copyfile(scratch / "kept", file)
        kl = mean_kl(wanted, found)
        yield f"{kl:.2g}" + ("" if "Paris" in reply.text else f", and it answers {reply.text!r}")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    folder = checkpoint(SMALL)
    print(markdown_table(["Mode", "Simulated Gaudi 2", "Simulated Gaudi 3"], []), flush=True)
    with TemporaryDirectory() as scratch:
        published = publish_in_fp8(folder, Path(scratch, "fp8"))
        columns = [measure(card, folder, published, Path(scratch)) for card in _CARDS]
        for mode, *cells in zip(_MODES, *map(list, columns), strict=True):
            print(markdown_row([mode.label, *cells]), flush=True)


if __name__ == "__main__":
    main()
