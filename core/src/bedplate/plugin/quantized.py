"""Quantised weights as data: one description for the formats that models are published in."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

from bedplate.plugin.errors import ModelError
from bedplate.plugin.weights import PortableWeight

if TYPE_CHECKING:
    from torch import Tensor

_FLOATS = ("torch.float32", "torch.bfloat16", "torch.float16")
_INTEGERS = ("torch.int8",)
_FACTORS = {
    "scales": _FLOATS,
    "subscales": _INTEGERS,
    "zeros": _INTEGERS,
    "offsets": _FLOATS,
    "suboffsets": _INTEGERS,
}
_EXTRA = "extra_"
# Decoding makes several copies of what it works on, so it takes this many values at a time.
_VALUES_AT_ONCE = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Plane:
    """Some of the bits of each of a matrix's codes.

    Each run of `span` bytes holds `8 // bits` runs of `span` codes, the first in the lowest bits.
    """

    data: Tensor
    """uint8, `[outputs, blocks, bytes]`. Only the last axis need be contiguous."""
    bits: int
    """1, 2, 4 or 8."""
    span: int = 1

    def unpack(self) -> Tensor:
        """Return uint8, `[outputs, blocks, block_size]`."""
        shifts = self.data.new_tensor(range(0, 8, self.bits))[:, None]
        runs = self.data.reshape(*self.data.shape[:2], -1, 1, self.span)
        return (runs >> shifts & (1 << self.bits) - 1).flatten(2)


@dataclass(frozen=True, kw_only=True)
class QuantizedMatrix:
    """A matrix of `[outputs, inputs]`, stored as codes. Its rows are cut into equal blocks.

        value = (levels[code] - zero) * scale * subscale + offset * suboffset

    Each factor is `[outputs, blocks, n]`, and an entry covers one of `n` equal runs of a block.
    One that is None has no effect. Making a matrix whose tensors disagree raises `ModelError`.
    """

    planes: tuple[Plane, ...]
    """The codes, their lowest bits first."""
    levels: tuple[float, ...]
    """The number that each possible code stands for."""
    scales: Tensor
    """Floats, one for a block."""
    subscales: Tensor | None = None
    """int8."""
    zeros: Tensor | None = None
    """int8."""
    offsets: Tensor | None = None
    """Floats, one for a block."""
    suboffsets: Tensor | None = None
    """int8."""
    positions: Tensor | None = None
    """int64, `[inputs]`: the stored column of each input, if they are not the same. No repeats."""
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    """For the kernels that `Config.scheme` names: vectors with an entry for each output."""

    def __post_init__(self) -> None:
        if problem := next(self._problems(), None):
            raise ModelError(f"A quantised matrix needs {problem}.")

    @property
    def bits(self) -> int:
        return sum(plane.bits for plane in self.planes)

    @property
    def block_size(self) -> int:
        return self.planes[0].data.shape[2] * 8 // self.planes[0].bits

    @property
    def num_columns(self) -> int:
        """How many columns are stored. With `positions`, that may be more than the inputs."""
        return self.scales.shape[1] * self.block_size

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.scales), self.num_columns if self.positions is None else len(self.positions)

    @property
    def factors(self) -> Mapping[str, Tensor]:
        """The factors that are not None, by their fields' names."""
        return {name: x for name in _FACTORS if (x := getattr(self, name)) is not None}

    def values(self) -> Tensor:
        """Return the matrix in float32."""
        outputs, inputs = self.shape
        values = self.scales.new_empty(0).float().new_empty(outputs, inputs)
        step = max(1, _VALUES_AT_ONCE // self.num_columns)
        for start in range(0, outputs, step):
            values[start : start + step] = self.select_rows(slice(start, start + step))._decode()
        return values

    def select_rows(self, rows: slice | Tensor) -> QuantizedMatrix:
        """Return the matrix of these outputs. A slice copies nothing."""

        def select(x: Tensor) -> Tensor:
            return x[rows] if isinstance(rows, slice) else x.index_select(0, rows)

        extras = {name: select(x) for name, x in self.extras.items()}
        return self._changed(select, extras=extras)

    def select_columns(self, columns: Tensor) -> QuantizedMatrix:
        """Return the matrix of these inputs. It keeps every block that holds one of them."""
        stored = columns if self.positions is None else self.positions[columns]
        size = self.block_size
        blocks, places = (stored // size).unique(return_inverse=True)  # type: ignore[no-untyped-call]
        positions = places * size + stored % size
        is_plain = len(positions) == len(blocks) * size and _is_run(positions)
        kept = _as_slice(blocks)
        return self._changed(lambda x: x[:, kept], positions=None if is_plain else positions)

    def _changed(self, change: Callable[[Tensor], Tensor], **others: Any) -> QuantizedMatrix:
        planes = tuple(replace(plane, data=change(plane.data)) for plane in self.planes)
        others |= {name: change(x) for name, x in self.factors.items()}
        return replace(self, planes=planes, **others)

    def _decode(self) -> Tensor:
        def spread(factor: Tensor) -> Tensor:
            return factor.float().repeat_interleave(self.block_size // factor.shape[2], dim=2)

        codes, shift = self.planes[0].unpack(), self.planes[0].bits
        for plane in self.planes[1:]:
            codes, shift = codes | plane.unpack() << shift, shift + plane.bits
        scales = self.scales.float()
        values = scales.new_tensor(self.levels)[codes.int()]
        if self.zeros is not None:
            values -= spread(self.zeros)
        values *= spread(scales if self.subscales is None else scales * self.subscales)
        if self.offsets is not None:
            offsets = self.offsets.float()
            values += spread(offsets if self.suboffsets is None else offsets * self.suboffsets)
        return values.flatten(1) if self.positions is None else values.flatten(1)[:, self.positions]

    def _problems(self) -> Iterator[str]:
        """Yield what is wrong. Only the first counts, so each check may rely on those before."""
        if not self.planes or any(plane.bits not in (1, 2, 4, 8) for plane in self.planes):
            yield "planes of 1, 2, 4 or 8 bits"
        if self.bits > 8 or len(self.levels) != 1 << self.bits:
            yield "codes of at most 8 bits, and a level for each"
        for x in [*self.factors.values(), *(plane.data for plane in self.planes)]:
            if x.ndim != 3 or x.shape[:2] != self.scales.shape[:2] or 0 in x.shape:
                yield "tensors of three axes, with the same outputs and blocks"
        for plane in self.planes:
            size_bytes = plane.data.shape[2]
            if str(plane.data.dtype) != "torch.uint8" or plane.span < 1 or size_bytes % plane.span:
                yield "planes of uint8, in whole spans"
            if size_bytes * 8 // plane.bits != self.block_size:
                yield "the same number of codes in each plane"
        for name, x in self.factors.items():
            size = 1 if _FACTORS[name] is _FLOATS else self.block_size
            if str(x.dtype) not in _FACTORS[name] or size % x.shape[2]:
                yield f"{name} of another type or number than {x.dtype}, {x.shape[2]} in a block"
        if any(x.shape != self.scales.shape[:1] for x in self.extras.values()):
            yield "extras with an entry for each output"
        if self.suboffsets is not None and self.offsets is None:
            yield "offsets for its suboffsets"
        if (at := self.positions) is not None:
            if str(at.dtype) != "torch.int64" or at.ndim != 1 or not len(at):
                yield "a list of positions in int64"
            if at.min() < 0 or at.max() >= self.num_columns or at.bincount().max() > 1:
                yield "a stored column of its own for each input"


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight as its publisher stored it: matrices, perhaps of several types, one under another.

    A part that is a tensor holds plain floats. A stack's matrices follow each other.
    """

    SCHEME: ClassVar[str] = "quantized"
    """Its name as a `PortableWeight`, and in `Capabilities.schemes`."""

    parts: Sequence[QuantizedMatrix | Tensor]

    @property
    def is_plain(self) -> bool:
        """Whether every part holds plain floats."""
        return not any(isinstance(part, QuantizedMatrix) for part in self.parts)

    def values(self) -> Tensor:
        """Return `[rows, inputs]` in float32, or a lone plain part as it is."""
        first = _values(self.parts[0])
        if len(self.parts) == 1:
            return first
        sizes = [part.shape[0] for part in self.parts]
        values = first.new_empty(0).float().new_empty(sum(sizes), first.shape[1])
        for part, rows in zip(self.parts, values.split_with_sizes(sizes), strict=True):
            rows.copy_(first if part is self.parts[0] else _values(part))
        return values

    def select_rows(self, rows: Tensor) -> QuantizedWeight:
        """Return the weight of these rows, which count through all the parts."""
        sizes = rows.new_tensor([part.shape[0] for part in self.parts])
        starts = (sizes.cumsum(0) - sizes).tolist()
        owners = rows.new_tensor(range(len(sizes))).repeat_interleave(sizes)[rows]
        numbers, counts = owners.unique_consecutive(return_counts=True)  # type: ignore[no-untyped-call]
        parts = []
        for number, run in zip(
            numbers.tolist(), rows.split_with_sizes(counts.tolist()), strict=True
        ):
            part, own = self.parts[number], _as_slice(run - starts[number])
            parts.append(part.select_rows(own) if isinstance(part, QuantizedMatrix) else part[own])
        return QuantizedWeight(parts)

    def select_columns(self, columns: Tensor) -> QuantizedWeight:
        """Return the weight of these inputs."""
        return QuantizedWeight(
            [
                x.select_columns(columns) if isinstance(x, QuantizedMatrix) else x[:, columns]
                for x in self.parts
            ]
        )

    def to_portable(self) -> PortableWeight:
        tensors: dict[str, Tensor] = {}
        for number, part in enumerate(self.parts):
            named = _name_tensors(part) if isinstance(part, QuantizedMatrix) else {"weight": part}
            tensors |= {f"{number}_{name}": x for name, x in named.items()}
        return PortableWeight(scheme=self.SCHEME, tensors=tensors)

    @classmethod
    def from_portable(cls, portable: PortableWeight, shape: Sequence[int]) -> QuantizedWeight:
        """Undo `to_portable`. Raise `ModelError` unless the tensors make a weight of this shape."""
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in portable.tensors.items():
            number, _, name = key.partition("_")
            groups.setdefault(number, {})[name] = tensor
        try:
            parts = [_read_part(groups[str(number)]) for number in range(len(groups))]
        except (KeyError, TypeError, ValueError) as error:
            raise ModelError(f"Its quantised parts are malformed: {error!r}.") from error
        rows = shape[-2] * (shape[0] if len(shape) == 3 else 1)
        widths = {tuple(part.shape[1:]) for part in parts}
        if widths != {(shape[-1],)} or sum(part.shape[0] for part in parts) != rows:
            raise ModelError(f"Its parts should make the shape {list(shape)}.")
        return cls(parts)


def _values(part: QuantizedMatrix | Tensor) -> Tensor:
    return part.values() if isinstance(part, QuantizedMatrix) else part


def _is_run(index: Tensor) -> bool:
    return bool((index.diff() == 1).all())


def _as_slice(index: Tensor) -> slice | Tensor:
    """Return a slice where one selects the same, since that copies nothing."""
    return slice(int(index[0]), int(index[-1]) + 1) if _is_run(index) else index


def _name_tensors(matrix: QuantizedMatrix) -> dict[str, Tensor]:
    empty = matrix.scales.new_empty(0)
    return {
        "layout": empty.long().new_tensor([(plane.bits, plane.span) for plane in matrix.planes]),
        **{f"plane{number}": plane.data for number, plane in enumerate(matrix.planes)},
        "levels": empty.float().new_tensor(matrix.levels),
        **matrix.factors,
        **{_EXTRA + name: x for name, x in matrix.extras.items()},
        **({} if matrix.positions is None else {"positions": matrix.positions}),
    }


def _read_part(tensors: dict[str, Tensor]) -> QuantizedMatrix | Tensor:
    if tensors.keys() == {"weight"} and str(tensors["weight"].dtype) in _FLOATS:
        return tensors["weight"]
    planes = tuple(
        Plane(data=tensors.pop(f"plane{number}"), bits=bits, span=span)
        for number, (bits, span) in enumerate(tensors.pop("layout").long().tolist())
    )
    levels = tuple(map(float, tensors.pop("levels").tolist()))
    extras = {x.removeprefix(_EXTRA): tensors.pop(x) for x in [*tensors] if x.startswith(_EXTRA)}
    return QuantizedMatrix(planes=planes, levels=levels, extras=extras, **tensors)
