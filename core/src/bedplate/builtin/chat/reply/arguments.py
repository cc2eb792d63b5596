"""Reads a call's arguments in each of their notations, and passes them on as JSON text.

Arguments that are cut short or malformed are left so. Mending them would make a call that the
model did not write.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Collection
from contextlib import suppress
from functools import partial

from pydantic_core import from_json

from bedplate.builtin.chat.reply.cursor import ANY_MARKER, Cursor, Reading, Sink, any_initial
from bedplate.plugin import Tool, split_pattern

_IN_STRING = re.compile(r'["\\\x00-\x1f]')
# The last ones cannot stand between JSON's values, and start the tags that end a call.
_IN_CONTAINER = re.compile(rf'["{{}}\[\]<`{ANY_MARKER}]')
_AFTER_BARE_WORD = re.compile(rf'["{{}}\[\],:<{ANY_MARKER}]')
_MARKER = re.compile(f"[{ANY_MARKER}]")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPES_BY_INITIAL = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}

_to_json = partial(json.dumps, ensure_ascii=False)


def pass_json(cursor: Cursor, sink: Sink) -> Reading[None]:
    """Pass on one JSON value."""
    depth = 0
    character = yield from cursor.next_visible()
    if character not in ('"', "{", "["):
        yield from cursor.until(_AFTER_BARE_WORD, sink)
    while character in ('"', "{", "[") or (depth and character in ("}", "]")):
        if character == '"':
            yield from _pass_string(cursor, sink)
        else:
            depth += 1 if character in "{[" else -1
            sink(cursor.advance())
        if not depth:
            return
        yield from cursor.until(_IN_CONTAINER, sink)
        character = yield from cursor.peek()


def read_string(cursor: Cursor) -> Reading[str | None]:
    """Return the value of the JSON string that comes next, or None if there is none."""
    if (yield from cursor.next_visible()) == '"':
        pieces: list[str] = []
        yield from _pass_string(cursor, pieces.append)
        with suppress(ValueError):
            return str(from_json("".join(pieces)))
    return None


def _pass_string(cursor: Cursor, sink: Sink) -> Reading[None]:
    sink(cursor.advance())
    while (yield from cursor.until(_IN_STRING, sink)):
        character = cursor.advance()
        # Models write real line breaks in long strings, which can only mean one thing.
        sink(character if character >= " " else _escape(character))
        if character == '"':
            return
        if character == "\\" and (yield from cursor.peek()):
            sink(cursor.advance())


def _escape(text: str) -> str:
    return _to_json(text)[1:-1]


def pass_quoted(cursor: Cursor, sink: Sink, quote: str) -> Reading[None]:
    """Pass on an object that has bare keys, and `quote` around raw strings."""
    depth = 0
    while character := (yield from cursor.next_visible()):
        if (yield from cursor.take(quote)):
            sink('"')
            if (yield from _pass_raw(cursor, lambda text: sink(_escape(text)), quote)):
                sink('"')
        elif character == '"':
            yield from _pass_string(cursor, sink)
        elif character in "{}[],:":
            depth += (character in "{[") - (character in "}]")
            sink(cursor.advance() + " " * (character in ",:"))
            if not depth:
                return
        elif word := (yield from cursor.read(_AFTER_BARE_WORD)).strip():
            is_key = (yield from cursor.peek()) == ":"
            sink(_to_json(word) if is_key else _PYTHON_WORDS.get(word, word))
        else:
            return


def _pass_raw(cursor: Cursor, sink: Sink, end: str) -> Reading[bool]:
    while (yield from cursor.until(any_initial(end), sink)):
        if (yield from cursor.take(end)):
            return True
        sink(cursor.advance())
    return False


def pass_tagged(cursor: Cursor, sink: Sink, pattern: str, tail: str, tool: Tool) -> Reading[None]:
    """Pass on arguments that are each written as `pattern`, and which `tail` follows."""
    opening, *middles, closing = split_pattern(pattern)[::2]
    separator = ""
    sink("{")
    while (yield from cursor.match(opening)):
        fields = []
        for middle in middles:
            fields.append((yield from cursor.read(any_initial(middle.strip()))).strip())
            if not (yield from cursor.match(middle)):
                return
        yield from cursor.take(middles[-1][len(middles[-1].rstrip()) :])
        key, *is_string = fields
        sink(f"{separator}{_to_json(key)}: ")
        separator = ", "
        types = tool.types_of(key)
        if is_string:
            types = frozenset(["string"] if is_string == ["true"] else [])
        pass_value = partial(_pass_value, cursor, opening=opening, closing=closing, tail=tail)
        if types == {"string"}:
            sink('"')
            if not (yield from pass_value(lambda text: sink(_escape(text)))):
                return
            sink('"')
        else:
            pieces: list[str] = []
            if not (yield from pass_value(pieces.append)):
                return
            sink(_as_json("".join(pieces), types))
    if (yield from cursor.sees(tail)) or ((yield from cursor.sees_end()) and not cursor.is_cut):
        sink("}")


def _pass_value(
    cursor: Cursor, sink: Sink, *, opening: str, closing: str, tail: str
) -> Reading[bool]:
    """A value may hold its own closing tag, so that counts only before `opening` or `tail`."""
    padding, tag = closing[: len(closing) - len(closing.lstrip())], closing.strip()
    stop = any_initial(padding, tag, tail.strip())
    while (yield from cursor.until(stop, sink)):
        start = cursor.at
        yield from cursor.take(padding)
        if (yield from cursor.take(tag)):
            for follower in (opening, tail):
                if (yield from cursor.sees(follower)):
                    return True
            if (yield from cursor.sees_end()):
                return True
        elif (yield from _ends_call(cursor, tail)):  # The model left the tag out.
            cursor.at = start
            return True
        cursor.at = start
        sink(cursor.advance())
    return False


def _ends_call(cursor: Cursor, tail: str) -> Reading[bool]:
    """Return whether `tail` comes next, and is more than text that looks like it."""
    # Skipping whitespace first would read a long run of it once for each of its lines.
    initial = yield from cursor.peek()
    if not (initial and tail.lstrip().startswith(initial) and (yield from cursor.match(tail))):
        return False
    return bool(_MARKER.search(tail)) or ((yield from cursor.sees_end()) and not cursor.is_cut)


def _as_json(text: str, types: Collection[str]) -> str:
    """Return a bare value as JSON: as a string, unless it reads as another type that may be."""
    written = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = from_json(written, allow_inf_nan=False)
    except ValueError:
        try:  # Some templates print lists and objects as Python does, and so do their models.
            value = ast.literal_eval(written) if written.startswith(("{", "[")) else text
            written = json.dumps(value, allow_nan=False)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = text
    kinds = {_TYPES_BY_INITIAL.get(written[:1], "number")}
    if type(value) is int:
        kinds.add("integer")
    if isinstance(value, str) or ("string" in types and kinds.isdisjoint(types)):
        return _to_json(text)
    return written
