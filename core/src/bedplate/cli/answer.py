"""Getting one answer from the engine, and what is said about it afterwards."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from bedplate import Engine, Output, SamplingParams


@dataclass(frozen=True, kw_only=True)
class Answer:
    output: Output
    first_token_seconds: float | None
    """From the request. None if no token was generated."""
    tokens_per_second: float | None
    """After the first token. None if there was no second."""


def opening_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def stream_answer(
    engine: Engine, prompt: str | list[int], params: SamplingParams, on_text: Callable[[str], None]
) -> Answer:
    started = time.perf_counter()
    first, last, later_tokens = None, started, 0
    with engine.stream(prompt, params) as stream:
        for delta in stream:
            last = time.perf_counter()
            if first is not None:
                later_tokens += len(delta.token_ids)
            elif delta.token_ids:
                first = last
            on_text(delta.text)
    assert stream.output
    return Answer(
        output=stream.output,
        first_token_seconds=None if first is None else first - started,
        tokens_per_second=later_tokens / (last - first) if first and later_tokens else None,
    )


def explain_cut(engine: Engine, params: SamplingParams) -> str:
    """Return why an answer whose `finish_reason` is "length" ended."""
    if params.max_tokens is not None:
        return f"The answer was cut at --max-tokens {params.max_tokens}."
    return f"The answer was cut where the context of {engine.plan.max_model_len} tokens ends."
