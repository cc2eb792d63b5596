"""Sampling parameters, and the logits processors that plugins can add."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from pydantic import BeforeValidator, Field, StrictStr, ValidationError

from bedplate.plugin.errors import RequestError
from bedplate.plugin.settings import Integer, Number, UserInput, explain

if TYPE_CHECKING:
    from concurrent.futures import Future

    import numpy as np
    from numpy.typing import NDArray
    from tokenizers import Tokenizer

    from bedplate.plugin.reply import ReplySpec

LogitsProcessor: TypeAlias = "Callable[[Sequence[int], NDArray[np.float32]], None]"
"""Changes the next token's logits, `[vocab]`, in place, given the tokens generated so far.

`-inf` forbids a token. Called once for each token, on the engine's thread. An exception fails
only that request.
"""


class BackgroundProcessor(ABC):
    """A `LogitsProcessor` that does its slow work on its own thread, delaying no other request."""

    @abstractmethod
    def prepare(self, generated: Sequence[int]) -> Future[Any]:
        """Start the work for the token after `generated`, and return at once.

        Called after each token but the last; do the first token's work in the hook. The sequence
        is not scheduled until the future is done. If the work failed, raise from `__call__`.
        """

    @abstractmethod
    def __call__(self, generated: Sequence[int], logits: NDArray[np.float32]) -> None:
        """Change the logits in place, as any `LogitsProcessor` does."""


def as_plain(value: Any) -> Any:
    """Return a numpy or torch value as Python's own numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _refuse_inexact(value: Any) -> Any:
    value = as_plain(value)
    if isinstance(value, bool | float):
        raise ValueError("a token id should be an integer")
    return value


def _one_or_many(value: Any) -> Any:
    return (value,) if isinstance(value, str) else value


_TokenId = Annotated[int, Field(ge=0), BeforeValidator(_refuse_inexact)]
_Stop = Annotated[StrictStr, Field(min_length=1, max_length=1024)]
_Salt = Annotated[StrictStr, Field(min_length=1, max_length=1024)]
_Alternatives = Annotated[Integer, Field(ge=0, le=128)]


class SamplingParams(UserInput):
    """How to choose a request's tokens, and when to stop. None for any field means its default.

    The checkpoint's own defaults, `Plan.sampling_defaults`, take the place of those below in
    fields that were not given. A value that is invalid, or a name that is unknown, raises
    `RequestError`.
    """

    max_tokens: Annotated[Integer, Field(ge=0, lt=2**63)] | None = None
    """None runs to the end of the context. Zero only scores the prompt."""
    min_tokens: Annotated[Integer, Field(ge=0, lt=2**63)] = 0
    """No end token, stop token or stop string acts until this many are generated."""
    thinking_token_budget: Annotated[Integer, Field(ge=0, lt=2**63)] | None = None
    """In a chat, the engine ends the model's reasoning after this many tokens."""
    temperature: Annotated[Number, Field(ge=0)] = 1.0
    """Zero, or anything below 1e-5, is greedy."""
    top_k: Annotated[Integer, Field(ge=-1)] = 0
    """0 and -1 keep every token, as does a number above the vocabulary's size."""
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    min_p: Annotated[Number, Field(ge=0, le=1)] = 0.0
    seed: Annotated[Integer, Field(ge=-(2**63), lt=2**64)] | None = None
    n: Annotated[Integer, Field(ge=1, le=128)] = 1
    """How many completions to make."""
    repetition_penalty: Annotated[Number, Field(gt=0)] = 1.0
    """Acts on tokens of the prompt and the output; the other two penalties, on the output's."""
    presence_penalty: Annotated[Number, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[Number, Field(ge=-2, le=2)] = 0.0
    logit_bias: dict[_TokenId, Annotated[Number, Field(ge=-1e9, le=1e9)]] = Field(
        default_factory=dict
    )
    stop: Annotated[tuple[_Stop, ...], Field(max_length=64), BeforeValidator(_one_or_many)] = ()
    """A string or several. The text ends before the first that appears."""
    stop_token_ids: Annotated[tuple[_TokenId, ...], BeforeValidator(as_plain)] = ()
    ignore_eos: bool = False
    logprobs: _Alternatives | None = None
    """Report each generated token's log probability, and those of this many likeliest tokens."""
    prompt_logprobs: _Alternatives | None = None
    """The same for the prompt's tokens."""
    skip_special_tokens: bool = True
    cache_salt: _Salt | None = Field(default=None, repr=False)
    """A secret. Only requests with the same salt reuse each other's cached prompts."""
    adapter: Annotated[StrictStr, Field(min_length=1, max_length=1024)] | None = None
    """The name of one of the engine's LoRA adapters. None runs the base model."""
    extra: dict[str, Any] = Field(default_factory=dict)
    """Arguments for logits processors, by plugin name."""

    def __init__(self, /, **values: Any) -> None:
        fields = type(self).model_fields
        given = {
            name: value for name, value in values.items() if value is not None or name not in fields
        }
        try:
            super().__init__(**given)
        except ValidationError as error:
            raise RequestError(*explain(error, type(self), "sampling parameter")) from None
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens={self.min_tokens} is above max_tokens={self.max_tokens}. "
                "Lower the one or raise the other.",
                "min_tokens",
            )


@dataclass(frozen=True, kw_only=True)
class SequenceStart:
    """What a logits processor may need to know about its sequence."""

    prompt_token_ids: Sequence[int]
    end_token_ids: frozenset[int]
    """The tokens that end the sequence."""
    vocab_size: int
    """The length of the logits, which may exceed the tokenizer's vocabulary."""
    tokenizer: Tokenizer | None
    """The engine's own tokenizer, so do not change it. None if the checkpoint has none."""
    reply: ReplySpec | None = None
    """How a chat's reply is written, and which tools it may call. None for a plain prompt."""
