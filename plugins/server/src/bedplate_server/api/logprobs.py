"""Logprobs in OpenAI's two formats: that of chat completions, and that of completions."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Sequence
from typing import Any

from bedplate import Logprob

# JSON has no infinity, and this is what OpenAI writes for it.
_LOWEST = -9999.0


def chat_logprobs(entries: Iterable[Logprob], vocabulary: Sequence[bytes]) -> dict[str, Any]:
    def describe(token_id: int, logprob: float) -> dict[str, Any]:
        data = vocabulary[token_id]
        return {"token": _spell(data), "logprob": max(_LOWEST, logprob), "bytes": list(data)}

    return {
        "content": [
            {
                **describe(entry.token_id, entry.logprob),
                "top_logprobs": [describe(*each) for each in entry.top.items()],
            }
            for entry in entries
        ],
        "refusal": None,
    }


class CompletionLogprobs:
    """Formats one completion choice's logprobs, keeping `text_offset` running across chunks."""

    def __init__(self, vocabulary: Sequence[bytes]) -> None:
        self._vocabulary = vocabulary
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0

    def part(self, token_ids: Sequence[int], entries: Sequence[Logprob | None]) -> dict[str, Any]:
        """Return the `logprobs` object for the next tokens. A prompt's first entry is None."""
        pieces = [self._vocabulary[token_id] for token_id in token_ids]
        offsets = []
        for piece in pieces:
            offsets.append(self._offset)
            self._offset += len(self._utf8.decode(piece))
        return {
            "tokens": [_spell(piece) for piece in pieces],
            "token_logprobs": [entry and max(_LOWEST, entry.logprob) for entry in entries],
            "top_logprobs": [entry and self._alternatives(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _alternatives(self, entry: Logprob) -> dict[str, float]:
        found: dict[str, float] = {}
        for token_id, logprob in (*entry.top.items(), (entry.token_id, entry.logprob)):
            # If two tokens have the same text, keep the likelier one.
            found.setdefault(_spell(self._vocabulary[token_id]), max(_LOWEST, logprob))
        return found


def _spell(data: bytes) -> str:
    """Return a token's text, or its escaped bytes if it is not valid UTF-8 by itself."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
