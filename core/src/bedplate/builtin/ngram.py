"""The `ngram` drafter: it proposes the tokens that followed the latest ones before."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

from pydantic import Field, model_validator

from bedplate.plugin import Config, Manifest, Options, hookimpl
from bedplate.plugin.experimental import Drafter

# How often a draft token is right after a match of 1, 2, ... tokens, as counted in the answers of
# SmolLM2-135M-Instruct. The last stands for longer matches too.
_USUAL_CHANCES = (0.15, 0.35, 0.5, 0.7, 0.7, 0.8, 0.8, 0.85, 0.85, 0.85, 0.9, 0.95)
# Each sequence refines those chances with a running mean, over at first few tokens and then more.
_FIRST_MEMORY, _LONGEST_MEMORY = 6, 20


class NgramOptions(Options):
    """The options `ngram.*`."""

    max_draft: int = Field(12, ge=1, le=64, description="Most tokens in one draft.")
    min_match: int = Field(1, ge=1, le=16, description="Fewest latest tokens that must recur.")
    max_match: int = Field(3, ge=1, le=16, description="Most latest tokens that are looked up.")

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min_match > self.max_match:
            raise ValueError(
                f"ngram.min_match={self.min_match} is above ngram.max_match={self.max_match}. "
                "Lower the one or raise the other"
            )
        return self


manifest = Manifest(contract=1, options=NgramOptions)


@hookimpl
def bedplate_drafter(config: Config) -> Callable[[], Drafter]:
    return partial(NgramDrafter, config.options(NgramOptions))


class NgramDrafter(Drafter):
    """Drafts one sequence by copying from an earlier match until that is wrong, then from another.

    It scores its prediction at every token, proposed or not. So it stops proposing where drafts
    fail, and learns at no cost when to start again.
    """

    def __init__(self, options: NgramOptions) -> None:
        self._max_draft = options.max_draft
        self._sizes = range(options.max_match, options.min_match - 1, -1)
        self._token_ids: list[int] = []
        self._latest_ends: dict[tuple[int, ...], int] = {}
        self._num_indexed = 0
        self._source = 0
        """The position that the next draft token is copied from."""
        self._match_len = 0
        """How many of the latest tokens equal those before `_source`. Zero means no match."""
        self._chances = list(_USUAL_CHANCES)
        self._memories = [_FIRST_MEMORY] * len(_USUAL_CHANCES)

    def propose(self, new_token_ids: Sequence[int], limit: int, min_chance: float) -> list[int]:
        for token in new_token_ids:
            if self._match_len:
                self._score(token)
            self._token_ids.append(token)
        if self._match_len < self._sizes[0]:
            self._look_up()
        if not self._match_len:
            return []
        count, chance = 0, 1.0
        while count < min(limit, self._max_draft):
            chance *= self._chances[self._grade(self._match_len + count)]
            if chance < min_chance:
                break
            count += 1
        # A copy that reaches the end of the sequence goes on into itself.
        period = len(self._token_ids) - self._source
        return [self._token_ids[self._source + offset % period] for offset in range(count)]

    def _score(self, token: int) -> None:
        is_right = self._token_ids[self._source] == token
        grade = self._grade(self._match_len)
        self._memories[grade] = min(self._memories[grade] + 1, _LONGEST_MEMORY)
        self._chances[grade] += (is_right - self._chances[grade]) / self._memories[grade]
        self._source += 1
        self._match_len = self._match_len + 1 if is_right else 0

    def _look_up(self) -> None:
        """Move to the latest of the longest matches, if it is longer than the present one."""
        token_ids, length = self._token_ids, len(self._token_ids)
        for size in self._sizes:
            # The n-gram at the very end waits for its next token, or it would find itself.
            for end in range(max(size, self._num_indexed), length):
                self._latest_ends[tuple(token_ids[end - size : end])] = end
        self._num_indexed = length
        for size in self._sizes:
            if self._match_len < size < length and (
                source := self._latest_ends.get(tuple(token_ids[-size:]))
            ):
                self._source, self._match_len = source, size
                return

    def _grade(self, match_len: int) -> int:
        return min(match_len, len(self._chances)) - 1
