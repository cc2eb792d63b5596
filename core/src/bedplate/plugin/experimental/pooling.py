"""How an embedding model turns a text into one vector."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    """What happens to a text before the model, and to its hidden states after it."""

    pool: Callable[[NDArray[np.float32], int], NDArray[np.float32]]
    """Returns the vector, given the states `[tokens, hidden_size]` and the first token to pool."""
    prefix: str = ""
    """Goes before each text."""
    pools_prefix: bool = True
    """If false, the first token to pool is the one after the prefix."""
    lowercases: bool = False
    max_tokens: int | None = None
    """The default `max_model_len`, if the model was trained on fewer positions than it has."""
    max_tokens_reason: str = "the model was trained on no more"
    """What `bedplate plan` says about that."""
