"""Generated tokens to text, a token at a time."""

from __future__ import annotations

import codecs
from collections.abc import Sequence

from bedplate.engine.tokenizer import Tokenizer


class Detokenizer:
    """Turns tokens into the text that they add to a prompt, in whole characters."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], *, skip_special_tokens: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_tokens if skip_special_tokens else {}
        self._starts_text = all(token in self._skipped for token in prompt)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        data = self._tokenizer.token_bytes(token, starts_text=self._starts_text)
        self._starts_text = False
        return self._utf8.decode(data)

    @property
    def is_mid_character(self) -> bool:
        return bool(self._utf8.getstate()[0])

    def flush(self) -> str:
        """Return U+FFFD if a character was left incomplete."""
        return self._utf8.decode(b"", final=True)
