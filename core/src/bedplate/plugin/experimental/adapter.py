"""LoRA adapters, as a plugin reads them from their files."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from bedplate.plugin.experimental.checkpoint import Checkpoint

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class LowRank(NamedTuple):
    """A change of `up @ down` to a matrix, with any scaling folded in."""

    down: NDArray[np.float32]
    """`[rank, inputs]`. An embedding has an input for each token id."""
    up: NDArray[np.float32]
    """`[outputs, rank]`."""


@dataclass(frozen=True, kw_only=True)
class StoredAdapter:
    """An adapter's values, by the names that transformers gives the base model's tensors."""

    linear: Mapping[str, LowRank]
    """The changes to linear layers and to the head."""
    embeddings: Mapping[str, LowRank]
    copies: Mapping[str, NDArray[np.float32]]
    """Whole tensors that were saved beside them. The core refuses one that is not the base's."""


class AdapterCheckpoint(Checkpoint):
    """An adapter's files. The core downloads `files`, and then calls only `read`."""

    @abstractmethod
    def read(self) -> StoredAdapter:
        """Return copies of the values, without importing torch. Raise `ModelError`."""
