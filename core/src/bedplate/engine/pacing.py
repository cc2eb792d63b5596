"""Limits the prompt tokens in a step for which another caller's next token is waiting.

How many prompt tokens cost as much as a decode step depends on the device, the model and its
quantisation: a few on a CPU, hundreds on a card. So both are timed as steps run.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

# A step with prompts should last this many decode steps. Each further step reads the weights
# again, so cutting prompts this finely adds at most a twentieth to their time.
_DECODES_PER_STEP = 20
# A decode step counts as the shortest of the latest few, since noise and compiling only add time.
_FEWEST_TIMINGS, _MOST_TIMINGS = 3, 8
# The depth at which attention doubles a token's cost. It is deeper even in the smallest models,
# so the error is towards a short step, which is then timed.
_DOUBLING_DEPTH = 512


class Price(NamedTuple):
    """The seconds per prompt token in one step, and the tokens' mean position in their prompts."""

    seconds: float
    depth: float

    def at(self, depth: float) -> float:
        """Return the most that a token should cost at this depth."""
        return self.seconds * max(1, (_DOUBLING_DEPTH + depth) / (_DOUBLING_DEPTH + self.depth))


class Allowance:
    """The time that is left for prompts in one step. The first gets `min_tokens` regardless."""

    def __init__(self, seconds: float, price: Price, min_tokens: int) -> None:
        self._seconds = seconds
        self._price = price
        self._min_tokens = min_tokens

    @property
    def is_spent(self) -> bool:
        return self._seconds <= 0 and not self._min_tokens

    def take(self, start: int, wanted: int) -> int:
        """Spend it on up to `wanted` tokens from position `start`. Return how many: one or more."""
        most = min(wanted, self._seconds / self._price.at(start))
        price = self._price.at(start + most / 2)
        count = min(wanted, max(math.floor(self._seconds / price), self._min_tokens, 1))
        self._seconds = max(0, self._seconds - count * price) if count == wanted else 0
        self._min_tokens = 0
        return count


class Pacer:
    """Times the steps of one replica, or of all that step together, and gives out allowances."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._price: Price | None = None
        self._timings: defaultdict[int, deque[float]] = defaultdict(
            lambda: deque(maxlen=_MOST_TIMINGS)
        )
        """The latest decode steps' seconds, by the bit length of their number of sequences."""
        self._num_prompt_events = 0

    def allowance(self, num_decoding: int) -> Allowance:
        timings = self._timings[num_decoding.bit_length()]
        price = self._price or Price(math.inf, 0)
        if len(timings) < _FEWEST_TIMINGS:
            return Allowance(0, price, min_tokens=1)  # That makes it a decode step, to be timed.
        return Allowance(_DECODES_PER_STEP * min(timings), price, min_tokens=2)

    def start(self, spans: Iterable[tuple[int, int]], num_decoding: int) -> Callable[[], None]:
        """Time a step, given where each chunk starts and ends. Call the result once it has run."""
        if prompts := [(start, end) for start, end in spans if end - start > 1]:
            self._num_prompt_events += 1
            return partial(self._end_prompts, self._clock(), prompts)
        return partial(self._end_decodes, self._clock(), num_decoding, self._num_prompt_events)

    def _end_prompts(self, started: float, prompts: list[tuple[int, int]]) -> None:
        self._num_prompt_events += 1
        count = sum(end - start for start, end in prompts)
        depth = sum(end**2 - start**2 for start, end in prompts) / (2 * count)
        if (seconds := self._clock() - started) > 0:
            self._price = Price(seconds / count, depth)

    def _end_decodes(self, started: float, num_decoding: int, num_prompt_events: int) -> None:
        # If a step with prompts began or ended meanwhile, this one may have waited for it.
        if num_prompt_events == self._num_prompt_events:
            self._timings[num_decoding.bit_length()].append(self._clock() - started)
