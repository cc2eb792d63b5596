"""Which of the kernels' forms holds a `QuantizedMatrix`, and how it comes out of one again."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from bedplate.plugin import Plane, QuantizedMatrix
from bedplate_cpu import _native
from bedplate_cpu._native import STRIP, Form
from bedplate_cpu.pages import Bytes

_STEP = 32
_BLOCK_SIZES = (32, 64, 128, 256)
_TABLE_SIZE = 16
_CENTRE = 128
# The optional factors, in the order in which a block stores them after its scales.
_FACTORS = ("offsets", "subscales", "zeros", "suboffsets")
_COUNTING_FORMS = (Form.bits2, Form.bits3, Form.bits4, Form.bits5, Form.bits6, Form.bits8)


class _Reading(NamedTuple):
    """How the kernels make levels of codes: flip these bits, look up the table, subtract `zero`."""

    forms: tuple[Form, ...]
    """Those that can, the smallest first."""
    zero: int = 0
    flip: int = 0
    table: tuple[int, ...] = (0,) * _TABLE_SIZE


@dataclass(frozen=True)
class Coding:
    """The layout of a coded matrix, which `native/layout.h` describes."""

    form: Form
    reading: _Reading
    block_size: int
    num_columns: int
    dtype: torch.dtype
    """Of the scales and offsets."""
    factors: frozenset[str]
    is_paired: bool
    """The suboffsets are in the high halves of the subscales' bytes, and not among `factors`."""
    positions: bytes = field(repr=False)
    """As int32. Empty if the columns are in order."""

    @cached_property
    def native(self) -> _native.Coding:
        return _native.Coding(
            self.form,
            self.block_size,
            self.num_columns,
            _native.Element[str(self.dtype).removeprefix("torch.")],
            self.reading.zero,
            self.reading.table,
            [name in self.factors for name in _FACTORS],
            self.is_paired,
            memoryview(self.positions).cast("i").tolist(),
        )

    def pack(self, executor: _native.Executor, matrix: QuantizedMatrix, storage: Bytes) -> None:
        """Fill whole strips with a matrix that has this coding."""
        stored = dict(matrix.factors)
        if self.is_paired:
            stored["subscales"] = stored["subscales"] | stored.pop("suboffsets") << 4
        factors = {
            name: _as_bytes(x.to(self.dtype) if x.is_floating_point() else x)
            for name, x in stored.items()
        }
        executor.pack_codes(
            _native.Matrix(self.native, matrix.shape[0], storage),
            [(_as_bytes(plane.data), plane.bits, plane.span) for plane in matrix.planes],
            factors["scales"],
            [factors.get(name) for name in _FACTORS],
            self.reading.flip,
        )

    def export(self, storage: Bytes, outputs: int) -> QuantizedMatrix:
        """Return a copy of the matrix in these strips, which has this same coding."""
        bits, groups = _native.bits_of(self.form), self.block_size // _native.group_of(self.form)
        names = [name for name in ("scales", *_FACTORS) if name in self.factors]
        dtypes = {x: self.dtype if x in ("scales", "offsets") else torch.int8 for x in names}
        sizes = [groups if dtype is torch.int8 else dtype.itemsize for dtype in dtypes.values()]
        sizes.append(self.block_size * bits // 8)
        blocks = self.num_columns // self.block_size
        strips = torch.from_numpy(storage).view(-1, self.native.strip_bytes)
        strips = torch.unflatten(strips[:, : blocks * STRIP * sum(sizes)], 1, (blocks, -1))
        *fields, codes = strips.split_with_sizes([STRIP * size for size in sizes], dim=2)

        def by_output(lines: Tensor, dtype: torch.dtype) -> Tensor:
            units = torch.unflatten(lines.view(dtype), 2, (-1, STRIP)).permute(0, 3, 1, 2)
            return units.clone(memory_format=torch.contiguous_format).flatten(0, 1)[:outputs]

        steps = torch.unflatten(by_output(codes, torch.int32).view(torch.uint8), 2, (-1, 4 * bits))
        low = 1 << bits.bit_length() - 1
        widths = [width for width in (low, bits - low) if width]
        planes = steps.split_with_sizes([4 * width for width in widths], dim=3)
        factors = {x: by_output(lines, dtypes[x]) for x, lines in zip(names, fields, strict=True)}
        if self.is_paired:
            both = factors["subscales"]
            factors |= {"subscales": both & 15, "suboffsets": both >> 4 & 15}
        at = self.positions
        return QuantizedMatrix(
            planes=tuple(
                Plane(data=data.flatten(2).contiguous(), bits=width, span=4 * width)
                for data, width in zip(planes, widths, strict=True)
            ),
            levels=self._levels(),
            positions=torch.frombuffer(bytearray(at), dtype=torch.int32).long() if at else None,
            extras={},
            **factors,
        )

    def _levels(self) -> tuple[float, ...]:
        if self.form is Form.float8:
            return _float8_levels()
        is_table = self.form is Form.table4
        numbers = self.reading.table if is_table else range(1 << _native.bits_of(self.form))
        return tuple(float(number - self.reading.zero) for number in numbers)


def choose_coding(matrix: QuantizedMatrix) -> Coding | None:
    """Return the smallest layout that holds the matrix exactly, or None if there is none."""
    factors, reading = matrix.factors, _read_levels(matrix.levels)
    group = math.gcd(_STEP, *(matrix.block_size // x.shape[2] for x in factors.values()))
    form = next((each for each in reading.forms if group % _native.group_of(each) == 0), None)
    if form is None or matrix.block_size not in _BLOCK_SIZES:
        return None
    if form is Form.float8 and factors.keys() & {"offsets", "zeros"}:
        return None
    dtypes = {x.dtype for x in factors.values() if x.is_floating_point()}
    at, is_paired = matrix.positions, form is Form.bits2 and _fit_one_byte(matrix)
    return _shared(
        Coding(
            form=form,
            reading=reading._replace(forms=()),
            block_size=matrix.block_size,
            num_columns=matrix.num_columns,
            dtype=dtypes.pop() if len(dtypes) == 1 else torch.float32,
            factors=frozenset(factors.keys() - ({"suboffsets"} if is_paired else set())),
            is_paired=is_paired,
            positions=b"" if at is None else at.int().numpy().tobytes(),
        )
    )


def _fit_one_byte(matrix: QuantizedMatrix) -> bool:
    first, second = matrix.subscales, matrix.suboffsets
    if first is None or second is None or first.shape != second.shape:
        return False
    return bool((first | second).view(torch.uint8).max() < 16)


@lru_cache(maxsize=32)
def _shared(coding: Coding) -> Coding:
    """Return an equal coding from before, whose native twin is then made only once."""
    return coding


@lru_cache(maxsize=32)
def _read_levels(levels: tuple[float, ...]) -> _Reading:
    # Any NaN stands for any other.
    if str(tuple(map(float, levels))) == str(_float8_levels()):
        return _Reading((Form.float8,))
    if not all(float(level).is_integer() and abs(level) < 256 for level in levels):
        return _Reading(())
    # Flipping the top bit of a whole byte turns two's complement into counting.
    for flip in (0, _CENTRE) if len(levels) == 256 else (0,):
        zero = -int(levels[flip])
        if all(level == (code ^ flip) - zero for code, level in enumerate(levels)):
            forms = (each for each in _COUNTING_FORMS if 1 << _native.bits_of(each) >= len(levels))
            return _Reading(tuple(forms), zero, flip)
    if len(levels) <= _TABLE_SIZE and all(-_CENTRE <= level < _CENTRE for level in levels):
        padded = [*levels, *[0] * (_TABLE_SIZE - len(levels))]
        return _Reading((Form.table4,), _CENTRE, table=tuple(int(x) + _CENTRE for x in padded))
    return _Reading(())


@cache
def _float8_levels() -> tuple[float, ...]:
    codes = torch.arange(256, dtype=torch.uint8, device="cpu")
    return tuple(codes.view(torch.float8_e4m3fn).tolist())


def _as_bytes(x: Tensor) -> Bytes:
    """Return `[outputs, blocks, bytes]`, without a copy if each block's bytes are adjacent."""
    if x.shape[2] == 1:  # Such an axis may have any stride, which `view` would refuse.
        x = x.as_strided(x.shape, (*x.stride()[:2], 1))
    return (x if x.stride(2) == 1 else x.contiguous()).view(torch.uint8).numpy()
