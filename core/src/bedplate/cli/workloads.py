"""What `bedplate bench` and the project's benchmarks time, and how a time becomes a rate."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal, NamedTuple


class Timing(NamedTuple):
    """Seconds from the request."""

    first_token_seconds: float
    last_token_seconds: float


@dataclass(frozen=True)
class Workload:
    """Requests that arrive together, and are each continued by exactly `new_tokens`."""

    name: str
    requests: int
    prompt_tokens: int
    new_tokens: int
    counts: Literal["prompt", "later", "output"]
    """The prompt until the first new token; the tokens after that one; or all new tokens."""

    def __str__(self) -> str:
        return f"{self.requests} × {self.prompt_tokens} in, {self.new_tokens} out"

    def prompts(self, vocab_size: int, seed: int) -> list[list[int]]:
        """Return random token ids. With a new seed for each run, no cache can have seen them."""
        generator = random.Random(f"{self} {seed}")
        return [
            generator.choices(range(vocab_size), k=self.prompt_tokens) for _ in range(self.requests)
        ]

    def rate(self, timing: Timing) -> float:
        """Return tokens per second."""
        first, last = timing
        if self.counts == "prompt":
            return self.requests * self.prompt_tokens / first
        if self.counts == "later":
            return self.requests * (self.new_tokens - 1) / (last - first)
        return self.requests * self.new_tokens / last

    def within(self, context: int) -> Workload:
        """Return the workload cut in proportion to fit a context of `SHORTEST_CONTEXT` or more."""
        whole = self.prompt_tokens + self.new_tokens
        if whole <= context:
            return self
        new_tokens = max(1, self.new_tokens * context // whole)
        return replace(self, prompt_tokens=context - new_tokens, new_tokens=new_tokens)


DECODE = Workload("decode", 1, 128, 128, "later")
PREFILL = Workload("prefill", 1, 512, 1, "prompt")
BATCH = Workload("batch", 16, 128, 128, "output")
WORKLOADS = (DECODE, PREFILL, BATCH)

SHORTEST_CONTEXT = 4
"""With less, decode would have no token after its first."""


def format_figure(value: float) -> str:
    """Return a figure with about three digits that matter."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def format_spread(values: Sequence[float]) -> str:
    """Return the median, and the range if there is more than one value."""
    middle, least, most = map(format_figure, (median(values), min(values), max(values)))
    return middle if len(values) == 1 else f"{middle} ({least}-{most})"
