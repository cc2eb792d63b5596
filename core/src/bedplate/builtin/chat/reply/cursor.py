"""A position in text that is still arriving.

The parser is written as generators that yield when they need more text. They decide nothing until
they have seen enough, so the result does not depend on how the text is cut into pieces.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

_T = TypeVar("_T")
Reading: TypeAlias = Generator[None, None, _T]
Sink: TypeAlias = Callable[[str], object]

FIRST_MARKER = 0xD800
"""In the text, each marker token is one surrogate, which no decoded text can hold."""
ANY_MARKER = r"\ud800-\udfff"

_NOT_SPACE = re.compile(r"\S")


class Cursor:
    """Reads a reply's text. The methods that return a `Reading` wait for enough of it."""

    def __init__(self, spellings: dict[int, str]) -> None:
        """`spellings` has the text of each marker, for when it turns out not to be structure."""
        self.text = ""
        self.at = 0
        self.is_over = False
        self.is_cut = False
        """The text was ended by a limit or a stop, and not by the model."""
        self.has_run_out = False
        """Set when the text ends in what could have become a literal that was sought."""
        self._spellings = spellings

    def peek(self) -> Reading[str]:
        """Return the next character, or "" at the end."""
        while self.at == len(self.text) and not self.is_over:
            yield
        return self.text[self.at : self.at + 1]

    def advance(self) -> str:
        """Consume one character that has arrived, and return it."""
        self.at += 1
        return self.text[self.at - 1].translate(self._spellings)

    def until(self, stop: re.Pattern[str], sink: Sink) -> Reading[bool]:
        """Pass text to `sink` up to a character that `stop` matches. Return False at the end."""
        while True:
            found = stop.search(self.text, self.at)
            start, self.at = self.at, found.start() if found else len(self.text)
            if start < self.at:
                sink(self.text[start : self.at].translate(self._spellings))
            if found or self.is_over:
                return found is not None
            yield

    def read(self, stop: re.Pattern[str]) -> Reading[str]:
        """Return the text up to a character that `stop` matches, or up to the end."""
        pieces: list[str] = []
        yield from self.until(stop, pieces.append)
        return "".join(pieces)

    def next_visible(self) -> Reading[str]:
        """Skip any whitespace, and return the character after it."""
        yield from self.read(_NOT_SPACE)
        return self.text[self.at : self.at + 1]

    def take(self, literal: str) -> Reading[bool]:
        """Consume exactly `literal`, if it comes next."""
        while (ahead := self.text[self.at : self.at + len(literal)]) != literal:
            if not literal.startswith(ahead):
                return False
            if self.is_over:
                self.has_run_out = True
                return False
            yield
        self.at += len(literal)
        return True

    def match(self, literal: str) -> Reading[bool]:
        """Consume `literal`, if it comes next, with any whitespace before and between its words."""
        start = self.at
        for word in literal.split():
            yield from self.next_visible()
            if not (yield from self.take(word)):
                self.at = start
                return False
        return True

    def match_closing(self, literal: str) -> Reading[None]:
        """Consume the words of `literal` that come next. Models often omit a closing tag."""
        for word in literal.split():
            yield from self.match(word)

    def sees(self, literal: str) -> Reading[bool]:
        """Return whether the first word of `literal` comes next, without consuming it."""
        start = self.at
        found = bool(words := literal.split()) and (yield from self.match(words[0]))
        self.at = start
        return found

    def sees_end(self) -> Reading[bool]:
        """Return whether only whitespace is left, without consuming it."""
        start = self.at
        found = not (yield from self.next_visible())
        self.at = start
        return found


def any_initial(*literals: str) -> re.Pattern[str]:
    """Return a pattern for the first character of any of these."""
    initials = "".join(sorted({literal[:1] for literal in literals}))
    return re.compile(f"[{re.escape(initials)}]" if initials else "(?!)")
