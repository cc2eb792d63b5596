"""What is timed. Every engine gets the same token ids."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import TypeAlias

Timer: TypeAlias = Callable[[list[list[int]], int], float]
"""Returns the seconds that an engine took to continue each prompt by this many tokens."""


def prompts(count: int, length: int) -> list[list[int]]:
    generator = random.Random(length)
    return [[generator.randrange(100, 30000) for _ in range(length)] for _ in range(count)]


def decode(time: Timer) -> float:
    """One request, 128 tokens in and 128 out, less the time to the first."""
    return 127 / (time(prompts(1, 128), 128) - time(prompts(1, 128), 1))


def prefill(time: Timer) -> float:
    """One request of 512 tokens."""
    return 512 / time(prompts(1, 512), 1)


def batch(time: Timer) -> float:
    """16 requests, 128 in and 128 out each: output tokens over the whole time."""
    return 16 * 128 / time(prompts(16, 128), 128)


WORKLOADS = {workload.__name__: workload for workload in (decode, prefill, batch)}
