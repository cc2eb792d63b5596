"""Makes quantised checkpoints from plain ones, and plain copies with the same values.

Nothing here uses Bedplate. compressed-tensors and transformers pack and unpack their own formats.
AWQ and GPTQ are packed here, bit by bit, and `test_quantized_tools.py` holds that to their tools.
"""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

_LAYER = re.compile(r"(.*(_proj(_[a-z_]+)?|\.c_attn|\.c_fc)\.)weight")


@dataclass(frozen=True)
class Packer:
    config: dict
    pack: Callable
    """Takes a layer's name and its float32 matrix. Returns its tensors by suffix, and their
    values in float32, or None to leave the layer plain."""


_PLAIN = Packer({}, lambda name, weight: None)


def quantize_checkpoint(source, target, scheme, *, plain=None):
    """Save `source` in `target`, in one of `SCHEMES` or with a `Packer`, and return that folder.

    `plain` is a second folder, which gets the same values in float32 for transformers to run.
    """
    packer = SCHEMES[scheme] if isinstance(scheme, str) else scheme
    source = Path(source)
    config = json.loads((source / "config.json").read_text())
    packed, decoded = {}, {}
    for path in sorted(source.glob("*.safetensors")):
        for name, tensor in load_file(path).items():
            layer = _LAYER.fullmatch(name) if tensor.ndim == 2 else None
            turn = torch.t if config["model_type"] == "gpt2" else torch.clone
            if layer and (result := packer.pack(name, turn(tensor.float()).contiguous())):
                packed |= {layer[1] + suffix: part for suffix, part in result[0].items()}
                decoded[name] = turn(result[1])
            else:
                packed[name], decoded[name] = tensor, tensor.float()
    if plain:
        _save(source, plain, decoded, config | {"dtype": "float32"})
    return _save(source, target, packed, config | {"quantization_config": packer.config})


def _save(source, target, tensors, config):
    weights = shutil.ignore_patterns("*.safetensors*", "onnx", "runs")
    shutil.copytree(
        source, target, ignore=weights, copy_function=shutil.copyfile, dirs_exist_ok=True
    )
    target = Path(target)
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})
    (target / "config.json").write_text(json.dumps(config))
    return target


def _ranges(weight, rows, columns):
    """Return the least and greatest value in each cell. The last cells may be short."""
    padding = (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows)
    cells = torch.nn.functional.pad(weight, padding).unflatten(1, (-1, columns))
    cells = cells.unflatten(0, (-1, rows))
    return cells.amin((1, 3)), cells.amax((1, 3))


def _shuffle(count):
    return torch.randperm(count, generator=torch.Generator().manual_seed(count))


def compressed(form, *, reordered=False, **weights):
    """compressed-tensors, by its own compressors."""
    args = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=args, format=form)
    compressor = BaseCompressor.get_value_from_registry(form)
    group = scheme.model_dump(mode="json")

    def pack(name, weight):
        inputs = weight.shape[1]
        if inputs % (args.group_size or 1) or (form == "pack-quantized" and inputs % 16):
            return None
        cell = {"tensor": weight.shape, "channel": (1, inputs), "group": (1, args.group_size)}
        low, high = _ranges(weight, *cell.get(args.strategy, args.block_structure))
        if args.strategy == "tensor":
            low, high = low[0], high[0]
        scale, zero = calculate_qparams(low.bfloat16(), high.bfloat16(), args)
        state = {"weight": weight, "weight_scale": scale.float(), "weight_zero_point": zero}
        parts = compressor.compress(state, scheme)
        values = compressor.decompress(parts, scheme)["weight"].float()
        if parts["weight_scale"].is_floating_point():
            parts["weight_scale"] = scale
        return parts, values

    def pack_reordered(name, weight):
        # The library no longer writes g_idx, so it gets the columns sorted by their groups.
        order = _shuffle(weight.shape[1])
        if not (result := pack(name, weight[:, order])):
            return None
        (parts, values), places = result, order.argsort()
        codes = unpack_from_int32(parts["weight_packed"], args.num_bits, weight.shape)
        parts["weight_packed"] = pack_to_int32(codes[:, places], args.num_bits)
        return parts | {"weight_g_idx": (places // args.group_size).int()}, values[:, places]

    if reordered:
        group["weights"]["actorder"] = "group"
    config = {
        "quant_method": "compressed-tensors",
        "format": form,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "quantization_status": "compressed",
        "sparsity_config": {},
        "transform_config": {},
    }
    return Packer(config, pack_reordered if reordered else pack)


def fp8_blocks(block, scale_fmt="float"):
    """FP8 by transformers' own code. It takes only whole blocks, so a short one is padded."""
    options = {"weight_block_size": block, "scale_fmt": scale_fmt}
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(**options))

    def pack(name, weight):
        outputs, inputs = weight.shape
        padded = torch.nn.functional.pad(weight, (0, -inputs % block[1], 0, -outputs % block[0]))
        codes, scales = Fp8Quantize(quantizer).convert({name: padded}).values()
        values = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
        parts = {"weight": codes[:outputs, :inputs], "weight_scale_inv": scales}
        return parts, values[:outputs, :inputs]

    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    return Packer(config | options, pack)


def fp8(strategy, **config):
    """FP8 as AutoFP8 and FBGEMM store it, which differs from compressed-tensors in the config."""
    inner = compressed("float-quantized", type="float", strategy=strategy)

    def pack(name, weight):
        parts, values = inner.pack(name, weight)
        scale = parts["weight_scale"].float()
        parts["weight_scale"] = scale.reshape(()) if strategy == "tensor" else scale
        return parts | {"input_scale": torch.tensor(0.1)}, values

    return Packer(config, pack)


def round_to_grid(weight, bits, g_idx, sym):
    """Return the codes, and each group's float16 scales and zero points, `[outputs, groups]`."""
    groups = [weight[:, g_idx == group] for group in range(int(g_idx.max()) + 1)]
    low = torch.stack([x.amin(1).clamp(max=0) for x in groups], dim=1)
    high = torch.stack([x.amax(1).clamp(min=0) for x in groups], dim=1)
    if sym:
        high = torch.maximum(high, -low)
        low = -high
    top = 2**bits - 1
    scales = ((high - low) / top).clamp(min=1e-4).half()
    zeros = (-low / scales).round().clamp(0, top)
    if sym:
        zeros.fill_(2 ** (bits - 1))
    codes = (weight / scales[:, g_idx] + zeros[:, g_idx]).round().clamp(0, top)
    return codes.long(), scales, zeros.long()


def pack_bits(codes, bits):
    """Write each row as one stream of bits, the lowest first, and cut that into int32."""
    stream = codes.numpy().astype(np.uint8)[..., None] >> np.arange(bits, dtype=np.uint8) & 1
    packed = np.packbits(stream.reshape(len(codes), -1), axis=1, bitorder="little")
    return torch.from_numpy(np.ascontiguousarray(packed).view("<i4"))


def gptq_tensors(codes, scales, zeros, g_idx, bits, form="gptq"):
    stored_zeros = zeros if form == "gptq_v2" else (zeros - 1) % 2**bits
    return {
        "qweight": pack_bits(codes, bits).T,
        "qzeros": pack_bits(stored_zeros.T, bits),
        "scales": scales.T,
        "g_idx": g_idx.int(),
    }


def awq_tensors(codes, scales, zeros):
    def pack(x):
        return pack_bits(x.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    return {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales.T}


def _values(codes, scales, zeros, g_idx):
    return (codes - zeros[:, g_idx]) * scales.float()[:, g_idx]


def gptq(bits, group_size, *, sym=True, desc_act=False, form="gptq"):
    def pack(name, weight):
        outputs, inputs = weight.shape
        if outputs * bits % 32 or inputs * bits % 32:
            return None
        places = _shuffle(inputs) if desc_act else torch.arange(inputs)
        g_idx = places // (inputs if group_size == -1 else group_size)
        grid = round_to_grid(weight, bits, g_idx, sym)
        return gptq_tensors(*grid, g_idx, bits, form), _values(*grid, g_idx)

    options = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return Packer({"quant_method": "gptq", "checkpoint_format": form} | options, pack)


def awq(group_size):
    def pack(name, weight):
        outputs, inputs = weight.shape
        if outputs % 8 or inputs % group_size:
            return None
        g_idx = torch.arange(inputs) // group_size
        grid = round_to_grid(weight, 4, g_idx, sym=False)
        return awq_tensors(*grid), _values(*grid, g_idx)

    options = {"bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    return Packer({"quant_method": "awq"} | options, pack)


def _by_layer(config, default, **others):
    """Pack the layers whose names hold one of these words in another way."""

    def pack(name, weight):
        return next((x for word, x in others.items() if word in name), default).pack(name, weight)

    return Packer(config, pack)


def only_in(packer, word):
    """Leave every layer plain whose name lacks this word."""
    return _by_layer(packer.config, _PLAIN, **{word: packer})


def _mixed(default, **others):
    groups = {"group_0": default.config["config_groups"]["group_0"]}
    for word, packer in others.items():
        groups[word] = packer.config["config_groups"]["group_0"] | {"targets": [f"re:.*{word}"]}
    config = default.config | {"format": "mixed-precision", "config_groups": groups}
    return _by_layer(config, default, **others)


def _dynamic(default, **others):
    keys = ("bits", "group_size", "desc_act")
    overrides = {f"+:.*{word}": {key: x.config[key] for key in keys} for word, x in others.items()}
    config = default.config | {"dynamic": overrides | {"-:.*o_proj": {}}}
    return _by_layer(config, default, o_proj=_PLAIN, **others)


def _packed(bits, **weights):
    return compressed("pack-quantized", num_bits=bits, **weights)


_MX = {"type": "float", "group_size": 32, "scale_dtype": torch.uint8}
SCHEMES = {
    "fp8-tensor": fp8("tensor", quant_method="fp8", activation_scheme="static"),
    "fp8-channel": fp8("channel", quant_method="fbgemm_fp8", activation_scale_ub=1200.0),
    "fp8-block": fp8_blocks([128, 128]),
    "fp8-small-block": fp8_blocks([24, 64]),
    "fp8-ue8m0": fp8_blocks([32, 32], "ue8m0"),
    "ct-w8a8": compressed("int-quantized", strategy="channel"),
    "ct-w8a8-asym": compressed("int-quantized", strategy="tensor", symmetric=False),
    "ct-w4a16": _packed(4, group_size=32),
    "ct-w4a16-asym": _packed(4, group_size=32, symmetric=False),
    "ct-w4a16-channel": _packed(4, strategy="channel", symmetric=False),
    "ct-w4a16-actorder": _packed(4, group_size=32, symmetric=False, reordered=True),
    "ct-w8a16": _packed(8, strategy="channel"),
    "ct-w8a16-asym": _packed(8, group_size=32, symmetric=False, actorder="weight"),
    "ct-w2a16": _packed(2, group_size=32, symmetric=False),
    "ct-fp8": compressed("float-quantized", type="float", strategy="channel"),
    "ct-fp8-tensor": compressed("naive-quantized", type="float", strategy="tensor"),
    "ct-fp8-block": compressed(
        "float-quantized", type="float", strategy="block", block_structure=[24, 64]
    ),
    "ct-mxfp4": compressed("mxfp4-pack-quantized", num_bits=4, **_MX),
    "ct-mxfp8": compressed("mxfp8-quantized", num_bits=8, **_MX),
    # The first two have the same ratio of words to scales, so only weight_shape tells them apart.
    "ct-mixed": _mixed(
        _packed(4, group_size=64),
        k_proj=_packed(8, group_size=32, symmetric=False),
        down_proj=compressed("float-quantized", type="float", strategy="channel"),
    ),
    "awq": awq(32),
    "gptq": gptq(4, 32),
    "gptq-asym": gptq(4, 64, sym=False),
    "gptq-desc-act": gptq(4, 64, sym=False, desc_act=True),
    "gptq-channel": gptq(4, -1, desc_act=True),
    "gptq-v2": gptq(4, 32, sym=False, form="gptq_v2"),
    "gptq-2": gptq(2, 32, sym=False, desc_act=True),
    "gptq-3": gptq(3, 32),
    "gptq-3-desc-act": gptq(3, 32, sym=False, desc_act=True),
    "gptq-8": gptq(8, 32, sym=False, desc_act=True),
    "gptq-dynamic": _dynamic(gptq(4, 32), k_proj=gptq(8, -1), up_proj=gptq(3, 64, desc_act=True)),
}
