"""A contender's side of the protocol. It needs only the standard library and numpy."""

from __future__ import annotations

import json
import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Generated(NamedTuple):
    token_ids: list[list[int]]
    """The new tokens of each prompt."""
    first_token_at: float
    """By `time.perf_counter`. It counts only where there is one prompt."""


class Contender(ABC):
    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def generate(self, prompts: list[list[int]], new_tokens: int) -> Generated:
        """Greedily continue each prompt by exactly this many tokens, starting from no cache."""

    @abstractmethod
    def logits(self, token_ids: list[int]) -> ArrayLike:
        """Return the logits after each token, `[tokens, vocab]`."""

    def time(self, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
        """Return the seconds to the first token and to the last."""
        started = time.perf_counter()
        token_ids, first_token_at = self.generate(prompts, new_tokens)
        seconds = time.perf_counter() - started
        if (counts := list(map(len, token_ids))) != [new_tokens] * len(prompts):
            raise SystemExit(f"Asked for {len(prompts)} × {new_tokens} tokens, but got {counts}.")
        return first_token_at - started, seconds

    def save_logits(self, token_ids: list[int], path: str) -> None:
        np.save(path, np.asarray(self.logits(token_ids), dtype=np.float32))


def serve(load: Callable[..., object]) -> None:
    """Call `load` with the keywords in argv, then the method that each line of stdin names."""
    # Whatever an engine prints must not be taken for a reply.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    contender: Any = load(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(contender, method)(*arguments)), file=replies)
