"""One entry's bytes: a line with the version and a checksum, then a safetensors file."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

VERSION = 2
"""It is part of every key. Raise it when the same checkpoint gives other keys or values."""


def encode(key: str, tensors: Mapping[str, Tensor]) -> bytes:
    copies = {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
    body = save(copies)
    return b"\n".join((_first_line(key, body), body))


def decode(
    key: str, content: bytes, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Tensor] | None:
    """Return None unless it is whole, and was written for this key."""
    line, _, body = content.partition(b"\n")
    if line != _first_line(key, body):
        return None
    try:
        tensors = load(body)
    except SafetensorError:
        return None
    return tensors if {name: x.shape for name, x in tensors.items()} == shapes else None


def _first_line(key: str, body: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(body)
    return f"bedplate-kv {VERSION} {digest.hexdigest()}".encode()
