"""The product of a `W8A8SC` matrix.

The vendor's compression is not published, so this has one of its own. It cannot run a real
checkpoint, and shows only that a weight arrives whole, with the right tensors beside it.
"""

from __future__ import annotations

import zlib

import torch
from torch import Tensor

from bedplate_ascend.simulator.chip import active_chip
from bedplate_ascend.simulator.operands import expect
from bedplate_ascend.simulator.quantization import multiply_integers
from bedplate_testing.simulation import define_kernel, require


def compress(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the flat weight and the index for an int8 host matrix of `[outputs, inputs]`."""
    flat = torch.frombuffer(bytearray(zlib.compress(weight.numpy().tobytes())), dtype=torch.int8)
    return flat, _index_of(flat, *weight.shape)


def npu_matmul_compress_dequant(
    x1: Tensor, x2: Tensor, compress_index: Tensor, bias: Tensor, scale: Tensor
) -> Tensor:
    require(active_chip().is_310p, "Only a 310P has npu_matmul_compress_dequant.")
    expect("x1", x1, torch.int8, [None, None])
    expect("x2", x2, torch.int8, [None])
    expect("scale", scale, torch.uint64, [1, None])
    expect("bias", bias, torch.int32, scale.shape)
    expect("compress_index", compress_index, torch.int8, [_index_size(scale.shape[1], x1.shape[1])])
    out = x1.new_empty((len(x1), scale.shape[1]), dtype=torch.float16)
    _launch(x1, x2, compress_index, bias, scale, out)
    return out


def _index_size(outputs: int, inputs: int) -> int:
    return 8 * -(-inputs // 256) * -(-outputs // 128)


def _index_of(flat: Tensor, outputs: int, inputs: int) -> Tensor:
    """It depends on the weight, so that another matrix's index is noticed."""
    return flat[-4:].repeat(_index_size(outputs, inputs) // 4)


def _compressed_product(
    x: Tensor, flat: Tensor, index: Tensor, bias: Tensor, scale: Tensor, out: Tensor
) -> None:
    shape = out.shape[1], x.shape[1]
    require(index.equal(_index_of(flat, *shape)), "The index is not this weight's.")
    try:
        data = bytearray(zlib.decompress(flat.numpy().tobytes()))
    except zlib.error:
        raise NotImplementedError("The stand-in cannot decode the vendor's compression.") from None
    weight = torch.frombuffer(data, dtype=torch.int8).view(shape)
    multiply_integers(x, weight.T, scale[0].view(torch.int64), None, bias[0], out)


_launch = define_kernel("npu", _compressed_product, writes=["out"])
