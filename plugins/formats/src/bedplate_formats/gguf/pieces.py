"""Rows of a file's tensors, and the weights that are put together from them as they are read."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES
from numpy.typing import NDArray

from bedplate.plugin import ModelError, QuantizedMatrix, QuantizedWeight
from bedplate.plugin.experimental import StoredTensor
from bedplate_formats.gguf.blocks import FLOATS, describe, map_bytes
from bedplate_formats.gguf.header import TensorInfo

if TYPE_CHECKING:
    from torch import Tensor


class Swap(NamedTuple):
    """Rows as `[outer, first, second, inner]`, with the two middle axes to be exchanged."""

    outer: int
    first: int
    second: int
    inner: int

    def order(self) -> NDArray[np.int64]:
        return np.arange(math.prod(self)).reshape(self).swapaxes(1, 2).ravel()


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of a tensor, perhaps in another order. A vector's rows are its values."""

    info: TensorInfo
    rows: range
    swap: Swap | None = None

    @classmethod
    def whole(cls, info: TensorInfo) -> Piece:
        return cls(info, range(math.prod(info.shape[:-1] or info.shape)))

    def cut(self, *sizes: int) -> list[Piece]:
        self._expect(sum(sizes))
        starts = np.cumsum([0, *sizes]).tolist()
        return [
            Piece(self.info, self.rows[at : at + n]) for at, n in zip(starts, sizes, strict=False)
        ]

    def swapped(self, swap: Swap) -> Piece:
        self._expect(math.prod(swap))
        return replace(self, swap=swap)

    def read(self) -> QuantizedMatrix | Tensor:
        """Return a matrix. A vector becomes one column."""
        stored = map_bytes(self.info).reshape(len(Piece.whole(self.info).rows), -1)
        rows = stored[self.rows.start : self.rows.stop]
        return describe(self.info.kind, rows.take(self.swap.order(), axis=0) if self.swap else rows)

    def _expect(self, count: int) -> None:
        if count != len(self.rows):
            raise misshapen(self.info, f"{count} rows")


def misshapen(info: TensorInfo, wanted: str) -> ModelError:
    return ModelError(
        f"The tensor {info.name!r} in {info.path} is {list(info.shape)} in {info.kind.name}, but "
        f"the model needs {wanted}. Download or convert the file again."
    )


def stacked(name: str, *pieces: Piece) -> StoredTensor:
    """Return a weight whose rows are those of the pieces, in turn."""
    first = pieces[0].info
    row = first.shape[-1:] if len(first.shape) > 1 else ()
    for piece in pieces:
        shape = piece.info.shape
        if shape[1:] != row or (not row and piece.info.kind not in FLOATS):
            raise misshapen(piece.info, f"rows of {row[0]}" if row else "a vector of floats")
    shape = sum(len(piece.rows) for piece in pieces), *row

    def read() -> Tensor | QuantizedWeight:
        weight = QuantizedWeight([piece.read() for piece in pieces])
        return weight if row else weight.values().view(-1)

    return _weight(name, shape, [piece.info for piece in pieces], read)


def stack(name: str, *infos: TensorInfo) -> StoredTensor:
    """Return a stack, each of whose matrices has the rows of that matrix in each of these."""
    for info in infos:
        if len(info.shape) != 3 or info.shape != infos[0].shape:
            raise misshapen(info, "a stack of matrices, of one shape for the gate and up")
    count, outputs, inputs = infos[0].shape

    def read() -> QuantizedWeight:
        wholes = [Piece.whole(info).read() for info in infos]
        if len(wholes) == 1:
            return QuantizedWeight(wholes)
        members = (slice(at, at + outputs) for at in range(0, count * outputs, outputs))
        return QuantizedWeight([_rows(whole, rows) for rows in members for whole in wholes])

    return _weight(name, (count, len(infos) * outputs, inputs), infos, read)


def with_columns(
    tensor: StoredTensor, columns: Callable[[], NDArray[np.int64]], count: int
) -> StoredTensor:
    """Return the matrix of these columns, of which there are `count`."""

    def read() -> QuantizedWeight:
        import torch

        weight = tensor.read()
        assert isinstance(weight, QuantizedWeight)
        return weight.select_columns(torch.from_numpy(columns()))

    return replace(tensor, shape=(tensor.shape[0], count), read=read)


def columns_of(name: str, info: TensorInfo, start: int, count: int) -> StoredTensor:
    """Return some neighbouring columns of a matrix. Only the blocks that hold them are read."""
    block_size, block_bytes = GGML_QUANT_SIZES[info.kind]
    first, end = start // block_size, -(-(start + count) // block_size)

    def read() -> QuantizedWeight:
        rows = map_bytes(info).reshape(info.shape[0], -1)
        blocks = rows[:, first * block_bytes : end * block_bytes].copy()
        return QuantizedWeight([describe(info.kind, blocks)])

    skipped = start - first * block_size
    own = partial(np.arange, skipped, skipped + count)
    return with_columns(_weight(name, info.shape, [info], read), own, count)


def computed(
    name: str, shape: tuple[int, ...], compute: Callable[..., Tensor], *tensors: StoredTensor
) -> StoredTensor:
    """Return a weight in float32 that is a function of the values of others."""

    def read() -> Tensor | QuantizedWeight:
        stored = (tensor.read() for tensor in tensors)
        return compute(*(_floats(each) for each in stored)).reshape(shape)

    return replace(tensors[0], name=name, shape=shape, dtype="F32", read=read)


def _floats(stored: Tensor | QuantizedWeight) -> Tensor:
    return (stored.values() if isinstance(stored, QuantizedWeight) else stored).float()


def _rows(matrix: QuantizedMatrix | Tensor, rows: slice) -> QuantizedMatrix | Tensor:
    return matrix.select_rows(rows) if isinstance(matrix, QuantizedMatrix) else matrix[rows]


def _weight(
    name: str,
    shape: tuple[int, ...],
    infos: Sequence[TensorInfo],
    read: Callable[[], Tensor | QuantizedWeight],
) -> StoredTensor:
    kinds = dict.fromkeys(info.kind.name for info in infos)
    return StoredTensor(
        path=infos[0].path,
        name=name,
        shape=shape,
        dtype=" and ".join(kinds),
        read=read,
        is_decoded=True,
        is_weight=True,
    )
