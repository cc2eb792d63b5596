"""Weights on their way into the kernels' formats, and out again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bedplate.plugin import (
    Config,
    PortableWeight,
    QuantizedMatrix,
    QuantizedWeight,
    Weight,
    WeightSpec,
)
from bedplate_cpu import _native
from bedplate_cpu._native import STRIP, Format
from bedplate_cpu.codings import Coding, choose_coding
from bedplate_cpu.device import CpuDevice
from bedplate_cpu.formats import MATRIX_ROLES, Formats
from bedplate_cpu.options import CpuOptions
from bedplate_cpu.pages import Slabs
from bedplate_cpu.portable import (
    FORMATS,
    SCHEMES,
    export_matrix,
    import_matrix,
    join_members,
    split_members,
)

_Source = QuantizedMatrix | Tensor
_Layout = Coding | Format
_Reader = Callable[[_native.Matrix], Tensor]


class Packed(NamedTuple):
    """The data of a weight that is a matrix, or a stack of them."""

    native: Sequence[_native.Matrix] | _native.Stack
    """As the kernels take it."""
    parts: Sequence[_native.Matrix]
    """One under another. A matrix has several only if it was published in several types."""
    published: Sequence[_Layout] = ()
    """Each part's layout, if the weight has the values that it was published with."""


class Packer:
    def __init__(self, config: Config, device: CpuDevice) -> None:
        self.formats = Formats(config, device.level)
        self.has_published = False
        """Whether any weight has been kept as it was published."""
        self._dtype = config.dtype
        self._wants_int16 = config.options(CpuOptions).arithmetic == "int16"
        self._executor = device.executor
        self._slabs = Slabs(device)

    def pack(self, spec: WeightSpec, tensor: Tensor) -> Any:
        if spec.role not in MATRIX_ROLES:
            return tensor.float().contiguous().numpy().copy()
        packed = self._allocate(spec, self.formats.choose(spec))
        matrices = tensor.to(self._dtype_of(spec)).reshape(-1, *spec.shape[-2:])
        for matrix, values in zip(packed.parts, matrices, strict=True):
            self._fill(matrix, values)
        return packed

    def unpack(self, weight: Weight, read: _Reader) -> Tensor:
        if weight.spec.role not in MATRIX_ROLES:
            return torch.from_numpy(weight.data.copy())
        parts = [read(part) for part in weight.data.parts]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(weight.spec.shape)

    def export(self, weight: Weight, read: _Reader) -> PortableWeight:
        spec = weight.spec
        stored = weight.data.parts[0].format if spec.role in MATRIX_ROLES else None
        if stored is not None and weight.data.published:
            pairs = zip(weight.data.parts, weight.data.published, strict=True)
            return QuantizedWeight([_export_part(*pair, read) for pair in pairs]).to_portable()
        if stored not in SCHEMES:
            values = self.unpack(weight, read)
            narrowed = values.to(self._dtype_of(spec))
            # A vector keeps the digits that its checkpoint had.
            is_exact = stored is not None or torch.equal(narrowed.float(), values)
            return PortableWeight(
                scheme="plain", tensors={"weight": narrowed if is_exact else values}
            )
        members = [export_matrix(matrix, spec.shape[-1]) for matrix in weight.data.parts]
        return join_members(spec, members)

    def adopt(self, spec: WeightSpec, portable: PortableWeight) -> Packed | None:
        if spec.role not in MATRIX_ROLES:
            return None
        if portable.scheme == QuantizedWeight.SCHEME and not spec.is_float32:
            return self._keep(spec, QuantizedWeight.from_portable(portable, spec.shape))
        stored = FORMATS.get(portable.scheme)
        if stored is None or not self.formats.can_adopt(spec, stored):
            return None
        values = portable.tensors.get("weight")
        if stored is Format.int16 and (values is None or values.dtype != torch.int16):
            return None
        packed = self._allocate(spec, stored)
        for matrix, part in zip(packed.parts, split_members(spec, portable), strict=True):
            import_matrix(part, matrix, spec.shape[-1])
        return packed

    def _dtype_of(self, spec: WeightSpec) -> torch.dtype:
        dtype: torch.dtype = torch.float32 if spec.is_float32 else getattr(torch, self._dtype)
        return dtype

    def _allocate(self, spec: WeightSpec, stored: Format) -> Packed:
        *counts, outputs, inputs = spec.shape
        size = _native.matrix_bytes(stored, outputs, inputs)
        members = [
            [_native.Matrix(stored, outputs, inputs, self._slabs.take(size))]
            for _ in range(counts[0] if counts else 1)
        ]
        return _packed(spec, members)

    def _fill(self, matrix: _native.Matrix, values: Tensor) -> None:
        element = _native.Element[str(values.dtype).removeprefix("torch.")]
        self._executor.pack(matrix, values.reshape(-1).view(torch.uint8).numpy(), element)

    def _keep(self, spec: WeightSpec, weight: QuantizedWeight) -> Packed | None:
        """Pack a published weight without rounding it. Return None if some part has no form."""
        if weight.is_plain and self._wants_int16:
            return None
        parts = [
            (part, layout) for part in weight.parts if (layout := _layout_of(part)) is not None
        ]
        # An embedding is looked up in one matrix.
        is_table = spec.role in ("embedding", "head")
        members = [_runs(member) for member in _cut(parts, spec.shape[-2])]
        if len(parts) < len(weight.parts) or (is_table and len(members[0]) > 1):
            return None
        self.has_published = True
        matrices = [[self._pack_run(*run) for run in member] for member in members]
        return _packed(spec, matrices, [layout for member in members for _, layout in member])

    def _pack_run(self, sources: Sequence[Any], layout: _Layout) -> _native.Matrix:
        """Return one matrix of sources that have this layout. All but the last are whole strips."""
        outputs, inputs = sum(source.shape[0] for source in sources), sources[0].shape[1]
        if isinstance(layout, Coding):
            strip_bytes = layout.native.strip_bytes
        else:
            strip_bytes = _native.matrix_bytes(layout, STRIP, inputs)
        rest = storage = self._slabs.take(-(-outputs // STRIP) * strip_bytes)
        for source in sources:
            size = -(-source.shape[0] // STRIP) * strip_bytes
            own, rest = rest[:size], rest[size:]
            if isinstance(layout, Coding):
                layout.pack(self._executor, source, own)
            else:
                self._fill(_native.Matrix(layout, len(source), inputs, own), source)
        if isinstance(layout, Coding):
            return _native.Matrix(layout.native, outputs, storage)
        return _native.Matrix(layout, outputs, inputs, storage)


def _packed(
    spec: WeightSpec, members: Sequence[Sequence[_native.Matrix]], published: Sequence[_Layout] = ()
) -> Packed:
    native = _native.Stack(members) if spec.role == "stack" else members[0]
    return Packed(native, [part for member in members for part in member], published)


def _layout_of(part: _Source) -> _Layout | None:
    if isinstance(part, QuantizedMatrix):
        return choose_coding(part)
    return Format[str(part.dtype).removeprefix("torch.")]


def _cut(
    parts: Sequence[tuple[_Source, _Layout]], outputs: int
) -> Iterator[list[tuple[_Source, _Layout]]]:
    """Yield the parts of each matrix of a stack, whose matrices have this many outputs."""
    member: list[tuple[_Source, _Layout]] = []
    missing = outputs
    for part, layout in parts:
        start, size = 0, part.shape[0]
        while start < size:
            rows = slice(start, min(size, start + missing))
            piece = part.select_rows(rows) if isinstance(part, QuantizedMatrix) else part[rows]
            member.append((piece, layout))
            start, missing = rows.stop, missing - piece.shape[0]
            if not missing:
                yield member
                member, missing = [], outputs


def _runs(parts: Sequence[tuple[_Source, _Layout]]) -> list[tuple[list[_Source], _Layout]]:
    """Group the neighbours that can be one matrix, which is one product and can apply a gate."""
    runs: list[tuple[list[_Source], _Layout]] = []
    for part, layout in parts:
        if runs and runs[-1][1] == layout and runs[-1][0][-1].shape[0] % STRIP == 0:
            runs[-1][0].append(part)
        else:
            runs.append(([part], layout))
    return runs


def _export_part(matrix: _native.Matrix, layout: _Layout, read: _Reader) -> _Source:
    if isinstance(layout, Coding):
        return layout.export(matrix.storage, matrix.outputs)
    return read(matrix).to(getattr(torch, layout.name))
