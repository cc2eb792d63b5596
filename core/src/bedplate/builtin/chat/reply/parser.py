"""Splits a reply into reasoning, content and tool calls, as its text arrives."""

from __future__ import annotations

import re
import secrets
import string
from collections.abc import Collection
from dataclasses import replace

from bedplate import ToolCall, ToolCallDelta
from bedplate.builtin.chat.reply.calls import CallReader
from bedplate.builtin.chat.reply.cursor import FIRST_MARKER, Cursor, Reading, Sink, any_initial
from bedplate.plugin import CallSyntax, ReplySpec, split_pattern
from bedplate.plugin.experimental import ReplyDelta

_ID_LENGTH = 9  # Some chat templates accept no other length.
_ID_CHARACTERS = string.ascii_letters + string.digits
_NOT_WORD = re.compile(r"\W")


class ReplyParser:
    """Reads one reply. However its text is cut up, the parts add up to the same."""

    def __init__(
        self, spec: ReplySpec, *, special: Collection[int] = (), skips_special: bool = True
    ) -> None:
        """`special` has the ids of the tokens that the vocabulary calls special."""
        self._spec = spec
        self._characters = {text: chr(FIRST_MARKER + at) for at, text in enumerate(spec.markers)}
        self.marker_characters = {spec.markers[text]: c for text, c in self._characters.items()}
        """What to feed for each marker token, by its id."""
        specials = {text for text, token in spec.markers.items() if token in special}
        self._cursor = Cursor(
            {
                ord(character): "" if skips_special and text in specials else text
                for text, character in self._characters.items()
            }
        )
        self.is_reasoning = spec.start == "reasoning"
        self.is_done = False
        """Whether only one call is allowed and it is complete, so that generation can stop."""
        self._reasoning, self._content = _Text(), _Text()
        self._calls: list[tuple[str, str, list[str]]] = []
        self._new_calls: list[ToolCallDelta] = []

        reasoning = spec.format.reasoning or "$reasoning"
        self._opens_reasoning, self._closes_reasoning = self._mark(reasoning).split("$reasoning")
        # An ordinary tag in mid-answer is one that the model is writing about.
        self._may_reason_later = reasoning.lstrip().startswith(tuple(specials))
        self._wrappers = [split_pattern(self._mark(pattern)) for pattern in spec.format.content]
        # In a format with no bare content, such as Harmony, each message starts with a header.
        self._has_headers = "$content" not in spec.format.content
        tools = {tool.name: tool for tool in sorted(spec.tools, key=lambda tool: -len(tool.name))}
        self._readers = [
            CallReader(
                self._cursor,
                self._mark_syntax(syntax),
                tools,
                self._open_call,
                is_forced=spec.is_call_forced,
            )
            for syntax in (spec.format.calls if tools else ())
        ]
        self._reading = self._read()

    def feed(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> ReplyDelta:
        """Return what `text` adds. `is_cut` says that the model did not choose to end there."""
        cursor = self._cursor
        cursor.text += text
        cursor.is_over, cursor.is_cut = is_last, is_cut
        next(self._reading, None)
        new_calls, self._new_calls = self._new_calls, []
        return ReplyDelta(
            content=self._content.take_new(),
            reasoning=self._reasoning.take_new(),
            tool_calls=new_calls,
            is_done=self.is_done,
        )

    @property
    def reasoning(self) -> str:
        return self._reasoning.whole

    @property
    def content(self) -> str:
        return self._content.whole

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [
            ToolCall(id=call_id, name=name, arguments="".join(pieces))
            for call_id, name, pieces in self._calls
        ]

    def _read(self) -> Reading[None]:
        cursor, content = self._cursor, self._content
        if self.is_reasoning:
            yield from self._read_reasoning()
        openings = [reader.opening for reader in self._readers]
        openings += [self._opens_reasoning.strip()] if self._may_reason_later else []
        closing = ""
        is_boundary = True  # at the start, or just after some structure
        is_between = self._spec.start != "content"  # at a boundary that is in no message
        while not self.is_done:
            if is_boundary:
                start = cursor.at
                yield from cursor.next_visible()
                content.add(cursor.text[start : cursor.at])
            elif not (yield from cursor.until(any_initial(*openings, closing), content.add)):
                break
            if not (yield from cursor.peek()):
                break
            cursor.has_run_out = False
            if closing and (yield from self._match_closing(closing)):
                closing, is_boundary, is_between = "", True, True
            elif (yield from self._read_structure(is_boundary)):
                is_boundary = is_between = True
            elif is_boundary and (found := (yield from self._open_content())) is not None:
                closing, is_between = found, False
            elif not (is_between and (yield from self._skip_between_messages())):
                content.add(cursor.advance())
                is_boundary = is_between = False
                continue
            content.follow_structure()
        content.finish()

    def _read_structure(self, is_boundary: bool) -> Reading[bool]:
        """Read the reasoning or the calls that come next, if any do."""
        is_opening = is_boundary and not self._content.has_text
        may_reason = self._may_reason_later or (is_opening and self._spec.start == "start")
        opening = self._opens_reasoning
        if opening and may_reason and (yield from self._cursor.match(opening)):
            self._reasoning.follow_structure()
            yield from self._read_reasoning()
            return True
        for reader in self._readers:
            is_parallel = self._spec.is_parallel
            if (reader.opening or is_opening) and (yield from reader.read(is_parallel=is_parallel)):
                self.is_done = not is_parallel
                return True
        return False

    def _read_reasoning(self) -> Reading[None]:
        cursor, closing = self._cursor, self._closes_reasoning.strip()
        stop = any_initial(closing)
        self.is_reasoning = True
        while (yield from cursor.until(stop, self._reasoning.add)):
            if (yield from self._match_closing(closing)):
                break
            self._reasoning.add(cursor.advance())
        self.is_reasoning = False
        self._content.follow_structure()

    def _match_closing(self, closing: str) -> Reading[bool]:
        """Consume the end of a message, which may hold the start of the next one's header."""
        self._cursor.has_run_out = False
        return (yield from self._cursor.match(closing)) or self._skip_cut_header()

    def _skip_between_messages(self) -> Reading[bool]:
        """Consume the closing that follows a call, or a header that the reply was cut in."""
        for *_, closing in self._wrappers if self._has_headers else ():
            if closing.strip() and (yield from self._cursor.match(closing)):
                return True
        return self._skip_cut_header()

    def _skip_cut_header(self) -> bool:
        """Consume the rest of a cut reply, if it ended in the header that was just sought."""
        cursor = self._cursor
        if is_header := self._has_headers and cursor.is_cut and cursor.has_run_out:
            cursor.at = len(cursor.text)
        return is_header

    def _open_content(self) -> Reading[str | None]:
        """Skip the header before some content and return its closing, or None if there is none."""
        cursor, start = self._cursor, self._cursor.at
        for *head, _, closing in self._wrappers:
            for part in head:
                if part == "$word":
                    yield from cursor.next_visible()
                    yield from cursor.read(_NOT_WORD)
                elif not (yield from cursor.match(part)):
                    cursor.at = start
                    break
            if cursor.at > start:
                return closing.strip()
        return None

    def _open_call(self, name: str) -> Sink:
        index, pieces = len(self._calls), list[str]()
        call_id = "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH))
        self._calls.append((call_id, name, pieces))
        self._new_calls.append(ToolCallDelta(index=index, id=call_id, name=name, arguments=""))

        def add(text: str) -> None:
            pieces.append(text)
            last = self._new_calls.pop() if self._new_calls else ToolCallDelta(index=index)
            self._new_calls.append(replace(last, arguments=last.arguments + text))

        return add

    def _mark(self, pattern: str) -> str:
        """Return a pattern with each marker as the character that stands for it."""
        for text in sorted(self._characters, key=len, reverse=True):
            pattern = pattern.replace(text, self._characters[text])
        return pattern

    def _mark_syntax(self, syntax: CallSyntax) -> CallSyntax:
        fields = ("call", "around", "separator", "parameter", "quote")
        patterns = {name: getattr(syntax, name) for name in fields}
        return replace(
            syntax, **{name: text and self._mark(text) for name, text in patterns.items()}
        )


class _Text:
    """Reasoning or content, without the whitespace that separates it from markers and calls."""

    def __init__(self) -> None:
        self._taken: list[str] = []
        self._new = ""
        self._space = ""
        self._follows_structure = False
        self._is_set_off = False
        self.has_text = False

    @property
    def whole(self) -> str:
        return "".join(self._taken) + self._new

    def add(self, text: str) -> None:
        if body := text.rstrip():
            new = self._space + body
            if self._is_set_off and not self.has_text:
                # An indentation on a line of its own belongs to the text.
                space = new[: len(new) - len(new.lstrip())]
                new = new[space.rfind("\n") + 1 or len(space) :]
            self._new += new
            self._space, self.has_text, self._follows_structure = "", True, False
        self._space += text[len(body) :]

    def follow_structure(self) -> None:
        self._follows_structure = self._is_set_off = True

    def finish(self) -> None:
        if not self._follows_structure:
            self._new += self._space

    def take_new(self) -> str:
        new, self._new = self._new, ""
        self._taken.append(new)
        return new
