"""What `bedplate bench` and the project's benchmarks time, and how a time becomes a rate."""

from __future__ import annotations

import random
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal, NamedTuple

import bedplate


class Timing(NamedTuple):
    """When the first and the last token arrived, in seconds from the request."""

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
    """Which tokens the rate counts: the prompt, the output after its first token, or all output."""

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
"""The shortest context that can be timed. With less, decode would have no second token."""


def time_requests(
    engine: bedplate.Engine,
    prompts: list[list[int]],
    new_tokens: int,
    adapters: Collection[str] = (),
) -> Timing:
    """Time exactly `new_tokens` greedy tokens for each prompt, as a caller of the engine sees it.

    Only a lone request is streamed. The tokens of several all arrive at the end. The requests
    take any `adapters` in turn.
    """
    # Of a checkpoint's sampling defaults, only the penalty would act on greedy decoding.
    plain = bedplate.SamplingParams(
        max_tokens=new_tokens, temperature=0, repetition_penalty=1, ignore_eos=True
    )
    kinds = [plain.model_copy(update={"adapter": name}) for name in adapters] or [plain]
    params = [kinds[number % len(kinds)] for number in range(len(prompts))]
    started = time.perf_counter()
    if len(prompts) == 1:
        with engine.stream(prompts[0], params[0]) as stream:
            arrivals = [time.perf_counter() for delta in stream if delta.token_ids]
        assert stream.output
        outputs = [stream.output]
    else:
        outputs = engine.generate(prompts, params)
        arrivals = [time.perf_counter()]
    if (fewest := min(len(output.token_ids) for output in outputs)) != new_tokens:
        raise bedplate.EngineError(
            f"A request ended after {fewest} of its {new_tokens} tokens, so its time says nothing. "
            "Disable the plugin that ends it."
        )
    return Timing(arrivals[0] - started, arrivals[-1] - started)


def format_figure(value: float) -> str:
    """Return a figure with about three significant digits."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def format_spread(values: Sequence[float]) -> str:
    """Return the median, and the range if there is more than one value."""
    middle, least, most = map(format_figure, (median(values), min(values), max(values)))
    return middle if len(values) == 1 else f"{middle} ({least}-{most})"
