"""Truncates prompts as `truncate_prompt_tokens` asks, for completions and chat."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AfterValidator

from bedplate import AsyncEngine
from bedplate_server.api.errors import ApiError, renaming_params

MAX_TEXT_CHARACTERS = 2_000_000
"""The longest text that is tokenized in one call, regardless of the context's length."""
MAX_PROMPT_TOKENS = 1_000_000
"""The limit where a prompt need not fit the context: to count, detokenize or truncate it."""

Side = Literal["left", "right"]


def _check_length(length: int) -> int:
    if length < 1 and length != -1:
        raise ValueError("should be a number of tokens above 0, or -1 for as many as fit")
    return length


TruncationLength = Annotated[int, AfterValidator(_check_length)]


@dataclass(frozen=True)
class Truncation:
    """The length to cut a prompt to, and from which side."""

    max_prompt_len: int
    side: Side
    """The side that loses tokens."""

    def cut(self, token_ids: Sequence[int], num_reserved: int = 0) -> Sequence[int]:
        room = self.max_prompt_len - num_reserved
        return token_ids[-room:] if self.side == "left" else token_ids[:room]

    async def cut_text(
        self, engine: AsyncEngine, text: str, add_special_tokens: bool
    ) -> Sequence[int] | None:
        """Tokenize and truncate a text, or return None if it fits as it is.

        Tokens that the tokenizer adds, such as BOS, are always kept.
        """
        kept = text[-MAX_TEXT_CHARACTERS:] if self.side == "left" else text[:MAX_TEXT_CHARACTERS]
        with renaming_params({"text": "prompt"}):
            token_ids = await engine.tokenize(kept, add_special_tokens=False)
            before, after = await _added_tokens(engine) if add_special_tokens else ([], [])
        num_added = len(before) + len(after)
        if len(token_ids) + num_added <= self.max_prompt_len:
            return None
        if num_added >= self.max_prompt_len:
            raise ApiError(
                f"A text cut to {self.max_prompt_len} tokens would hold only special tokens. "
                f"Truncate to {num_added + 1} or more.",
                "truncate_prompt_tokens",
            )
        return [*before, *self.cut(token_ids, num_added), *after]


async def _added_tokens(engine: AsyncEngine) -> tuple[list[int], list[int]]:
    """Return the tokens that the tokenizer puts before and after any text."""
    bare = await engine.tokenize("a", add_special_tokens=False)
    whole = await engine.tokenize("a")
    start = next(at for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)
    return whole[:start], whole[start + len(bare) :]
