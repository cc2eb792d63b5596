"""Integer matrices between the strips of `native/layout.h` and their portable schemes.

The schemes are stored in checkpoints, so they stay as they are when the layout changes.
"""

from __future__ import annotations

import torch
from torch import Tensor

from bedplate.plugin import PortableWeight
from bedplate_cpu._native import STRIP, Format
from bedplate_cpu.pages import Bytes

SCHEMES = {
    Format.int16: "equalised",
    Format.int8: "equalised-rotated-int8",
    Format.int4: "grouped-int4",
}
"""What each format is saved as."""
SCHEMES_WITHOUT_INPUT_SCALES = {Format.int16: "row-scaled", Format.int8: "rotated-int8"}
"""What it can also be loaded from, with input scales of 1."""

_BLOCK = 64
_UNIT_BYTES = 4


def export_matrix(stored: Format, storage: Bytes, outputs: int, inputs: int) -> PortableWeight:
    strips = _Strips(storage, outputs, inputs)
    rows, scales = strips.read_rows(), strips.scales.flatten()[:outputs].clone()
    if stored is Format.int16:
        tensors = {"weight": rows.view(torch.int16)[:, :inputs], "scales": scales}
    elif stored is Format.int8:
        tensors = {"weight": (rows ^ 128).view(torch.int8), "scales": scales}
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


def import_matrix(
    portable: PortableWeight, stored: Format, storage: Bytes, outputs: int, inputs: int
) -> None:
    strips, padded = _Strips(storage, outputs, inputs), inputs + -inputs % _BLOCK
    if stored is Format.int16:
        values = portable.tensor("weight", "int16", outputs, inputs)
        rows = torch.nn.functional.pad(values, (0, inputs % 2)).view(torch.uint8)
    elif stored is Format.int8:
        rows = portable.tensor("weight", "int8", outputs, padded).view(torch.uint8) ^ 128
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
    is_grouped = stored is Format.int4
    strips.write(
        rows, torch.ones(outputs) if is_grouped else portable.tensor("scales", "float32", outputs)
    )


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
