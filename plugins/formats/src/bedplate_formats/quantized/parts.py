"""The stored tensors that make up one quantised weight, and checked access to them."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from bedplate.plugin import ModelError
from bedplate.plugin.experimental import StoredTensor

if TYPE_CHECKING:
    from torch import Tensor

FLOATS = ("F32", "BF16", "F16")
INDICES = ("I32", "I64")


class Listing:
    """A checkpoint's tensors by name."""

    def __init__(self, tensors: Iterable[StoredTensor]) -> None:
        self.tensors = {tensor.name: tensor for tensor in tensors}
        self._headers: dict[Path, tuple[int, dict[str, Any]]] = {}

    def read_bytes(self, tensor: StoredTensor, most: int | None = None) -> bytes:
        """Return the content of a small tensor, or the start of any, without torch."""
        try:
            with tensor.path.open("rb") as file:
                if tensor.path not in self._headers:  # The core has validated it.
                    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                    self._headers[tensor.path] = file.tell(), header
                base, header = self._headers[tensor.path]
                start, end = header[tensor.name]["data_offsets"]
                file.seek(base + start)
                return file.read(min(end - start, most or end))
        except (OSError, ValueError, KeyError) as error:
            raise ModelError(f"Cannot read {tensor}: {error}. Download it again.") from error


@dataclass(frozen=True, kw_only=True)
class Parts:
    """The tensors whose names are `stem` and one of `suffixes`. Some may be absent."""

    name: str
    """That of the weight which they make."""
    stem: str
    suffixes: Sequence[str]
    codes: StoredTensor
    listing: Listing

    def get(self, suffix: str) -> StoredTensor | None:
        return self.listing.tensors.get(self.stem + suffix)

    def require(self, suffix: str) -> StoredTensor:
        if tensor := self.get(suffix):
            return tensor
        raise damaged(self.codes, f"is quantised, but {self.stem + suffix!r} is missing")

    def read(self, suffix: str, dtypes: Collection[str], shape: Sequence[int]) -> Tensor:
        """Return a part, once its header shows this shape and one of these types."""
        tensor = self.require(suffix)
        if tensor.dtype not in dtypes:
            raise damaged(tensor, f"has the type {tensor.dtype}, not {' or '.join(dtypes)}")
        if 0 in tensor.shape:
            raise damaged(tensor, "is empty")
        if tensor.shape != tuple(shape):
            raise damaged(tensor, f"has the shape {list(tensor.shape)}, not {list(shape)}")
        return cast("Tensor", tensor.read())

    def matrix_shape(self, suffix: str) -> tuple[int, int]:
        """Return the shape of a part that must have two axes."""
        tensor = self.require(suffix)
        if len(tensor.shape) != 2 or 0 in tensor.shape:
            raise damaged(tensor, f"has the shape {list(tensor.shape)}, which is no matrix")
        return tensor.shape[0], tensor.shape[1]


def claim_qweight(tensor: StoredTensor, listing: Listing, suffixes: Sequence[str]) -> Parts | None:
    """Return a layer's parts if this is its `qweight`, as AWQ and GPTQ call their codes."""
    if not tensor.name.endswith(".qweight"):
        return None
    stem = tensor.name.removesuffix("qweight")
    return Parts(name=stem + "weight", stem=stem, suffixes=suffixes, codes=tensor, listing=listing)


def damaged(tensor: StoredTensor, problem: str) -> ModelError:
    """Return the error for a part that is wrong. `problem` follows its name, as in "is empty"."""
    return ModelError(
        f"The tensor {tensor} {problem}. Check that config.json and the weights belong together, "
        "or download them again."
    )
