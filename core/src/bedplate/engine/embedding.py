"""Requests for embeddings: an input's hidden states are pooled into a vector on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from bedplate.engine.request import LogitsRequest
from bedplate.engine.sampler import Floats
from bedplate.plugin.experimental import PoolingConfig

if TYPE_CHECKING:
    from torch import Tensor


class EmbeddingRequest(LogitsRequest):
    """A request for one input's vector. An encoder's rows of logits are its hidden states."""

    def __init__(
        self, prompt: list[int], hidden_size: int, pooling: PoolingConfig, num_unpooled: int
    ) -> None:
        super().__init__(prompt, hidden_size)
        self._pooling = pooling
        self._first_pooled = min(num_unpooled, len(prompt) - 1)

    def result(self) -> Floats:
        return self._pooling.pool(super().result(), self._first_pooled)


def as_matrix(vectors: Sequence[Floats]) -> Tensor:
    import torch

    return torch.from_numpy(np.stack(vectors))
