"""Follows one chat sequence token by token: feeds its parser, and keeps its thinking budget."""

from __future__ import annotations

from collections import deque

from bedplate.builtin.chat.reply.parser import ReplyParser
from bedplate.plugin import ReplySpec
from bedplate.plugin.experimental import LoadedTokenizer, Reply, ReplyDelta, ReplyReader


class TokenReader(ReplyReader):
    """Feeds a sequence's tokens to a parser, and closes its reasoning once `budget` is spent."""

    def __init__(
        self,
        spec: ReplySpec,
        tokenizer: LoadedTokenizer,
        *,
        skips_special: bool,
        budget: int | None,
    ) -> None:
        self._parser = ReplyParser(
            spec, special=tokenizer.special_tokens, skips_special=skips_special
        )
        self._num_reasoning_tokens = 0
        self._budget = budget
        self._closing_ids: list[int] = []
        if budget is not None and spec.format.reasoning:
            closing = spec.format.reasoning.split("$reasoning")[1].rstrip()
            self._closing_ids = tokenizer.backend.encode(closing, add_special_tokens=False).ids
        self._num_closed = 0  # How many of the closing ids were just generated, forced or not.
        # Text that may yet become a stop string: each token's, with its marker if it is one.
        self._held: deque[tuple[str, str | None]] = deque()

    def forced_token(self) -> int | None:
        """Return the next token of the reasoning's end, if its budget is spent."""
        is_spent = self._budget is not None and self._num_reasoning_tokens >= self._budget
        if not self._parser.is_reasoning:
            self._num_closed = 0
        elif is_spent and self._num_closed < len(self._closing_ids):
            return self._closing_ids[self._num_closed]
        return None

    def push(self, token: int | None, text: str) -> None:
        self._num_reasoning_tokens += self._parser.is_reasoning
        if left := self._closing_ids[self._num_closed :]:
            begins_anew = token == self._closing_ids[0]
            self._num_closed = self._num_closed + 1 if token == left[0] else int(begins_anew)
        marker = None if token is None else self._parser.marker_characters.get(token)
        self._held.append((text, marker))

    def release(self, size: int, *, is_last: bool, is_cut: bool) -> ReplyDelta:
        released = ""
        while self._held and len(self._held[0][0]) <= size:
            text, marker = self._held.popleft()
            released += marker or text
            size -= len(text)
        if size and (is_last or self._held[0][1] is None):
            text = self._held.popleft()[0]
            released += text[:size]
            self._held.appendleft((text[size:], None))
        elif size:  # A marker goes whole, once the rest of its text is released too.
            text, marker = self._held.popleft()
            self._held.appendleft((text[size:], marker))
        return self._parser.feed(released, is_last=is_last, is_cut=is_cut)

    def result(self) -> Reply:
        return Reply(
            content=self._parser.content,
            reasoning=self._parser.reasoning,
            tool_calls=self._parser.tool_calls,
            num_reasoning_tokens=self._num_reasoning_tokens,
        )
