"""Chooses a checkpoint's reply format, and finds the tokens that mark its structure."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from bedplate.builtin.chat.formats import GENERIC
from bedplate.plugin import ReplyFormat, split_pattern
from bedplate.plugin.experimental import LoadedTokenizer

_FIRST_MARKER = re.compile(r"\s*(.+?(?:[>\]]|$))", re.MULTILINE)
_MARKER = re.compile(r"[^\w\s]\S+[^\w\s]")


def choose_format(
    formats: Iterable[ReplyFormat], source: str, tokenizer: LoadedTokenizer
) -> ReplyFormat:
    """Return the first format whose signs are all in a chat template's `source`."""
    # A template may write a quote inside a quoted string.
    source = source.replace('\\"', '"')
    chosen = next((each for each in formats if all(map(source.__contains__, each.signs))), GENERIC)
    opening = _FIRST_MARKER.match((chosen.reasoning or "").split("$reasoning")[0])
    if opening and (opening[1] in source or tokenizer.backend.token_to_id(opening[1]) is not None):
        return chosen
    return replace(chosen, reasoning=None)


def find_reply_markers(format: ReplyFormat, tokenizer: LoadedTokenizer) -> dict[str, int]:
    """Return the vocabulary's added tokens that a format's patterns spell, with their ids."""
    written = "\n".join(_literals(format))
    added = tokenizer.backend.get_added_tokens_decoder()
    markers = {}
    # Longest first, as the tokenizer cuts them. Words and spaces may be added tokens too.
    for token_id, token in sorted(added.items(), key=lambda item: -len(item[1].content)):
        if token.content in written and _MARKER.fullmatch(token.content):
            markers[token.content] = token_id
            written = written.replace(token.content, "\n")
    return markers


def _literals(format: ReplyFormat) -> Iterator[str]:
    patterns = [format.reasoning, *format.content]
    for syntax in format.calls:
        patterns += [syntax.call, syntax.around, syntax.separator, syntax.parameter, syntax.quote]
    for pattern in patterns:
        yield from split_pattern(pattern or "")[::2]
