"""`Layout`: a block's keys and values as bytes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# A cache may give each tensor in another type: a float16 that needs scales comes as float32.
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ALIGNMENT = 8


class Layout:
    """An entry has a byte for each tensor's type, and then the tensors.

    It takes one page if all of them have 16 bits, and at most two.
    """

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes = shapes
        self._header_bytes = -(-len(shapes) // _ALIGNMENT) * _ALIGNMENT
        self.page_bytes = self._header_bytes + 2 * sum(map(math.prod, shapes.values()))

    def pack(self, tensors: Sequence[Tensor]) -> NDArray[np.uint8]:
        tensors = [x if x.dtype in _DTYPES else x.float() for x in tensors]
        codes = bytes(_DTYPES.index(x.dtype) for x in tensors).ljust(self._header_bytes, b"\0")
        pieces = (x.reshape(-1).view(torch.uint8).numpy() for x in tensors)
        return np.concatenate([np.frombuffer(codes, np.uint8), *pieces])

    def unpack(self, content: bytearray) -> dict[str, Tensor]:
        """Return views of an entry's tensors. Raise `ValueError` if it cannot be one."""
        tensors, offset = {}, self._header_bytes
        for (name, shape), code in zip(self._shapes.items(), content, strict=False):
            if code >= len(_DTYPES):
                raise ValueError(f"an entry has the unknown type {code}")
            flat = torch.frombuffer(
                content, dtype=_DTYPES[code], count=math.prod(shape), offset=offset
            )
            tensors[name] = flat.view(shape)
            offset += flat.nbytes
        return tensors
