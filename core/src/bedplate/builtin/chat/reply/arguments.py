"""Reads a call's arguments in each of their notations, and passes them on as JSON text.

Arguments that are cut short or malformed are left so. Mending them would make a call that the
model did not write.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial

from pydantic_core import from_json

from bedplate.builtin.chat.reply.cursor import ANY_MARKER, Cursor, Reading, Sink, any_initial
from bedplate.plugin import Tool, split_pattern

_IN_STRING = re.compile(r'["\\\x00-\x1f]')
# The last ones cannot stand between JSON's values, and start the tags that end a call.
_IN_CONTAINER = re.compile(rf'["{{}}\[\]<`{ANY_MARKER}]')
_AFTER_BARE_WORD = re.compile(rf'["{{}}\[\],:<{ANY_MARKER}]')
_AFTER_KEY_AND_WORD = re.compile(rf'["{{}}\[\],<{ANY_MARKER}]')
_MARKER = re.compile(f"[{ANY_MARKER}]")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPES_BY_INITIAL = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}

to_json = partial(json.dumps, ensure_ascii=False)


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
    return to_json(text)[1:-1]


def pass_quoted(cursor: Cursor, sink: Sink, quote: str, tool: Tool) -> Reading[None]:
    """Pass on an object that has bare keys, and `quote` around raw strings."""
    depth, previous = 0, ""
    while character := (yield from cursor.next_visible()):
        if (yield from cursor.take(quote)):
            sink('"')
            if (yield from _pass_raw(cursor, lambda text: sink(_escape(text)), quote)):
                sink('"')
        elif character == '"':
            yield from _pass_string(cursor, sink)
        elif character in "{}[]," or (character == ":" and previous not in ("{", ",")):
            depth += (character in "{[") - (character in "}]")
            sink(cursor.advance() + " " * (character in ",:"))
            if not depth:
                return
        elif text := (yield from cursor.read(_AFTER_KEY_AND_WORD)).strip():
            sink(_bare_as_json(text, _listed_keys(tool) if depth == 1 else ()))
        else:
            return
        previous = character


def _bare_as_json(text: str, listed: Collection[str]) -> str:
    """Return the JSON for `key:`, `key:word` or `word`. A key may hold colons itself."""
    key, colon, word = text.rpartition(":")
    first, _, rest = key.partition(":")
    if word and rest and key not in listed and (first in listed or rest.strip()[:1].isdigit()):
        # As in `time:12:30`, the colon is a malformed value's, which must not become valid.
        key, _, word = text.partition(":")
    word = _PYTHON_WORDS.get(word.strip(), word.strip())
    return f"{to_json(key.strip())}: {word}" if colon else word


def _listed_keys(tool: Tool) -> Collection[str]:
    properties = tool.parameters.get("properties")
    return properties if isinstance(properties, Mapping) else ()


def _pass_raw(cursor: Cursor, sink: Sink, end: str) -> Reading[bool]:
    while (yield from cursor.until(any_initial(end), sink)):
        if (yield from cursor.take(end)):
            return True
        sink(cursor.advance())
    return False


def pass_tagged(
    cursor: Cursor, sink: Sink, pattern: str, tail: str, tool: Tool, *, is_held: bool
) -> Reading[None]:
    """Pass on arguments that are each written as `pattern`, and which `tail` follows.

    `is_held` says that a grammar made the model close each value, so no tag is missing.
    """
    opening, *middles, closing = split_pattern(pattern)[::2]
    listed, seen = _listed_keys(tool), set[str]()
    key_end = any_initial(middles[0].strip(), opening.strip(), "\n")

    def match_next() -> Reading[bool]:
        """Return whether the opening of another of the tool's arguments comes next."""
        is_near = not is_held and (yield from cursor.peek()) == opening.strip()[0]
        if not (is_near and (yield from cursor.match(opening))):
            return False
        key = (yield from cursor.read(key_end)).strip()
        is_known = key in listed or not listed or bool(tool.types_of(key))
        return is_known and key not in seen and (yield from cursor.match(middles[0]))

    pass_value = partial(
        _pass_value, cursor, opening=opening, closing=closing, tail=tail, match_next=match_next
    )
    sink("{")
    while (yield from cursor.match(opening)):
        fields = []
        for middle in middles:
            fields.append((yield from cursor.read(any_initial(middle.strip()))).strip())
            if not (yield from cursor.match(middle)):
                return
        yield from cursor.take(middles[-1][len(middles[-1].rstrip()) :])
        key, *is_string = fields
        sink(f"{', ' if seen else ''}{to_json(key)}: ")
        seen.add(key)
        types = tool.types_of(key)
        if is_string:
            types = frozenset(["string"] if is_string == ["true"] else [])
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
    cursor: Cursor,
    sink: Sink,
    *,
    opening: str,
    closing: str,
    tail: str,
    match_next: Callable[[], Reading[bool]],
) -> Reading[bool]:
    """Pass on a value, and return whether it ended.

    A value may hold its own closing tag, so that counts only before `opening` or `tail`. If the
    model leaves the tag out, the value ends with the call or at the next argument.
    """
    padding, tag = closing[: len(closing) - len(closing.lstrip())], closing.strip()
    gap = padding or closing[len(closing.rstrip()) :]
    stop = any_initial(gap, tag, tail.strip(), opening.strip())
    while (yield from cursor.until(stop, sink)):
        start = cursor.at
        yield from cursor.take(padding)
        if (yield from cursor.take(tag)):
            for follower in (opening, tail):
                if (yield from cursor.sees(follower)):
                    return True
            if (yield from cursor.sees_end()):
                return True
        elif (yield from _ends_call(cursor, tail)):
            cursor.at = start
            return True
        cursor.at = start
        yield from cursor.take(gap)
        has_ended = yield from match_next()
        cursor.at = start
        if has_ended:
            return True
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
        return to_json(text)
    return written
