"""The grammar of a chat's whole reply: free reasoning, then text, structured output or calls.

The grammar must agree with the engine's reply parser on where each part starts and ends.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from bedplate.plugin import ReplySpec, split_pattern
from bedplate_server.structured.calls import CallRules, EnforcedTool, write_text
from bedplate_server.structured.lark import (
    ANY_SPACE,
    ANYTHING,
    BYTES,
    SPACE,
    TEXT,
    Lark,
    all_of,
    any_of,
    json_rule,
    quote_json,
    without,
)
from bedplate_server.structured.shapes import TOO_COMPLEX, Node, SchemaError

_VISIBLE = r"/(?u:[^\s\x1c-\x1f])/"
_MAX_SPELT_CHARACTERS = 1 << 20
_LINE_BREAKS = r"/\n{0,4}/"
_ONE_MORE = r"/(?s:.)+/"


class ReplyGrammar:
    """Writes the grammar of one reply, in the model's reply format."""

    def __init__(self, reply: ReplySpec, tools: Sequence[EnforcedTool]) -> None:
        self._reply = reply
        self._lark = lark = Lark(reply.markers)
        self._names = [enforced.tool.name for enforced in tools]
        self._strict_names = [enforced.tool.name for enforced in tools if enforced.tool.is_strict]
        self._syntaxes = reply.format.calls if tools else ()
        self._calls = [
            CallRules(lark, syntax, tools, is_parallel=reply.is_parallel)
            for syntax in self._syntaxes
        ]
        opening, closing = (reply.format.reasoning or "$reasoning").split("$reasoning")
        self._opens_reasoning = self._lark.as_parsed(opening)
        closes = f"{ANYTHING} {self._lark.as_parsed(closing)}"
        self._reasoning_text = without(closes, [f"{closes} {_ONE_MORE}"])
        """Reasoning, up to and including the first text that closes it."""
        self._unfinished_reasoning = without(ANYTHING, [f"{closes} {BYTES}"])

    def write_forced(self) -> str:
        """Return a grammar for one or more calls."""
        return self._lark.write(f"{self._reasoning()} {any_of(self._all_calls(SPACE))}")

    def write_free(self, *, may_reason_later: bool) -> str:
        """Return a grammar for free text, in which each call is enforced from its trigger on."""
        lark, opens = self._lark, self._opens_reasoning
        excluded = self._structure_in_text()
        if opens and may_reason_later:
            excluded.append(f"{BYTES} {opens} {BYTES}")
        text = lark.terminal(without(ANYTHING, excluded))
        triggered = [calls for calls in self._calls if calls.trigger]
        parts = [f"{lark.terminal(text, each.opening)} {each.rest_in_text}" for each in triggered]
        ends = [text, *(each.write_bare(SPACE) for each in self._calls if not each.trigger)]
        if opens and may_reason_later:
            parts.append(lark.terminal(text, opens, self._reasoning_text))
            ends.append(lark.terminal(text, opens, self._unfinished_reasoning))
        repeated = f"{any_of(parts)}*" if parts else ""
        ways = [f"{self._reasoning()} {repeated} {any_of(ends)}"]
        if self._reasoning():
            ways.append(lark.terminal(self._into_reasoning(), self._unfinished_reasoning))
        return lark.write(any_of(ways))

    def write_structured(self, structure: Node | str) -> str:
        """Return a grammar for either calls or content that fits `structure`.

        `structure` is a JSON schema, or a Lark expression for a regex or choices.
        """
        is_json = isinstance(structure, dict)
        ways = []
        if self._reply.start != "reasoning":
            # Whitespace here would rule out the content, and so push the model into a call.
            ways += self._all_calls("", is_beside_text=not is_json)
            ways += self._contents(structure, follows_marker=False)
        if self._opens_reasoning and self._reply.start != "content":
            lead = "" if self._reply.start == "reasoning" else self._opens_reasoning
            thought = self._lark.terminal(lead, self._reasoning_text, SPACE if is_json else "")
            after = self._all_calls(SPACE, is_beside_text=not is_json)
            after += self._contents(structure, follows_marker=True)
            ways.append(f"{thought} {any_of(after)}")
        return self._lark.write(any_of(ways))

    def _into_reasoning(self) -> str:
        return "" if self._reply.start == "reasoning" else f"{SPACE} {self._opens_reasoning}"

    def _reasoning(self) -> str:
        """Return the reasoning that may or must come first, as part of a rule."""
        if not self._opens_reasoning or self._reply.start == "content":
            return ""
        thought = self._lark.terminal(self._into_reasoning(), self._reasoning_text)
        return thought if self._reply.start == "reasoning" else f"{thought}?"

    def _all_calls(self, space: str, *, is_beside_text: bool = False) -> list[str]:
        """Return an expression for the calls in each of the model's syntaxes."""
        # Unless whitespace may come last, a line break after a call would force another.
        end = self._lark.terminal(SPACE)
        return [
            f"{each.write_bare(space)} {end}"
            if is_beside_text and not each.trigger
            else f"{self._lark.terminal(space, each.opening)} {each.rest} {end}"
            for each in self._calls
        ]

    def _structure_in_text(self) -> list[str]:
        """Return expressions for the text in which the parser would find calls or reasoning."""
        found = []
        if self._opens_reasoning and self._reply.start == "start":
            found.append(f"{ANY_SPACE} {self._opens_reasoning} {BYTES}")
        for syntax, calls in zip(self._syntaxes, self._calls, strict=True):
            if calls.trigger:
                found.append(f"{BYTES} {self._lark.as_parsed(calls.trigger)} {BYTES}")
                continue
            keys = (syntax.name_key, syntax.arguments_key, "arguments", "parameters", "type")
            first, name = any_of(map(quote_json, keys)), quote_json(syntax.name_key)
            names = any_of(map(quote_json, self._names))
            found.append(
                f'{ANY_SPACE} "{{" {ANY_SPACE} ({first} {BYTES})? {name} {ANY_SPACE} ":" '
                f"{ANY_SPACE} {names} {BYTES}"
            )
        return found

    def _contents(self, structure: Node | str, *, follows_marker: bool) -> list[str]:
        """Return an expression for the structure inside each wrapper that content may have."""
        wrappers = [pattern.split("$content") for pattern in self._reply.format.content]
        wrappers = [each for each in wrappers if each[1] == wrappers[0][1]]
        if self._reply.start == "content":  # The prompt may have opened one.
            wrappers.append(["", ""])
        lark, ways = self._lark, []
        for head, closing in wrappers:
            opening = f"{_LINE_BREAKS * follows_marker} {write_text(lark, head)}" if head else ""
            end = lark.spaced(closing.rstrip())
            if isinstance(structure, dict):
                body = lark.rule(json_rule(self._excluding_calls(structure)))
                opening = lark.terminal(opening, SPACE * bool(head))
                ways.append(f"{opening} {body} {lark.terminal(end)}")
            else:
                text = self._verbatim_text(structure, follows_marker or bool(head), closing)
                ways.append(lark.terminal(opening, text, end))
        return ways

    def _verbatim_text(self, text: str, follows_marker: bool, closing: str) -> str:
        """Return the expression `text`, limited to strings that the parser returns unchanged."""
        excluded = self._structure_in_text()
        heads = [split_pattern(pattern)[0] for pattern in self._reply.format.content]
        excluded += [f"{ANY_SPACE} {self._lark.as_parsed(head)} {BYTES}" for head in heads if head]
        if closing.strip():
            excluded += [f"{BYTES} {self._lark.as_parsed(closing)} {BYTES}", rf"{BYTES} /(?u:\s)/"]
        text = self._lark.terminal(without(text, excluded))
        if not follows_marker:
            return text
        # The parser trims whitespace here, except for an indentation on a line of its own.
        flush = all_of([text, f"({_VISIBLE} {TEXT})?"])
        indented = all_of([text, rf"/[ \t]+/ {_VISIBLE} {TEXT}"])
        return any_of([f"{_LINE_BREAKS} {flush}", rf'{_LINE_BREAKS} "\n" {indented}'])

    def _excluding_calls(self, schema: Node) -> Node:
        """Narrow a schema, so that content cannot be mistaken for a strict tool's bare call."""
        pairs = zip(self._syntaxes, self._calls, strict=True)
        keys = [syntax.name_key for syntax, calls in pairs if not calls.trigger]
        if not (keys and self._strict_names):
            return schema
        other_name = {"pattern": f"^({_other_than(self._strict_names)})$"}
        unlike = {"patternProperties": {f"^{re.escape(key)}$": other_name for key in keys}}
        return {**schema, "allOf": [*schema.get("allOf", []), unlike]}


def _other_than(words: list[str]) -> str:
    """Return a regex for any text but these words."""
    if sum(len(word) ** 2 for word in words) > _MAX_SPELT_CHARACTERS:
        raise SchemaError(f"{TOO_COMPLEX} beside tools with such long names")
    following: dict[str, set[str]] = {word: set() for word in words}
    for word in words:
        for length, character in enumerate(word):
            following.setdefault(word[:length], set()).add(character)

    def spell(characters: Sequence[str]) -> str:
        return "".join(f"\\x{{{ord(character):x}}}" for character in characters)

    ways = []
    for start, characters in following.items():
        other = f"[^{spell(sorted(characters))}]" if characters else "(?s:.)"
        ways.append(f"{spell(start)}({other}(?s:.*)){'' if start in words else '?'}")
    return "|".join(ways)
