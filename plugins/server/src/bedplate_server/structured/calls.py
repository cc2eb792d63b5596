"""Rules for a turn's tool calls, in one `CallSyntax`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bedplate.plugin import CallSyntax, Tool, split_pattern
from bedplate_server.structured.lark import (
    SOME_SPACE,
    SPACE,
    Lark,
    any_of,
    json_rule,
    quote,
    quote_json,
)
from bedplate_server.structured.notations import Quoted, Tagged
from bedplate_server.structured.schemas import CleanSchema
from bedplate_server.structured.shapes import SchemaError

_WORD = "/[A-Za-z0-9]{0,32}/"


@dataclass(frozen=True)
class HeldTool:
    """A tool, with the schema that its arguments are held to."""

    tool: Tool
    schema: CleanSchema


def write_text(lark: Lark, pattern: str, name: str = "") -> str:
    """Return an expression for a part of a pattern whose placeholders are `$word` or `$name`."""
    pieces = []
    for at, piece in enumerate(split_pattern(re.sub(r"\$name\s+\$word", "$name$apart", pattern))):
        placeholders: Mapping[str, str] = {
            "$name": quote(name),
            "$word": _WORD,
            "$apart": f"({SOME_SPACE} {_WORD})?",  # Or the word would be read as part of the name.
        }
        pieces.append(placeholders[piece] if at % 2 else lark.spaced(piece))
    return " ".join(pieces).strip()


class Calls:
    """A turn's calls are `opening` and then `rest`. The caller puts the first in a terminal."""

    def __init__(
        self, lark: Lark, syntax: CallSyntax, tools: Sequence[HeldTool], *, is_parallel: bool
    ) -> None:
        self._lark, self._syntax, self._tools = lark, syntax, tools
        before, self._after = syntax.around.split("$calls")
        first, *middle, self._body, self._tail = split_pattern(syntax.call)
        self._middle = "".join(middle)
        self.sign = (before + first).strip()
        """The text by which the parser knows them. If there is none, they must open the reply."""
        self.opening = lark.spaced(before + first).strip()
        self._between = ""
        if is_parallel and syntax.separator is not None:
            self._between = lark.terminal(SPACE, lark.spaced((syntax.separator + first).lstrip()))
        one = lark.rule(any_of(map(self._call, tools)), self._closing(self._tail))
        self.rest = self._repeat(one)
        is_loose = syntax.around == "$calls" and not (syntax.separator or "").strip()
        self.rest_in_text = one if is_loose else self.rest
        """As `rest`, where text and more calls may follow."""

    def write_bare(self, space: str) -> str:
        """Return a rule for calls with no sign, which part from text only after the tool's name."""
        if self._body != "$json":
            raise SchemaError("this model's calls have no marker to tell them from text")
        lark, ways = self._lark, []
        for held in self._tools:
            name_key, name, arguments_key = map(quote_json, self._keys(held))
            head = lark.terminal(
                f"""{space} "{{" {SPACE} ({lark.spaced('"type" : "function" , ')})?""",
                f"{name_key} {lark.spaced(' : ')} {name} {lark.spaced(' , ')}",
                f"{arguments_key} {lark.spaced(' : ')}",
            )
            ways.append(f"{head} {lark.rule(json_rule(held.schema.whole))}")
        return self._repeat(lark.rule(any_of(ways), self._closing(f"}} {self._tail}")))

    def _repeat(self, one: str) -> str:
        more = f"({self._between} {one})*" if self._between else ""
        return self._lark.rule(one, more, self._closing(self._after))

    def _keys(self, held: HeldTool) -> tuple[str, str, str]:
        return self._syntax.name_key, held.tool.name, self._syntax.arguments_key

    def _closing(self, text: str) -> str:
        """Whitespace at its end is left to what follows."""
        words = self._lark.spaced(text.strip())
        return words and self._lark.terminal(SPACE, words)

    def _call(self, held: HeldTool) -> str:
        lark, syntax, schema = self._lark, self._syntax, held.schema
        middle = self._middle.rstrip() if syntax.parameter else self._middle
        head = lark.terminal(write_text(lark, middle, held.tool.name))
        if syntax.parameter:
            return f"{head} {Tagged(lark, schema, held.tool, syntax.parameter).write()}"
        if syntax.quote:
            return f"{head} {Quoted(lark, schema, syntax.quote).write()}"
        whole = schema.whole
        if self._body == "$json":
            name_key, name, arguments_key = self._keys(held)
            whole = {
                "type": "object",
                "properties": {name_key: {"const": name}, arguments_key: schema.root},
                "required": [name_key, arguments_key],
                "additionalProperties": False,
                "$defs": schema.shapes.defs,
            }
        return f"{head} {lark.rule(json_rule(whole))}"
