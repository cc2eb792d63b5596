"""Getting one answer from the engine, and what is said about it afterwards."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from bedplate import Delta, Engine, Output, SamplingParams
from bedplate.cli.terminal import note, write, write_dimmed


@dataclass(frozen=True, kw_only=True)
class Answer:
    output: Output
    first_token_seconds: float | None
    """From the request. None if no token was generated."""
    tokens_per_second: float | None
    """After the first token. None if there was no second."""


class Printer:
    """Prints a reply as it comes: its content to stdout, and its reasoning dimmed to stderr."""

    def __init__(self) -> None:
        self.has_started = False
        self.message = {"role": "assistant", "content": ""}
        """The assistant's turn, as far as it was printed."""
        self._is_reasoning = False

    def __call__(self, delta: Delta) -> None:
        self.has_started = True
        if delta.reasoning:
            earlier = self.message.get("reasoning_content", "")
            self.message["reasoning_content"] = earlier + delta.reasoning
            self._is_reasoning = True
            write_dimmed(delta.reasoning)
        if delta.content:
            if self._is_reasoning:
                self._is_reasoning = False
                note("\n")
            self.message["content"] += delta.content
            write(delta.content)


def opening_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def stream_answer(
    engine: Engine,
    prompt: str | list[int],
    params: SamplingParams,
    on_delta: Callable[[Delta], None],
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
            on_delta(delta)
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
