"""Writes checkpoints as ModelSlim and vllm-ascend do, and says what they should compute."""

import json
import re
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from bedplate_ascend.simulator.compression import compress
from support.checkpoints import no_progress_bars

DESCRIPTION, WEIGHTS = "quant_model_description.json", "quant_model_weights.safetensors"
TOKENS = [(37 * i + i * i) % 297 + 3 for i in range(60)]


def mixed(name):
    """Static attention, a dynamic MLP, and the first layer's last matrix in floats."""
    if "self_attn" in name:
        return "W8A8"
    return "FLOAT" if name.endswith("layers.0.mlp.down_proj") else "W8A8_DYNAMIC"


def export(source, target, kind, *, norm_biases=False, float_biases=True, tokens=TOKENS):
    """Write `target`, and return the float32 logits of the values that it stands for.

    `kind` is a type, or gives each matrix's by its name.
    """
    tensors = load_file(Path(source, "model.safetensors"))
    generator = torch.Generator().manual_seed(1)
    shifts = {
        name.replace(".weight", ".bias"): (0.3 * torch.randn(x.shape, generator=generator)).to(x)
        for name, x in tensors.items()
        if norm_biases and name.endswith("norm.weight")
    }
    ranges = _run(source, shifts, tokens)[1]
    stored, values, types = tensors | shifts, dict(tensors), {}
    for name, weight in tensors.items():
        stem = name.removesuffix(".weight")
        own = kind(stem) if callable(kind) else kind
        types[name] = own if name.endswith("_proj.weight") else "FLOAT"
        if types[name] == "FLOAT":
            continue
        scale = weight.float().abs().amax(1) / 127
        codes = (weight.float() / scale[:, None]).round().to(torch.int8)
        values[name], parts = codes * scale[:, None], {"weight": codes}
        if own in ("W8A8_DYNAMIC", "W8A8_MIX"):
            parts |= {"weight_scale": scale[:, None], "weight_offset": 0 * scale[:, None]}
        if own != "W8A8_DYNAMIC":
            bias = tensors.get(f"{stem}.bias", 0)
            parts |= _static(codes, scale, bias, *ranges[stem], weight.dtype)
            if not float_biases:
                stored.pop(f"{stem}.bias", None)
        stored |= {f"{stem}.{suffix}": x for suffix, x in parts.items()}
    _copy_texts(source, target)
    save_file({name: x.contiguous() for name, x in stored.items()}, Path(target, WEIGHTS))
    named = next((x for x in types.values() if x != "FLOAT"), "FLOAT")
    description = {"model_quant_type": named, "version": "1.0.0", "metadata": {}, **types}
    description["optional"] = {"quarot": {"rotation_map": {"global_rotation": "folded in"}}}
    Path(target, DESCRIPTION).write_text(json.dumps(description))
    plain = _copy_texts(source, Path(f"{target}-plain"))
    save_file({name: x.float() for name, x in values.items()}, plain / "model.safetensors")
    return _run(plain, shifts, tokens)[0]


def _static(codes, scale, bias, low, high, dtype):
    input_scale = ((high - low) / 255).to(dtype).float()
    offset = (-128 - low / input_scale).round().clamp(-128, 127)
    deq_scale = input_scale * scale
    return {
        "input_scale": input_scale.to(dtype).reshape(1),
        "input_offset": offset.reshape(1),
        "deq_scale": deq_scale if dtype == torch.bfloat16 else deq_scale.view(torch.int32).long(),
        "quant_bias": (bias / deq_scale - offset * codes.sum(1)).round().int(),
    }


def _run(folder, shifts, tokens):
    """Return transformers' logits, and the range of each matrix's inputs."""
    with no_progress_bars():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ranges = {}
    for name, module in model.named_modules():
        if (shift := shifts.get(f"{name}.bias")) is not None:
            module.register_forward_hook(lambda _, x, y, shift=shift: y + shift)
        elif name.endswith("_proj"):
            module.register_forward_pre_hook(
                lambda _, x, name=name: ranges.update({name: x[0].aminmax()})
            )
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0], ranges


def _copy_texts(source, target):
    ignore = shutil.ignore_patterns("*.safetensors", "onnx", "runs")
    return Path(shutil.copytree(source, target, ignore=ignore, copy_function=shutil.copyfile))


def save_as_vllm_ascend(source, target, ranks):
    """Fuse and cut a static export, and write the shares and the type map."""
    tensors = load_file(Path(source, WEIGHTS))
    fused = {"q_proj": ("qkv_proj", "qkv"), "gate_proj": ("gate_up_proj", ("gate", "up"))}
    _copy_texts(source, target)
    for rank in range(ranks):
        share = {}
        for name, x in tensors.items():
            module, suffix = name.split(".")[-2:]
            if module in fused:
                parts = [tensors[name.replace(module, f"{n}_proj")] for n in fused[module][1]]
                is_scalar = suffix.startswith("input_")
                joined = x if is_scalar else torch.cat([y.chunk(ranks)[rank] for y in parts])
                share[name.replace(module, fused[module][0])] = joined
            elif module in ("o_proj", "down_proj"):
                share[name] = x.chunk(ranks, 1)[rank] if suffix == "weight" else x
            elif module in ("embed_tokens", "lm_head"):
                padded = torch.nn.functional.pad(x, (0, 0, 0, -len(x) % 64))
                share[name] = padded.chunk(ranks)[rank]
            elif not module.endswith("_proj"):
                share[name] = x
        share = {n: x.to(torch.int8) if n.endswith("offset") else x for n, x in share.items()}
        path = Path(target, f"model-rank-{rank}-part-0.safetensors")
        save_file({name: x.contiguous() for name, x in share.items()}, path)
    types = {n: "W8A8S" if re.search(r"_proj\.weight", n) else "FLOAT" for n in share}
    type_map = {"model_quant_type": "W8A8S", "version": "1.0.0", **types}
    Path(target, "parameters_type_map.json").write_text(json.dumps(type_map))
    return Path(target)


def run_compressor(folder, description):
    """Do what vllm-ascend's script does with saved shares, but with the stand-in's compression."""
    types = json.loads((folder / "parameters_type_map.json").read_text())
    assert types.pop("model_quant_type") == "W8A8S"
    del types["version"]
    for path in folder.glob("model-rank-*-part-0.safetensors"):
        tensors = {name: x.clone() for name, x in load_file(path).items()}
        assert tensors.keys() == types.keys()
        for name in [x for x in types if types[x] == "W8A8S" and x.endswith(".weight")]:
            assert (tensors[name].dtype, tensors[name].ndim) == (torch.int8, 2)
            stem = name.removesuffix("weight")
            tensors[name], tensors[f"{stem}index"] = compress(tensors[name])
            tensors[f"{stem}info"] = torch.zeros(5, dtype=torch.int64)
        save_file(tensors, path)
    (folder / DESCRIPTION).write_text(description.read_text().replace('"W8A8S"', '"W8A8SC"'))
    return folder
