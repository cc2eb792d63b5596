"""Requests for embeddings and classifications: an input's rows are pooled on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bedplate.engine.outputs import Classification
from bedplate.engine.request import LogitsRequest
from bedplate.engine.sampler import Floats
from bedplate.plugin.experimental import PoolingConfig

if TYPE_CHECKING:
    from torch import Tensor


class EmbeddingRequest(LogitsRequest):
    """A request for one input's vector. An encoder's rows of logits are its hidden states."""

    def __init__(
        self,
        prompt: list[int],
        hidden_size: int,
        pooling: PoolingConfig,
        num_unpooled: int,
        dimensions: int | None,
    ) -> None:
        super().__init__(prompt, hidden_size)
        self._pooling, self._dimensions = pooling, dimensions
        self._first_pooled = min(num_unpooled, len(prompt) - 1)

    def result(self) -> Floats:
        whole = self._pooling.pool(super().result(), self._first_pooled)
        vector = whole[: self._dimensions]
        if len(vector) < len(whole) and self._pooling.normalises:
            return vector / max(np.linalg.norm(vector), np.float32(1e-12))
        return vector


class ClassificationRequest(LogitsRequest):
    """A request for the labels' probabilities. Each of its rows has a logit for each label."""

    def __init__(self, prompt: list[int], labels: Sequence[str], pooling: PoolingConfig) -> None:
        length = len(prompt)
        while length > 1 and prompt[length - 1] == pooling.padding_token:
            length -= 1
        super().__init__(prompt[:length], len(labels))
        self._labels, self._pooling = labels, pooling

    def result(self) -> Any:
        logits = self._pooling.pool(super().result(), 0).astype(np.float64)
        is_each_alone = len(logits) == 1 or self._pooling.is_multi_label
        totals = np.logaddexp(logits, 0) if is_each_alone else np.logaddexp.reduce(logits)
        shares, best = np.exp(logits - totals), int(logits.argmax())
        return Classification(
            label=self._labels[best],
            probabilities=dict(zip(self._labels, shares.tolist(), strict=True)),
            logits=logits.tolist(),
            score=float((logits if self._pooling.scores_are_logits else shares)[best]),
            num_tokens=len(self.prompt),
        )


def as_matrix(vectors: Sequence[Floats]) -> Tensor:
    import torch

    return torch.from_numpy(np.stack(vectors))
