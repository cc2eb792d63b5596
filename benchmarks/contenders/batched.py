"""What llama.cpp and its fork share: the caller sizes a context, and fills each step's batch."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from benchmarks.contenders.serving import Contender, Generated

_CONTEXT_MULTIPLE = 256  # They round the cache to this.


class Row(NamedTuple):
    token_id: int
    position: int
    sequence: int
    wants_logits: bool


class BatchedContender(Contender):
    _shape = (0, 0)

    @abstractmethod
    def replace_context(self, sequences: int, tokens: int) -> None:
        """Make a context for this many tokens in all."""

    @abstractmethod
    def clear_cache(self) -> None: ...

    @abstractmethod
    def decode(self, rows: Sequence[Row]) -> NDArray[np.float32]:
        """Return a view of the logits of the rows that want them."""

    def time(self, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
        self._make_room(len(prompts), max(map(len, prompts)) + new_tokens)
        return super().time(prompts, new_tokens)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> Generated:
        rows = [
            Row(token_id, position, sequence, position == len(prompt) - 1)
            for sequence, prompt in enumerate(prompts)
            for position, token_id in enumerate(prompt)
        ]
        # numpy's argmax reads the logits in place, and is quicker than llama.cpp's greedy sampler.
        steps = [self.decode(rows).argmax(axis=1).tolist()]
        first_token_at = time.perf_counter()
        for step in range(new_tokens - 1):
            rows = [
                Row(token_id, len(prompts[sequence]) + step, sequence, True)
                for sequence, token_id in enumerate(steps[-1])
            ]
            steps.append(self.decode(rows).argmax(axis=1).tolist())
        return Generated([list(tokens) for tokens in zip(*steps, strict=True)], first_token_at)

    def logits(self, token_ids: list[int]) -> ArrayLike:
        self._make_room(1, len(token_ids))
        return self.decode([Row(token, at, 0, True) for at, token in enumerate(token_ids)])

    def _make_room(self, sequences: int, tokens_each: int) -> None:
        """Leave an empty context that just fits, as a user would size it. This is not timed."""
        shape = sequences, sequences * -(-tokens_each // _CONTEXT_MULTIPLE) * _CONTEXT_MULTIPLE
        if shape != self._shape:
            self.replace_context(*shape)
            self._shape = shape
            # A new context's first call pays for touching its buffers.
            self.decode([Row(0, at, 0, at == 0) for at in range(_CONTEXT_MULTIPLE // 8)])
        self.clear_cache()
