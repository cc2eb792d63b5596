"""Reads the tool calls of a reply, in one `CallSyntax`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial

from bedplate.builtin.chat.reply.arguments import (
    pass_json,
    pass_quoted,
    pass_tagged,
    read_string,
    to_json,
)
from bedplate.builtin.chat.reply.cursor import Cursor, Reading, Sink
from bedplate.plugin import CallSyntax, Tool, split_pattern

_NOT_WORD = re.compile(r"[^\w-]")
_LABEL_KEYS = ("type", "id", "tool_call_id")


class CallReader:
    """Reads calls in one syntax, and passes on their arguments as JSON text.

    Text becomes a call once a known tool is named and its arguments begin. Until then nothing is
    passed on, so text that is not a call can still be content.
    """

    def __init__(
        self,
        cursor: Cursor,
        syntax: CallSyntax,
        tools: Mapping[str, Tool],
        open_call: Callable[[str], Sink],
        *,
        is_forced: bool,
    ) -> None:
        """`tools` has the longest names first. `open_call` returns a sink for the arguments."""
        self._cursor = cursor
        self._syntax = syntax
        self._tools = tools
        self._open_call = open_call
        self._is_forced = is_forced
        self._before, self._after = syntax.around.split("$calls")
        *self._head, self._body, self._tail = split_pattern(syntax.call)
        self.opening = (self._before + self._head[0]).strip()
        """The text that its calls start with. If there is none, they must open the reply."""

    def read(self, *, is_parallel: bool) -> Reading[bool]:
        """Read the calls that come next, or else leave the cursor where it is."""
        cursor, start = self._cursor, self._cursor.at
        if not ((yield from cursor.match(self._before)) and (yield from self._read_call())):
            cursor.at = start
            return False
        while is_parallel:
            start = cursor.at
            # A model that was trained on one call a turn still writes more at times.
            yield from cursor.match(self._syntax.separator or ";")
            if not (yield from self._read_call()):
                cursor.at = start
                break
        yield from cursor.match_closing(self._after)
        return True

    def _read_call(self) -> Reading[bool]:
        cursor, tool = self._cursor, None
        for part in self._head:
            if part == "$name":
                if not (tool := (yield from self._read_name())):
                    return False
            elif part == "$word":
                yield from cursor.next_visible()
                yield from cursor.read(_NOT_WORD)
            elif not (yield from cursor.match(part)):
                return False
        if not (yield from (self._read_arguments(tool) if tool else self._read_object())):
            return False
        yield from cursor.match_closing(self._tail)
        return True

    def _read_name(self) -> Reading[Tool | None]:
        cursor = self._cursor
        yield from cursor.next_visible()
        for name, tool in self._tools.items():
            if (yield from cursor.take(name)):
                return tool if _NOT_WORD.match((yield from cursor.peek()) or " ") else None
        return None

    def _read_arguments(self, tool: Tool) -> Reading[bool]:
        cursor, syntax = self._cursor, self._syntax
        opening = split_pattern(syntax.parameter)[0] if syntax.parameter else "{"
        if not (yield from cursor.sees(opening)):
            has_ended = (yield from cursor.sees_end()) and not cursor.is_cut
            if not (has_ended or (yield from cursor.sees(self._tail))):
                return False
            self._open_call(tool.name)("{}")
        elif syntax.parameter:
            sink = self._open_call(tool.name)
            is_held = self._is_forced or tool.is_strict
            yield from pass_tagged(
                cursor, sink, syntax.parameter, self._tail, tool, is_held=is_held
            )
        elif syntax.quote:
            yield from pass_quoted(cursor, self._open_call(tool.name), syntax.quote, tool)
        else:
            yield from pass_json(cursor, self._open_call(tool.name))
        return True

    def _read_object(self) -> Reading[bool]:
        """Read a `$json`. Its keys come in any order, so the arguments may have to wait."""
        cursor, syntax = self._cursor, self._syntax
        if not (yield from cursor.match("{")):
            return False
        name: str | None = None
        early: list[str] = []
        sink: Sink | None = None  # where the arguments went, once they have begun
        is_open = has_unread = False
        while (key := (yield from read_string(cursor))) and (yield from cursor.match(":")):
            is_arguments = key in (syntax.arguments_key, "arguments", "parameters")
            if key == syntax.name_key and name is None:
                name = yield from read_string(cursor)
                if name is None or name not in self._tools:
                    return False
                if is_open := bool(early):
                    sink = self._open_call(name)
                    sink("".join(early))
            elif is_arguments and sink is None:
                open_sink = partial(self._open_call, name) if name else lambda: early.append
                if not (sink := (yield from self._read_json_arguments(open_sink))):
                    return False
                is_open = name is not None
            elif not (self.opening or is_open or key == "type"):
                return False  # With no marker before it, this is an answer in JSON.
            elif key == syntax.name_key and (yield from cursor.match(to_json(name))):
                pass  # The name is only repeated.
            elif sink and key not in _LABEL_KEYS:
                # The model may have closed the arguments too early. Without this key they would
                # be valid but wrong, so it joins them as it was written.
                sink(f", {to_json(key)}: ")
                yield from pass_json(cursor, sink)
            else:
                has_unread |= key not in _LABEL_KEYS
                yield from pass_json(cursor, lambda text: None)
            yield from cursor.match(",")
        # Another key may hold what the model meant as arguments, and then they are not `{}`.
        is_bare = self.opening and not (is_open or has_unread)
        if (yield from cursor.match("}")) and name and is_bare:
            self._open_call(name)("{}")
            return True
        return is_open

    def _read_json_arguments(self, open_sink: Callable[[], Sink]) -> Reading[Sink | None]:
        """Pass the arguments to a new sink and return it, or None if they are not an object."""
        cursor, sink = self._cursor, None
        if (yield from cursor.sees("{")):
            yield from pass_json(cursor, sink := open_sink())
        elif (yield from cursor.match("null")):
            (sink := open_sink())("{}")
        elif (text := (yield from read_string(cursor))) and text.lstrip().startswith("{"):
            (sink := open_sink())(text)  # as OpenAI's API has them
        return sink
