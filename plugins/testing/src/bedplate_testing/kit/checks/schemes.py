"""A device that takes quantised weights as they were published keeps their values."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from bedplate.plugin import Ops, Plane, QuantizedMatrix, QuantizedWeight, Weight, WeightSpec
from bedplate_testing.kit.lab import Lab
from bedplate_testing.kit.operands import Operands
from bedplate_testing.kit.spy import Parts
from bedplate_testing.kit.tolerance import COARSE, require_close, to_host
from bedplate_testing.kit.verdict import CheckError, expecting

_OUTPUTS, _BLOCKS, _BLOCK_SIZE = 48, 3, 128
_EXACT = 1e-6  # The factors may be multiplied in any order, in float32.
_WHERE = "Ops.adopt, and the ops that read what it returns"


def check_schemes(lab: Lab) -> None:
    if QuantizedWeight.SCHEME not in lab.capabilities.schemes:
        lab.notes.append("Not tried: the device declares no scheme")
        return
    rig = lab.start(enforce_eager=True, warm_up=False, runner=(), quantization=None)
    outcomes = rig.call(partial(_try_each, reference=lab.oracle().ops))
    if not any(outcomes.values()):
        raise CheckError("Some quantised weight is adopted.", "Each one was declined.", _WHERE)
    lab.notes += [f"Declined: {what}" for what, is_adopted in outcomes.items() if not is_adopted]


def _try_each(parts: Parts, reference: Ops) -> dict[str, bool]:
    operands = Operands(parts, reference)
    return {what: _try(operands, weight, f"A weight of {what}") for what, weight in _weights()}


def _try(operands: Operands, stored: QuantizedWeight, subject: str) -> bool:
    """Return whether the device adopted the weight."""
    ops, values = operands.parts.ops, stored.values().float().clone()
    spec = WeightSpec(name="layers.0.down", role="linear", shape=tuple(values.shape))
    portable = stored.to_portable()
    with expecting(f"{subject} is adopted or declined.", "Ops.adopt"):
        if (data := ops.adopt(spec, portable)) is None:
            return False
    for tensor in portable.tensors.values():
        tensor.zero_()  # The core unmaps a weight's file once `adopt` has returned.
    weight, x = Weight(spec=spec, data=data), operands.values(5, values.shape[1])
    with expecting(f"{subject} is unpacked, multiplied and exported.", _WHERE):
        unpacked = to_host(ops.unpack(weight))
        product = to_host(ops.linear(operands.upload(x), weight))
        exported = ops.export(weight)
        ops.drop(weight)
    require_close(unpacked, values, _EXACT, f"{subject} keeps its values", _WHERE)
    require_close(product, x @ values.T, COARSE.op, f"{subject} multiplies by them", _WHERE)
    if exported and exported.scheme == QuantizedWeight.SCHEME:
        again = QuantizedWeight.from_portable(exported, spec.shape).values().float()
        require_close(again, values, _EXACT, f"{subject} is exported with them", "Ops.export")
    return True


def _weights() -> Iterator[tuple[str, QuantizedWeight]]:
    generator = torch.Generator().manual_seed(0)

    def integers(count: int, low: int, high: int) -> Tensor:
        return torch.randint(low, high, (_OUTPUTS, _BLOCKS, count), generator=generator)

    def factor(count: int, low: int, high: int) -> Tensor:
        return integers(count, low, high).to(torch.int8)

    def floats() -> Tensor:
        return (integers(1, 64, 256) / 4096).half()

    def matrix(levels: object, *planes: tuple[int, int], **fields: Tensor) -> QuantizedMatrix:
        # No byte is a NaN in e4m3.
        codes = tuple(
            Plane(data=(integers(16 * bits, 0, 254) * 128 // 127).byte(), bits=bits, span=span)
            for bits, span in planes
        )
        numbers = tuple(torch.as_tensor(levels).tolist())
        return QuantizedMatrix(planes=codes, levels=numbers, scales=floats(), extras={}, **fields)

    def with_zeros(**fields: Tensor) -> QuantizedMatrix:
        return matrix(range(-8, 8), (4, 1), zeros=factor(1, -2, 3), **fields)

    def six_bits() -> QuantizedMatrix:
        return matrix(range(-32, 32), (4, 64), (2, 32), subscales=factor(8, -9, 10))

    every_byte, size = torch.arange(256, dtype=torch.uint8), _BLOCKS * _BLOCK_SIZE
    two_levels = {"subscales": factor(4, 1, 64), "suboffsets": factor(4, -63, 0)}
    plain = torch.randn(16, size, generator=generator).half()
    cases: dict[str, list[QuantizedMatrix | Tensor]] = {
        "int8": [matrix(every_byte.view(torch.int8), (8, 1))],
        "e4m3": [matrix(every_byte.view(torch.float8_e4m3fn).float(), (8, 1))],
        "4 bits with zeros": [with_zeros()],
        "4 bits with offsets": [matrix(range(16), (4, 32), offsets=floats(), **two_levels)],
        "4 bits with a table": [matrix([n**3 // 5 for n in range(-8, 8)], (4, 16))],
        "6 bits in two planes": [six_bits()],
        "shuffled columns": [with_zeros(positions=torch.randperm(size, generator=generator)[:200])],
        "parts of three types": [with_zeros(), six_bits(), plain],
    }
    return ((what, QuantizedWeight(parts)) for what, parts in cases.items())
