"""Tensors as views of safetensors files."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from bedplate.models.headers import StoredTensor

if TYPE_CHECKING:
    from torch import Tensor

_MOST_MAPPED_BYTES = 16 << 20


class MappedReader:
    """Gives views of mapped files. A mapping lasts as long as the reader or a view holds it."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._file: Any = None
        self._mapped_bytes = 0

    def read(self, stored: StoredTensor) -> Tensor:
        # Pages once read count as resident until they are unmapped, so map afresh now and then.
        # Not for every tensor, since that parses the header again.
        if stored.path != self._path or self._mapped_bytes > _MOST_MAPPED_BYTES:
            self._file = safe_open(stored.path, framework="pt")
            self._path, self._mapped_bytes = stored.path, 0
        tensor: Tensor = self._file.get_tensor(stored.name)
        self._mapped_bytes += tensor.nbytes
        return tensor
