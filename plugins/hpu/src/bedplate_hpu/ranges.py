"""The sizes on one axis of the buckets."""

from __future__ import annotations

import math


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def ceil_log2(value: int) -> int:
    return max(0, value - 1).bit_length()


def exponential_range(least: int, step: int, most: int, count: int) -> list[int]:
    """Return about `count` multiples of `step` that grow by a constant factor, up to `most`."""
    if count <= 1:
        return [most]
    # Growth from 0 or 1 would spend most of the sizes below one step.
    sizes, first = ({least}, step) if least <= 1 else (set(), least)
    for index in range(count):
        size = first * (most / first) ** (index / (count - 1))
        sizes.add(math.ceil(size / step) * step)
    return sorted({min(size, most) for size in sizes} | {most})


def linear_range(least: int, step: int, most: int) -> list[int]:
    """Return doublings below `step`, then its multiples, and always `most`."""
    doublings = [least << shift for shift in range(ceil_log2(step)) if least << shift < step]
    multiples = range(round_up(least, step), most, step)
    return sorted({size for size in (*doublings, *multiples) if size < most} | {most})


def round_missed(size: int, unit: int) -> int:
    """Round a size that no bucket holds: the larger, the more coarsely, so that few follow it."""
    if size <= 1:
        return size
    cube_root = next(root for root in range(2, size + 1) if root**3 >= size)
    return round_up(size, cube_root * unit)
