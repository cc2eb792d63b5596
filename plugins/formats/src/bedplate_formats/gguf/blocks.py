"""Describes each type's blocks as a `QuantizedMatrix`, whose codes stay in the file."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from bedplate.plugin import DType, ModelError, Plane, QuantizedMatrix
from bedplate_formats.gguf.header import TensorInfo, damaged

if TYPE_CHECKING:
    from torch import Tensor

Bytes: TypeAlias = NDArray[np.uint8]

FLOATS = {Kind.F32: "float32", Kind.F16: "float16", Kind.BF16: "bfloat16"}
WIDENED: DType = "float16"
"""What the types that have no description are decoded to."""

_ROWS_AT_ONCE = 1024
_SIGNED_BYTES = (*range(128), *range(-128, 0))
_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def map_bytes(info: TensorInfo) -> Bytes:
    """Return a tensor's bytes. They are mapped, and count as resident only while they are used."""
    skipped = info.start_bytes % mmap.ALLOCATIONGRANULARITY
    start, size = info.start_bytes - skipped, info.size_bytes + skipped
    try:
        with info.path.open("rb") as file:
            # Nothing writes to it, but torch takes only arrays that could be written.
            content = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=start)
    except ValueError as error:
        raise damaged(info.path, "it has become shorter") from error
    except OSError as error:
        raise ModelError(f"Cannot read {info.path}: {error.strerror}. Load it again.") from error
    return np.frombuffer(content, np.uint8, offset=skipped)


def is_packed(kind: Kind) -> bool:
    """Whether a type's values can be used as they are stored."""
    return kind in FLOATS or kind in _DESCRIBERS


@cache
def can_decode(kind: Kind) -> bool:
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def describe(kind: Kind, rows: Bytes) -> QuantizedMatrix | Tensor:
    """Return the matrix whose rows are these bytes."""
    if kind in FLOATS:
        return _tensor(rows, FLOATS[kind])
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if kind in _DESCRIBERS:
        return _DESCRIBERS[kind](rows.reshape(len(rows), -1, block_bytes))
    values = np.empty((len(rows), rows.shape[1] // block_bytes * block_size), WIDENED)
    with np.errstate(all="ignore"):
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = slice(start, start + _ROWS_AT_ONCE)
            values[some] = gguf.dequantize(rows[some], kind)
    return _tensor(values, WIDENED)


def _tensor(array: NDArray[Any], dtype: str = "uint8") -> Tensor:
    import torch

    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, dtype))


def _half(blocks: Bytes, at: int) -> Tensor:
    return _tensor(blocks[..., at : at + 2], "float16")


def _plane(blocks: Bytes, start: int, stop: int, *, bits: int, span: int) -> Plane:
    return Plane(data=_tensor(blocks[..., start:stop]), bits=bits, span=span)


@cache
def _levels(bits: int, zero: int = 0) -> tuple[float, ...]:
    return tuple(range(-zero, (1 << bits) - zero))


def _words(blocks: Bytes, start: int, count: int) -> list[NDArray[np.uint32]]:
    """Return that many words of each block. Working on four bytes at once is much quicker."""
    words = blocks[..., start : start + 4 * count].view("<u4")
    return [words[..., index].copy() for index in range(count)]


def _joined(*words: NDArray[Any]) -> Tensor:
    return _tensor(np.stack(words, axis=-1), "int8")


def _q4_0(blocks: Bytes) -> QuantizedMatrix:
    codes = _plane(blocks, 2, 18, bits=4, span=16)
    return QuantizedMatrix(planes=(codes,), levels=_levels(4, 8), scales=_half(blocks, 0))


def _q4_1(blocks: Bytes) -> QuantizedMatrix:
    codes = _plane(blocks, 4, 20, bits=4, span=16)
    return QuantizedMatrix(
        planes=(codes,), levels=_levels(4), scales=_half(blocks, 0), offsets=_half(blocks, 2)
    )


def _q5_0(blocks: Bytes) -> QuantizedMatrix:
    planes = _plane(blocks, 6, 22, bits=4, span=16), _plane(blocks, 2, 6, bits=1, span=1)
    return QuantizedMatrix(planes=planes, levels=_levels(5, 16), scales=_half(blocks, 0))


def _q5_1(blocks: Bytes) -> QuantizedMatrix:
    planes = _plane(blocks, 8, 24, bits=4, span=16), _plane(blocks, 4, 8, bits=1, span=1)
    return QuantizedMatrix(
        planes=planes, levels=_levels(5), scales=_half(blocks, 0), offsets=_half(blocks, 2)
    )


def _q8_0(blocks: Bytes) -> QuantizedMatrix:
    codes = _plane(blocks, 2, 34, bits=8, span=1)
    return QuantizedMatrix(planes=(codes,), levels=_SIGNED_BYTES, scales=_half(blocks, 0))


def _q2_k(blocks: Bytes) -> QuantizedMatrix:
    both = np.ascontiguousarray(blocks[..., :16].view("<u4"))
    return QuantizedMatrix(
        planes=(_plane(blocks, 16, 80, bits=2, span=32),),
        levels=_levels(2),
        scales=_half(blocks, 80),
        subscales=_tensor(both & 0x0F0F0F0F, "int8"),
        offsets=-_half(blocks, 82),
        suboffsets=_tensor(both >> 4 & 0x0F0F0F0F, "int8"),
    )


def _q3_k(blocks: Bytes) -> QuantizedMatrix:
    # Sixteen subscales have their low halves in two words, and their top two bits in a third.
    first, second, tops = _words(blocks, 96, 3)
    lows = first, second, first >> 4, second >> 4
    subscales = (x & 0x0F0F0F0F | (tops >> 2 * n & 0x03030303) << 4 for n, x in enumerate(lows))
    return QuantizedMatrix(
        planes=(_plane(blocks, 32, 96, bits=2, span=32), _plane(blocks, 0, 32, bits=1, span=32)),
        levels=_levels(3, 4),
        scales=_half(blocks, 108),
        subscales=_joined(*subscales) - 32,
    )


def _with_minimums(blocks: Bytes, *planes: Plane) -> QuantizedMatrix:
    """Q4_K and Q5_K, whose blocks start alike."""
    # Four subscales and four minimums have a word each, which also holds the top two bits of the
    # next four. A third word holds the low halves of those.
    both, scales, minimums, lows = _words(blocks, 0, 4)
    halves = both[..., None].view(np.uint8)
    return QuantizedMatrix(
        planes=planes,
        levels=_levels(sum(plane.bits for plane in planes)),
        scales=_half(halves, 0),
        subscales=_joined(scales & 0x3F3F3F3F, lows & 0x0F0F0F0F | scales >> 2 & 0x30303030),
        offsets=-_half(halves, 2),
        suboffsets=_joined(
            minimums & 0x3F3F3F3F, lows >> 4 & 0x0F0F0F0F | minimums >> 2 & 0x30303030
        ),
    )


def _q4_k(blocks: Bytes) -> QuantizedMatrix:
    return _with_minimums(blocks, _plane(blocks, 16, 144, bits=4, span=32))


def _q5_k(blocks: Bytes) -> QuantizedMatrix:
    low, high = _plane(blocks, 48, 176, bits=4, span=32), _plane(blocks, 16, 48, bits=1, span=32)
    return _with_minimums(blocks, low, high)


def _q6_k(blocks: Bytes) -> QuantizedMatrix:
    return QuantizedMatrix(
        planes=(_plane(blocks, 0, 128, bits=4, span=64), _plane(blocks, 128, 192, bits=2, span=32)),
        levels=_levels(6, 32),
        scales=_half(blocks, 208),
        subscales=_tensor(blocks[..., 192:208], "int8"),
    )


def _iq4_nl(blocks: Bytes) -> QuantizedMatrix:
    codes = _plane(blocks, 2, 18, bits=4, span=16)
    return QuantizedMatrix(planes=(codes,), levels=_NON_LINEAR, scales=_half(blocks, 0))


def _iq4_xs(blocks: Bytes) -> QuantizedMatrix:
    # Eight subscales have their top two bits after the scale, and their low halves in a word.
    first, lows = _words(blocks, 0, 2)

    def four(low: NDArray[Any], top: NDArray[Any]) -> NDArray[Any]:
        low, top = (low | low << 8) & 0x00FF00FF, (top | top << 12) & 0x000F000F
        return (low | low << 4) & 0x0F0F0F0F | ((top | top << 6) & 0x03030303) << 4  # type: ignore[no-any-return]

    subscales = four(lows & 0xFFFF, first >> 16 & 0xFF), four(lows >> 16, first >> 24)
    return QuantizedMatrix(
        planes=(_plane(blocks, 8, 136, bits=4, span=16),),
        levels=_NON_LINEAR,
        scales=_half(blocks, 0),
        subscales=_joined(*subscales) - 32,
    )


def _mxfp4(blocks: Bytes) -> QuantizedMatrix:
    # Half of each power of two, as the levels are doubled. bfloat16 holds every one.
    halved = np.ldexp(np.float32(1), np.arange(256) - 128).view("<u4") >> 16
    scales = _tensor(halved.astype("<u2")[blocks[..., :1]], "bfloat16")
    codes = _plane(blocks, 1, 17, bits=4, span=16)
    return QuantizedMatrix(planes=(codes,), levels=_E2M1_DOUBLED, scales=scales)


_DESCRIBERS: dict[Kind, Callable[[Bytes], QuantizedMatrix]] = {
    Kind.Q4_0: _q4_0,
    Kind.Q4_1: _q4_1,
    Kind.Q5_0: _q5_0,
    Kind.Q5_1: _q5_1,
    Kind.Q8_0: _q8_0,
    Kind.Q2_K: _q2_k,
    Kind.Q3_K: _q3_k,
    Kind.Q4_K: _q4_k,
    Kind.Q5_K: _q5_k,
    Kind.Q6_K: _q6_k,
    Kind.IQ4_NL: _iq4_nl,
    Kind.IQ4_XS: _iq4_xs,
    Kind.MXFP4: _mxfp4,
}
