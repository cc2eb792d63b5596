"""Grammar rules for a reply's tool calls, in one of the model's call syntaxes."""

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
from bedplate_server.structured.notations import QuotedArguments, TaggedArguments
from bedplate_server.structured.schemas import CleanSchema
from bedplate_server.structured.shapes import SchemaError

_WORD = "/[A-Za-z0-9]{0,32}/"


@dataclass(frozen=True)
class EnforcedTool:
    """A tool, with the schema that the grammar enforces on its arguments."""

    tool: Tool
    schema: CleanSchema


def write_text(lark: Lark, pattern: str, name: str = "") -> str:
    """Return a Lark expression for part of a format's pattern, filling in `$name` and `$word`."""
    pieces = []
    for at, piece in enumerate(split_pattern(re.sub(r"\$name\s+\$word", "$name$apart", pattern))):
        placeholders: Mapping[str, str] = {
            "$name": quote(name),
            "$word": _WORD,
            "$apart": f"({SOME_SPACE} {_WORD})?",  # Or the word would be read as part of the name.
        }
        pieces.append(placeholders[piece] if at % 2 else lark.spaced(piece))
    return " ".join(pieces).strip()


class CallRules:
    """The rules for a run of tool calls in one `CallSyntax`: `opening`, followed by `rest`.

    `opening` is an expression that the caller puts in a terminal, and `rest` is a rule.
    """

    def __init__(
        self, lark: Lark, syntax: CallSyntax, tools: Sequence[EnforcedTool], *, is_parallel: bool
    ) -> None:
        self._lark, self._syntax, self._tools = lark, syntax, tools
        before, self._after = syntax.around.split("$calls")
        first, *middle, self._body, self._tail = split_pattern(syntax.call)
        self._middle = "".join(middle)
        self.trigger = (before + first).strip()
        """The text by which the reply parser detects calls. If empty, calls must open the reply."""
        self.opening = lark.spaced(before + first).strip()
        self._between = ""
        if is_parallel and syntax.separator is not None:
            self._between = lark.terminal(SPACE, lark.spaced((syntax.separator + first).lstrip()))
        one = lark.rule(any_of(map(self._call, tools)), self._closing(self._tail))
        self.rest = self._repeat(one)
        is_loose = syntax.around == "$calls" and not (syntax.separator or "").strip()
        self.rest_in_text = one if is_loose else self.rest
        """The variant of `rest` for places where text and more calls may follow."""

    def write_bare(self, space: str) -> str:
        """Return a rule for calls with no trigger, which look like text until the tool's name."""
        if self._body != "$json":
            raise SchemaError("this model's calls have no marker to tell them from text")
        lark, ways = self._lark, []
        for enforced in self._tools:
            name_key, name, arguments_key = map(quote_json, self._keys(enforced))
            head = lark.terminal(
                f"""{space} "{{" {SPACE} ({lark.spaced('"type" : "function" , ')})?""",
                f"{name_key} {lark.spaced(' : ')} {name} {lark.spaced(' , ')}",
                f"{arguments_key} {lark.spaced(' : ')}",
            )
            ways.append(f"{head} {lark.rule(json_rule(enforced.schema.whole))}")
        return self._repeat(lark.rule(any_of(ways), self._closing(f"}} {self._tail}")))

    def _repeat(self, one: str) -> str:
        more = f"({self._between} {one})*" if self._between else ""
        return self._lark.rule(one, more, self._closing(self._after))

    def _keys(self, enforced: EnforcedTool) -> tuple[str, str, str]:
        return self._syntax.name_key, enforced.tool.name, self._syntax.arguments_key

    def _closing(self, text: str) -> str:
        """Return a terminal for closing text. Trailing whitespace is left to what follows."""
        words = self._lark.spaced(text.strip())
        return words and self._lark.terminal(SPACE, words)

    def _call(self, enforced: EnforcedTool) -> str:
        """Return an expression for one tool's name and arguments."""
        lark, syntax, schema = self._lark, self._syntax, enforced.schema
        middle = self._middle.rstrip() if syntax.parameter else self._middle
        head = lark.terminal(write_text(lark, middle, enforced.tool.name))
        if syntax.parameter:
            return (
                f"{head} {TaggedArguments(lark, schema, enforced.tool, syntax.parameter).write()}"
            )
        if syntax.quote:
            return f"{head} {QuotedArguments(lark, schema, syntax.quote).write()}"
        whole = schema.whole
        if self._body == "$json":
            name_key, name, arguments_key = self._keys(enforced)
            whole = {
                "type": "object",
                "properties": {name_key: {"const": name}, arguments_key: schema.root},
                "required": [name_key, arguments_key],
                "additionalProperties": False,
                "$defs": schema.shapes.defs,
            }
        return f"{head} {lark.rule(json_rule(whole))}"
