"""Integer matrices between the strips of `native/layout.h` and their portable schemes.

The schemes are stored in checkpoints, so they stay as they are when the layout changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_

import torch
from torch import Tensor

from bedplate.plugin import PortableWeight, WeightSpec
from bedplate_cpu import _native
from bedplate_cpu._native import STRIP, Format
from bedplate_cpu.formats import BITS
from bedplate_cpu.pages import Bytes

SCHEMES = {
    Format.int16: "equalised",
    Format.int8: "equalised-rotated-int8",
    Format.int6: "normal-int6",
    Format.int5: "normal-int5",
    Format.int4: "normal-int4",
    Format.grouped4: "grouped-int4",
}
"""What each format is saved as."""
FORMATS = {
    **{scheme: stored for stored, scheme in SCHEMES.items()},
    "row-scaled": Format.int16,
    "rotated-int8": Format.int8,  # with input scales of 1
}
"""What each scheme is loaded as."""

_BLOCK = 64
_UNIT_BYTES = 4


def export_matrix(matrix: _native.Matrix, inputs: int) -> PortableWeight:
    stored, outputs = matrix.format, matrix.outputs
    strips = _Strips(matrix.storage, outputs, inputs)
    rows, scales = strips.read_rows(), strips.scales.flatten()[:outputs].clone()
    if stored is Format.int16:
        tensors = {"weight": rows.view(torch.int16)[:, :inputs], "scales": scales}
    elif stored is Format.int8:
        tensors = {"weight": (rows ^ 128).view(torch.int8), "scales": scales}
    elif stored in BITS:
        tensors = {"weight": rows, "scales": scales}
    else:
        blocks = rows.view(outputs, -1, _BLOCK // 2 + _UNIT_BYTES)
        units = blocks[..., : _BLOCK // 2].reshape(outputs, -1, _UNIT_BYTES)
        levels = torch.cat([units & 15, units >> 4], dim=-1).flatten(1)
        tensors = {
            "weight": levels[:, 0::2] | levels[:, 1::2] << 4,
            "scales": blocks[..., _BLOCK // 2 :].flatten(1).contiguous().view(torch.bfloat16),
        }
    tensors["input_scales"] = strips.input_scales.clone()
    return PortableWeight(scheme=SCHEMES[stored], tensors=tensors)


def import_matrix(portable: PortableWeight, matrix: _native.Matrix, inputs: int) -> None:
    stored, outputs = matrix.format, matrix.outputs
    strips, padded = _Strips(matrix.storage, outputs, inputs), inputs + -inputs % _BLOCK
    if stored is Format.int16:
        values = portable.tensor("weight", "int16", outputs, inputs)
        rows = torch.nn.functional.pad(values, (0, inputs % 2)).view(torch.uint8)
    elif stored is Format.int8:
        rows = portable.tensor("weight", "int8", outputs, padded).view(torch.uint8) ^ 128
    elif stored in BITS:
        rows = portable.tensor("weight", "uint8", outputs, padded * BITS[stored] // 8)
    else:
        pairs = portable.tensor("weight", "uint8", outputs, padded // 2)
        levels = torch.stack([pairs & 15, pairs >> 4], dim=-1).view(outputs, -1, 2, _UNIT_BYTES)
        units = (levels[:, :, 0] | levels[:, :, 1] << 4).view(outputs, -1, _BLOCK // 2)
        scales = portable.tensor("scales", "bfloat16", outputs, padded // 32).view(torch.uint8)
        rows = torch.cat([units, scales.view(outputs, -1, _UNIT_BYTES)], dim=-1).flatten(1)
    if portable.scheme == SCHEMES[stored]:
        strips.input_scales.copy_(portable.tensor("input_scales", "float32", inputs))
    else:
        strips.input_scales.fill_(1)
    is_grouped = stored is Format.grouped4
    strips.write(
        rows, torch.ones(outputs) if is_grouped else portable.tensor("scales", "float32", outputs)
    )


def read_input_scales(matrix: _native.Matrix, inputs: int) -> Tensor:
    return _Strips(matrix.storage, matrix.outputs, inputs).input_scales.clone()


def portable_codes(
    stored: Format, codes: Tensor, scales: Tensor, input_scales: Tensor
) -> PortableWeight:
    """Return a matrix of 4 to 6 bits, given a byte for each of its codes."""
    words = codes.view(len(codes), -1, _BLOCK // _UNIT_BYTES, _UNIT_BYTES)
    planes = [words[:, :, 0::2] & 15 | words[:, :, 1::2] << 4]
    for bit in range(4, BITS[stored]):
        places = (words[:, :, place::8] >> bit & 1 for place in range(8))
        planes.append(reduce(or_, (each << place for place, each in enumerate(places))))
    weight = torch.cat(planes, dim=2).flatten(1)
    tensors = {"weight": weight, "scales": scales, "input_scales": input_scales}
    return PortableWeight(scheme=SCHEMES[stored], tensors=tensors)


def join_members(spec: WeightSpec, members: Sequence[PortableWeight]) -> PortableWeight:
    """In a stack, each of a scheme's tensors has one more axis."""
    if spec.role != "stack":
        return members[0]
    names = members[0].tensors
    tensors = {name: torch.stack([each.tensors[name] for each in members]) for name in names}
    return PortableWeight(scheme=members[0].scheme, tensors=tensors)


def split_members(spec: WeightSpec, portable: PortableWeight) -> list[PortableWeight]:
    if spec.role != "stack":
        return [portable]
    count = spec.shape[0]
    whole = {name: x for name, x in portable.tensors.items() if x.shape[:1] == (count,)}
    return [
        PortableWeight(scheme=portable.scheme, tensors={name: x[n] for name, x in whole.items()})
        for n in range(count)
    ]


class _Strips:
    """Views of a matrix's storage."""

    def __init__(self, storage: Bytes, outputs: int, inputs: int) -> None:
        self._outputs = outputs
        whole = torch.from_numpy(storage).view(torch.int32)
        end = len(whole) - inputs
        lines = whole[:end].view(-(-outputs // STRIP), -1, STRIP)
        self._units = lines[:, :-1]
        self.scales = lines[:, -1].view(torch.float32)
        self.input_scales = whole[end:].view(torch.float32)

    def read_rows(self) -> Tensor:
        """Return a copy of each output's bytes."""
        rows = self._units.transpose(1, 2).clone(memory_format=torch.contiguous_format)
        return rows.flatten(0, 1)[: self._outputs].view(torch.uint8)

    def write(self, rows: Tensor, scales: Tensor) -> None:
        missing = -self._outputs % STRIP
        units = torch.nn.functional.pad(rows.view(torch.int32), (0, 0, 0, missing))
        self._units.copy_(units.view(-1, STRIP, units.shape[1]).transpose(1, 2))
        self.scales.copy_(torch.nn.functional.pad(scales, (0, missing)).view(-1, STRIP))
