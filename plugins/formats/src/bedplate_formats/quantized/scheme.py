"""What each quantisation method implements, and readers for the options that they share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from typing import ClassVar

from bedplate.modeling import Fields
from bedplate.plugin import QuantizedMatrix
from bedplate.plugin.experimental import StoredTensor
from bedplate_formats.quantized.parts import Listing, Parts

OTHER_FILE = "Use another quantisation of the model, or the unquantised one."
WHOLE = 1 << 62
"""The size of a group that spans its axis, however long that is."""


class Scheme(ABC):
    """One `quant_method`, with its options. Only `read` may import torch."""

    label: str
    """What the plan calls it."""
    kernels: str | None = None
    """Its `Checkpoint.scheme`."""
    packs_by_input: ClassVar[bool] = False
    """It packs a layer by its inputs and outputs, whichever way round the plain weight lay."""

    @abstractmethod
    def claim(self, tensor: StoredTensor, listing: Listing) -> Parts | None:
        """Return the parts of a weight if this tensor holds its codes."""

    @abstractmethod
    def shape(self, parts: Parts) -> tuple[int, ...]:
        """Return the weight's shape. If the parts are damaged, guess: `read` explains that."""

    @abstractmethod
    def read(self, parts: Parts) -> QuantizedMatrix:
        """Check the parts and return the matrix. A stack's matrices lie one under another."""


def choose(fields: Fields, key: str, known: Collection[str], default: str | None = None) -> str:
    """Return an option that must be one of `known`, in either case."""
    if (value := fields.text(key, default).lower()) not in known:
        raise fields.unsupported(key, f"It reads {either(known)}. {OTHER_FILE}")
    return value


def read_bits(fields: Fields, key: str, known: Collection[int], default: int | None = None) -> int:
    """Return the width of a code, which must be one of `known`."""
    if (bits := fields.count(key, default)) not in known:
        raise fields.unsupported(key, f"It reads {either(known)} bits. {OTHER_FILE}")
    return bits


def read_group_size(fields: Fields, key: str, default: int | None = None) -> int:
    """Return how many inputs share a scale. A config says -1 for all of them."""
    if fields.raw.get(key) == -1:
        return WHOLE
    if (size := fields.count(key, default)) % 8:  # Or a group could end within a byte.
        raise fields.unsupported(key, f"It reads multiples of 8. {OTHER_FILE}")
    return size


def read_block(fields: Fields, key: str) -> tuple[int, int]:
    """Return how many outputs and inputs share a scale."""
    sizes = fields.indices(key)
    if len(sizes) != 2 or min(sizes) < 1:
        raise fields.invalid(key, "must be two positive whole numbers")
    return sizes[0], sizes[1]


def refuse(fields: Fields, keys: Iterable[str]) -> None:
    """Refuse any of these options that is switched on."""
    for key in filter(fields.raw.get, keys):
        raise fields.unsupported(key, OTHER_FILE)


def describe_cell(outputs: int, inputs: int) -> str:
    """Say what shares a scale, as in "in groups of 128"."""
    if inputs == WHOLE:
        return "by tensor" if outputs == WHOLE else "by channel"
    return f"in groups of {inputs}" if outputs == 1 else f"in blocks of {outputs} × {inputs}"


def either(choices: Iterable[object]) -> str:
    *others, last = dict.fromkeys(map(str, choices))
    return f"{', '.join(others)} or {last}" if others else last
