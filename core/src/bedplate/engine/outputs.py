"""The results that callers get: outputs, streamed deltas, memory readings and statistics."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from bedplate.plugin import BudgetItem, MemoryReading
from bedplate.plugin.reply import ToolCall, ToolCallDelta

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class Classification:
    """What a classifier or a reranker makes of one input."""

    label: str
    """The likeliest."""
    probabilities: dict[str, float]
    """Each label's, in the model's order."""
    logits: list[float]
    score: float
    """The likeliest label's probability or, if the model is published so, its logit."""
    num_tokens: int


@dataclass(frozen=True, kw_only=True)
class Logprob:
    """The log probabilities at one position, before any penalty, temperature or truncation."""

    token_id: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens there, likeliest first. `token_id` need not be among them."""


@dataclass(frozen=True, kw_only=True)
class Completion:
    """One of a request's `n` answers."""

    index: int
    text: str
    """The generated text, without the stop string or the token that ended it."""
    token_ids: list[int]
    """Every generated token, the one that ended it included."""
    finish_reason: FinishReason
    stop_reason: str | int | None
    """The member of `stop` or `stop_token_ids` that ended it, if one did."""
    logprobs: list[Logprob] | None
    """One for each of `token_ids`, if they were asked for."""
    content: str = ""
    """A chat's text without its reasoning and calls. For a plain prompt, all of `text`."""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    num_reasoning_tokens: int = 0
    """How many of `token_ids` were generated while the reasoning was open."""

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn in OpenAI's form, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message


@dataclass(frozen=True, kw_only=True)
class Output:
    """The answer to one prompt. Its properties are those of the first completion."""

    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprob | None] | None
    """One for each prompt token, if they were asked for. Nothing predicts the first: it is None."""
    num_cached_tokens: int
    """Prompt tokens that the prefix cache or the KV connector supplied."""
    completions: list[Completion]

    @property
    def text(self) -> str:
        return self.completions[0].text

    @property
    def content(self) -> str:
        return self.completions[0].content

    @property
    def reasoning(self) -> str:
        return self.completions[0].reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.completions[0].tool_calls

    @property
    def message(self) -> dict[str, Any]:
        return self.completions[0].message

    @property
    def token_ids(self) -> list[int]:
        return self.completions[0].token_ids

    @property
    def finish_reason(self) -> FinishReason:
        return self.completions[0].finish_reason

    @property
    def logprobs(self) -> list[Logprob] | None:
        return self.completions[0].logprobs


@dataclass(frozen=True, kw_only=True)
class Delta:
    """What one token added to a completion. A completion's deltas add up to it exactly."""

    index: int
    text: str
    """Empty while a character is incomplete or a stop string may be starting."""
    token_ids: list[int]
    logprobs: list[Logprob] | None
    finish_reason: FinishReason | None
    """Set in a completion's last delta."""
    stop_reason: str | int | None = None
    """The completion's `stop_reason`, in its last delta."""
    content: str = ""
    """This, `reasoning` and `tool_calls` hold back text that may be the start of a marker."""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Memory:
    """The device's memory now, and how the model's start divided it."""

    total_bytes: int
    free_bytes: int
    used_bytes: int
    """What the worker's process holds. On the host, that is all its resident memory."""
    items: tuple[BudgetItem, ...]
    """What the budget set aside before the cache was sized. Empty without a model."""
    cache_bytes: int
    """The size of the cache, or 0 while there is none."""
    ranks: tuple[MemoryReading, ...] = ()
    """A reading for each rank that is not lost. The other fields are the first rank's."""


@dataclass(frozen=True, kw_only=True)
class Stats:
    """The engine's load after its latest step, and its totals since the model was loaded."""

    running: int
    """Running sequences. A request has `n` of them."""
    waiting: int
    used_blocks: int
    """Blocks that sequences hold. Blocks that only the prefix cache keeps count as free."""
    total_blocks: int
    preemptions: int
    prompt_tokens: int
    """Counted once for each request, when it first runs."""
    cached_tokens: int
    """How many of `prompt_tokens` the prefix cache supplied."""
    generated_tokens: int
    drafted_tokens: int
    """Draft tokens of the `speculative` drafter that a step computed."""
    accepted_tokens: int
    """How many of `drafted_tokens` were right. Each saved its sequence a step."""
    encoded_tokens: int = 0
    """Image tokens that the encoder has made rows for. Those from its cache do not count."""
    lost_replicas: int = 0
    """Replicas that have failed, and that `restart_replicas` has not brought back."""
    counters: Mapping[str, int] = field(default_factory=dict)
    """The plugins' own totals, such as "compiles"."""
