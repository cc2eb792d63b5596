"""Rearranges codes that are packed in int32, the first in the lowest bits, a word at a time.

Unless a function says otherwise, `words` is `[words, outputs]`: a column holds one output's codes.
"""

from __future__ import annotations

import torch
from torch import Tensor

from bedplate.plugin import Plane

_LOW_NIBBLES = 0x0F0F0F0F
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
"""The nibble that holds each of the eight outputs in one of AWQ's words."""


def field_bits(bits: int) -> int:
    """Return how many bits a code takes up once it is aligned."""
    return 4 if bits == 3 else bits


def align(words: Tensor, bits: int) -> Tensor:
    """Give each 3-bit code a nibble, so that none straddles two words. Leave others as they are."""
    if bits != 3:
        return words
    a, b, c = words.unflatten(0, (-1, 3)).unbind(1)  # type: ignore[no-untyped-call]
    eights = [a, (a >> 24 & 0xFF) | b << 8, (b >> 16 & 0xFFFF) | c << 16, c >> 8]
    x = torch.stack(eights, dim=1).flatten(0, 1)
    for mask, half, gap in (0xFFF, 12, 4), (0x003F003F, 6, 2), (0x07070707, 3, 1):
        upper = (x & mask << half).bitwise_left_shift_(gap)
        x.bitwise_and_(mask).bitwise_or_(upper)
    return x


def unpack(words: Tensor, bits: int) -> Tensor:
    """Return `[codes, outputs]` in int32. It is for zero points, which are few."""
    width = field_bits(bits)
    shifts = words.new_tensor(range(0, 32, width))[:, None]
    return (align(words, bits)[:, None] >> shifts & (1 << bits) - 1).flatten(0, 1)


def reorder(words: Tensor, width: int, order: Tensor) -> Tensor:
    """Return the words whose n-th code is the `order[n]`-th of these aligned ones."""
    count, words = 32 // width, words.contiguous()
    result, codes = torch.zeros_like(words), torch.empty_like(words)
    for place, sources in enumerate(order.view(-1, count).T):
        torch.index_select(words, 0, sources // count, out=codes)
        codes >>= (sources % count * width).int()[:, None]
        result.add_(codes.bitwise_and_((1 << width) - 1), alpha=1 << place * width)
    return result


def planes(words: Tensor, bits: int) -> tuple[Plane, ...]:
    """Return aligned codes as planes, with each row as one block."""
    rows = words.T.contiguous()[:, None]
    if bits != 3:
        return (Plane(data=rows.view(torch.uint8), bits=bits),)
    low = _close_gaps(rows & 0x33333333, 2, (0x0F0F0F0F, 0x00FF00FF, 0xFFFF))
    high = _close_gaps(rows >> 2 & 0x11111111, 3, (0x03030303, 0x000F000F, 0xFF))
    return (
        Plane(data=low.to(torch.int16).view(torch.uint8), bits=2),
        Plane(data=high.to(torch.uint8), bits=1),
    )


def awq_plane(words: Tensor) -> Plane:
    """Return AWQ's `[inputs, outputs / 8]` as a plane, with each row as one block."""
    even, odd = words[0::2], words[1::2]
    # A byte now holds one output's codes for two inputs.
    low = (even & _LOW_NIBBLES) | (odd & _LOW_NIBBLES) << 4
    high = (even >> 4 & _LOW_NIBBLES) | (odd & ~_LOW_NIBBLES)
    pairs = torch.stack([low.T, high.T], dim=1).view(torch.uint8)
    # Byte 2p + q of a word in half h belongs to output 4q + 2h + p.
    rows = pairs.view(words.shape[1], 2, -1, 2, 2).permute(0, 4, 1, 3, 2)
    return Plane(data=rows.reshape(words.shape[1] * 8, 1, -1).contiguous(), bits=4)


def awq_zeros(words: Tensor) -> Tensor:
    """Return AWQ's `[groups, outputs / 8]` as `[outputs, groups]` in int32."""
    return unpack(words.T, 4).view(-1, 8, len(words))[:, list(_AWQ_NIBBLES)].flatten(0, 1)


def _close_gaps(x: Tensor, gap: int, masks: tuple[int, ...]) -> Tensor:
    """Move fields that lie `gap` bits apart together: in pairs, then in fours, then all eight."""
    for step, mask in enumerate(masks):
        x.bitwise_or_(x >> (gap << step)).bitwise_and_(mask)
    return x
