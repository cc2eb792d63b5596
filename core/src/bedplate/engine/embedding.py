"""Texts on their way to vectors. Pooling is done on the host, one sequence at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from bedplate.checkpoint.recipe import Recipe
from bedplate.engine.request import LogitsRequest
from bedplate.engine.sampler import Floats
from bedplate.engine.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch import Tensor


class EmbeddingRequest(LogitsRequest):
    def __init__(self, prompt: list[int], hidden_size: int, recipe: Recipe) -> None:
        super().__init__(prompt, hidden_size)
        self._recipe = recipe

    def result(self) -> Floats:
        states, recipe = super().result(), self._recipe
        first = min(recipe.unpooled_tokens, len(states) - 1)
        vector = np.concatenate([_pool(states[first:], first, mode) for mode in recipe.modes])
        for module in recipe.modules:
            vector = module(vector)
        return vector[: recipe.most_features]


def encode_text(
    tokenizer: Tokenizer, recipe: Recipe, text: str, limit: int
) -> tuple[list[int], bool]:
    """Return at most `limit` tokens of a text to embed, and whether it had more."""
    return tokenizer.encode_truncated(recipe.prefix + text, limit, lowercases=recipe.lowercases)


def as_matrix(vectors: Sequence[Floats]) -> Tensor:
    import torch

    return torch.from_numpy(np.stack(vectors))


def _pool(states: Floats, first: int, mode: str) -> Floats:
    """Pool the states of the tokens from position `first` on."""
    count = len(states)
    match mode:
        case "cls":
            pooled = states[0]
        case "lasttoken":
            pooled = states[-1]
        case "max":
            pooled = states.max(axis=0)
        case "weightedmean":
            weights = np.arange(first + 1, first + count + 1, dtype=np.float32)
            pooled = (states * weights[:, None]).sum(axis=0) / weights.sum()
        case _:
            pooled = states.sum(axis=0) / np.float32(count if mode == "mean" else count**0.5)
    return cast(Floats, pooled)
