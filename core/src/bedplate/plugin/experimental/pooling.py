"""How an embedding model turns a text into one vector, and a classifier into its logits."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    """What happens to a text before the model, and to its hidden states after it."""

    pool: Callable[[NDArray[np.float32], int], NDArray[np.float32]]
    """Returns the vector, given the states `[tokens, output_size]` and the first token to pool."""
    prefix: str = ""
    """Goes before each text."""
    named_prefixes: Mapping[str, str] = field(default_factory=dict)
    """Those that a caller may choose in its place, such as "query"."""
    pools_prefix: bool = True
    """If false, the first token to pool is the one after the prefix."""
    lowercases: bool = False
    max_tokens: int | None = None
    """The default `max_model_len`, if the model was trained on fewer positions than it has."""
    max_tokens_reason: str = "the model was trained on no more"
    """What `bedplate plan` says about that."""
    normalises: bool = False
    """Vectors have the length 1, and so must those that are cut to fewer dimensions."""
    is_multi_label: bool = False
    """A classifier's labels do not exclude each other, so each has a sigmoid of its own."""
    scores_are_logits: bool = False
    """A reranker's score is its logit, and not the sigmoid of that."""
    padding_token: int | None = None
    """The model was trained without any of these at the end of an input."""
