"""Builds a grammar in llguidance's dialect of Lark.

llguidance's lexer is greedy and never backtracks: a terminal ends only where no competing terminal
can go on. So alternatives with a common prefix are each written as one whole terminal, which
includes any leading whitespace.

"The parser" here and in the neighbouring modules is the engine's reply parser. A "marker" is a
token that structures a reply, such as `<tool_call>`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

MAX_WHITESPACE = 8

MARKER_BYTE = 0xFE
"""A byte that UTF-8 never has. A reply's grammar sees a marker token as this byte and a number."""

# With forcing, a literal that spells a special token would be generated as that token.
HEADER = '%llguidance {"no_forcing": true}\n'

_BLANK = r"[ \n\r\t]"
_JSON_STYLE = {"whitespace_pattern": f"{_BLANK}{{1,{MAX_WHITESPACE}}}"}

SPACE = f"/{_BLANK}{{0,{MAX_WHITESPACE}}}/"
SOME_SPACE = f"/{_BLANK}{{1,{MAX_WHITESPACE}}}/"
ANY_SPACE = r"/(?u:[\s\x1c-\x1f]*)/"
"""Any run of the characters that the parser treats as whitespace."""
TEXT = "/(?su:.*)/"
ANYTHING = rf"/((?su:.)|\x{MARKER_BYTE:X}...)*/"
"""Any mix of text and markers."""
BYTES = "/(?s:.*)/"
"""Any bytes. Used in exclusions, where llguidance sees without a search that it matches all."""
NOTHING = '("a" & "b")'


def marker_bytes(index: int) -> bytes:
    return b"%c%03d" % (MARKER_BYTE, index)


def quote(text: str) -> str:
    """Return a literal for plain text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark needs the escape.


def quote_json(text: str) -> str:
    """Return a literal for the JSON string of a text."""
    return quote(json.dumps(text, ensure_ascii=False))


def any_of(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options)) or NOTHING})"


def all_of(conditions: Iterable[str]) -> str:
    return f"({' & '.join(f'({each})' for each in conditions)})"


def without(expression: str, excluded: Iterable[str]) -> str:
    """Return an expression for what matches `expression` but none of `excluded`."""
    excluded = list(excluded)
    return all_of([expression, f"~{any_of(excluded)}"]) if excluded else expression


def json_rule(schema: Any) -> str:
    """Return the body of a rule for JSON that fits `schema`."""
    schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
    styled = {**schema, "x-guidance": _JSON_STYLE}
    return "%json " + json.dumps(styled, ensure_ascii=False, separators=(",", ":"))


class Lark:
    """Collects the rules and terminals of a grammar. Equal bodies share one name."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = {text: index for index, text in enumerate(markers)}
        longest_first = sorted(self._markers, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._count = 0

    def terminal(self, *parts: str) -> str:
        """Define a terminal that is `parts` in sequence, and return its name."""
        return self._name("T", parts)

    def rule(self, *parts: str) -> str:
        """Define a rule that is `parts` in sequence, and return its name."""
        return self._name("r", parts)

    def reserve(self) -> str:
        """Return a name for a rule that refers to itself, to be given to `define`."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def has_marker(self, text: str) -> bool:
        return self._marker.search(text) is not None

    def exact(self, text: str) -> str:
        """Return an expression for exactly this text, with its markers as tokens."""
        pieces = [
            rf"/\x{MARKER_BYTE:X}{self._markers[piece]:03d}/" if at % 2 else quote(piece)
            for at, piece in enumerate(self._marker.split(text))
            if piece
        ]
        return " ".join(pieces)

    def spaced(self, text: str) -> str:
        """Like `exact`, but each run of whitespace may vary a little."""
        runs = re.split(r"(?<=\w)\s+(?=\w)", text)
        return f" {SOME_SPACE} ".join(self._with_spaces(run, SPACE) for run in runs)

    def as_parsed(self, text: str) -> str:
        """Like `exact`, but with all the whitespace that the parser tolerates."""
        return self._with_spaces(text.strip(), ANY_SPACE)

    def write(self, start: str) -> str:
        """Return the grammar's text, with `start` as the body of its start rule."""
        options = '%llguidance {"allow_invalid_utf8": true}\n'
        return HEADER + options + "\n".join([f"start: {start}", *self._lines])

    def _name(self, prefix: str, parts: Iterable[str]) -> str:
        """Define a body once and return its name.

        An empty body has the name "", which adds nothing.
        """
        body = " ".join(parts).strip()
        if body and (prefix, body) not in self._names:
            self._count += 1
            self._names[prefix, body] = f"{prefix}{self._count}"
            self.define(self._names[prefix, body], body)
        return self._names.get((prefix, body), "")

    def _with_spaces(self, text: str, space: str) -> str:
        words = map(self.exact, re.split(r"\s+", text))
        return f" {space} ".join(words).strip()
