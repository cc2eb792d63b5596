"""Works out which weights share a scale, from the config's choices and the shape of the scales."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from bedplate.plugin.experimental import StoredTensor
from bedplate_formats.quantized.parts import damaged
from bedplate_formats.quantized.scheme import either

Cell: TypeAlias = tuple[int, int]
"""How many outputs and inputs share a scale."""


@dataclass(frozen=True)
class Grid:
    """A matrix, or a stack of them, cut into cells. The last of a row or column may be short."""

    shape: tuple[int, ...]
    cell: Cell

    @classmethod
    def over(cls, shape: tuple[int, ...], cell: Cell) -> Grid:
        return cls(shape, (min(cell[0], shape[-2]), min(cell[1], shape[-1])))

    @property
    def counts(self) -> tuple[int, ...]:
        """The shape of its scales."""
        *stack, outputs, inputs = self.shape
        return *stack, -(-outputs // self.cell[0]), -(-inputs // self.cell[1])

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether scales of this shape are its own. They may lack final axes of size 1."""
        return self.counts == shape + (1,) * (len(self.counts) - len(shape))


def find_grid(
    shape: tuple[int, ...], cells: Iterable[Cell], scales: StoredTensor, *, transposed: bool = False
) -> Grid:
    """Return the one grid, of those with these cells, that the scales fit."""
    step = -1 if transposed else 1
    grids = dict.fromkeys(Grid.over(shape, cell) for cell in cells)
    fitting = [grid for grid in grids if grid.fits(scales.shape[::step])]
    if len(fitting) > 1:
        raise damaged(scales, f"fits more than one size of group: {[x.cell for x in fitting]}")
    if not fitting:
        expected = either(list(grid.counts[::step]) for grid in grids)
        raise damaged(scales, f"has the shape {list(scales.shape)}, not {expected}")
    return fitting[0]


def stack_shape(codes: StoredTensor) -> tuple[int, ...]:
    """Return the shape of codes that must be a matrix or a stack of them."""
    if len(codes.shape) < 2 or 0 in codes.shape:
        raise damaged(codes, f"has the shape {list(codes.shape)}, which is no matrix")
    return codes.shape
