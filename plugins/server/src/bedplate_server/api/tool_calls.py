"""Finding tool calls in an answer. However the text is cut up, the pieces add up the same."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass

OPENING_TAG = "<tool_call>"
_CLOSING_TAG = "</tool_call>"
_STRING = r'"(?:[^"\\]|\\.)*+"'
_OUTSIDE_STRINGS = re.compile(rf'(?:[^"]|{_STRING})*+', re.DOTALL)
_CALL_START = re.compile(rf'[\s,\[]*\{{\s*"name"\s*:\s*({_STRING})\s*,\s*"arguments"\s*:\s*')
_CALL_END = re.compile(r"\s*\}")
# Only the extent of a value matters to this one, and Python refuses very long integers.
_SKIPPER = json.JSONDecoder(parse_int=str)


@dataclass(frozen=True)
class Call:
    name: str | None
    """None continues the arguments of the call before."""
    arguments: str


Piece = str | Call


class Reader:
    """Takes all text as content."""

    def read(self, text: str, *, is_last: bool) -> Iterator[Piece]:
        yield text


class ArgumentsReader(Reader):
    """The whole text is the arguments of one function."""

    def __init__(self, name: str) -> None:
        self._unsent_name: str | None = name

    def read(self, text: str, *, is_last: bool) -> Iterator[Piece]:
        if text:
            name, self._unsent_name = self._unsent_name, None
            yield Call(name, text)


class ListReader(Reader):
    """The text is a JSON list of objects with `name` and then `arguments`, as a grammar ensures."""

    def __init__(self) -> None:
        self._held = ""

    def read(self, text: str, *, is_last: bool) -> Iterator[Piece]:
        self._held += text
        while "}" in text and (start := _CALL_START.match(self._held)):
            try:
                _, stop = _SKIPPER.raw_decode(self._held, start.end())
            except (ValueError, RecursionError):
                break
            if not (end := _CALL_END.match(self._held, stop)):
                break
            yield Call(json.loads(start[1]), self._held[start.end() : stop])
            self._held = self._held[end.end() :]
        if is_last and self._held.strip() not in ("", "]"):
            yield self._held  # A call that was cut short is shown, but not as one to make.


class TagReader(Reader):
    """The format of Qwen and Hermes. What is not a well-formed call of a known tool is content."""

    def __init__(self, names: Collection[str], is_parallel: bool) -> None:
        self._names = names
        self._is_parallel = is_parallel
        self._held = ""
        self._has_called = False
        self._follows_call = False

    def read(self, text: str, *, is_last: bool) -> Iterator[Piece]:
        self._held += text
        while (start := self._held.find(OPENING_TAG)) >= 0:
            start -= yield from self._release(len(self._held[:start].rstrip()))
            inside = start + len(OPENING_TAG)
            stop = _find_close(self._held, inside)
            if stop < 0 and not is_last:
                return
            # Models often end their turn without the closing tag.
            stop = len(self._held) if stop < 0 else stop
            end = stop + len(_CLOSING_TAG)
            if call := self._parse(self._held[inside:stop]):
                if self._is_parallel or not self._has_called:
                    yield call
                self._held, self._has_called, self._follows_call = self._held[end:], True, True
            else:
                yield from self._release(end)
        if not is_last:
            # Space beside a call is layout, so it waits for what comes next.
            yield from self._release(len(_without_partial_tag(self._held).rstrip()))
        elif self._held.strip() or not self._follows_call:
            yield from self._release(len(self._held))

    def _release(self, size: int) -> Generator[Piece, None, int]:
        if size:
            text, self._held, self._follows_call = self._held[:size], self._held[size:], False
            yield text
        return size

    def _parse(self, text: str) -> Call | None:
        try:
            match json.loads(text):
                case {"name": str(name), **rest} if name in self._names:
                    arguments = rest.get("arguments", rest.get("parameters", {}))
                    if isinstance(arguments, str):
                        arguments = json.loads(arguments)
                    if isinstance(arguments, dict):
                        return Call(
                            name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                        )
        except (ValueError, RecursionError):
            pass
        return None


def _find_close(text: str, start: int) -> int:
    """Return where the first closing tag is that no JSON string holds, or -1."""
    found = text.find(_CLOSING_TAG, start)
    while found >= 0 and not _OUTSIDE_STRINGS.fullmatch(text, start, found):
        found = text.find(_CLOSING_TAG, found + 1)
    return found


def _without_partial_tag(text: str) -> str:
    start = text.rfind("<")
    return text[:start] if start >= 0 and OPENING_TAG.startswith(text[start:]) else text
