"""Measures JSON, as text or parsed, without holding the GIL for long.

A parser, encoder or validator holds the GIL for a whole call, so its input is measured first.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

_SLICE_BYTES = 1 << 18


class Punctuation(NamedTuple):
    """Counts of JSON's structural characters, which bound the work of parsing it."""

    opening_brackets: int
    colons: int
    commas: int


def count_punctuation(data: bytes) -> Punctuation:
    """Count the brackets, colons and commas outside the strings of a JSON text."""
    counts = np.zeros(256, np.int64)
    is_in_string, carried = False, b""
    for start in range(0, len(data), _SLICE_BYTES):
        part = (carried + data[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
        # A trailing backslash escapes the first byte of the next slice.
        carried = b"\\" if part.endswith(b"\\") else b""
        codes = np.frombuffer(part.replace(b'\\"', b""), np.uint8)
        if codes.size:
            inside = np.logical_xor.accumulate(codes == ord('"')) ^ is_in_string
            counts += np.bincount(codes[~inside], minlength=256)
            is_in_string = bool(inside[-1])
    square, curly, colons, commas = counts[list(b"[{:,")].tolist()
    return Punctuation(square + curly, colons, commas)


def count_digits(value: Any) -> int:
    """Return a lower bound on the characters in a number, and 0 for any other value."""
    if isinstance(value, float):
        return len(repr(value))
    # Converting an integer to text takes quadratic time, so estimate from its bits.
    return value.bit_length() * 3 // 10 if isinstance(value, int) else 0


def walk(value: Any) -> Iterator[Any]:
    """Yield a parsed value, and each key and value within it. A caller may stop early."""
    unfinished = [iter([value])]
    while unfinished:
        for item in unfinished.pop():
            yield item
            if isinstance(item, dict):
                unfinished += [iter(item), iter(item.values())]
            elif isinstance(item, list):
                unfinished.append(iter(item))
