"""How a model writes its reasoning, text and tool calls, as data for the parser and for grammars.

A pattern is the text that the model writes, with placeholders such as `$name`. Whitespace in it
stands for any whitespace or none, except beside `$value`, where it is exact.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from bedplate.plugin.experimental.vision import PromptImage

ReplyPart = Literal["start", "reasoning", "content"]

_PLACEHOLDER = re.compile(r"(\$[a-z_]+)")


def split_pattern(pattern: str) -> list[str]:
    """Return a pattern's literals and placeholders by turns, with a literal first and last."""
    return _PLACEHOLDER.split(pattern)


def _check(name: str, pattern: str, *allowed: str) -> None:
    """Raise unless a pattern has the placeholders of one of `allowed`, plus any earlier `$word`."""
    found = split_pattern(pattern)[1::2]
    needed = " ".join([each for each in found[:-1] if each != "$word"] + found[-1:])
    if needed not in allowed:
        raise ValueError(f"{name}={pattern!r} must have the placeholders {' or '.join(allowed)}")


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """One way of writing a turn's tool calls."""

    call: str
    """One call: `$json`, an object with its name and arguments, or `$name` and `$arguments`.

    `$word` stands for letters and digits that mean nothing to the caller, such as an id.
    """
    around: str = "$calls"
    """What encloses all the calls. If neither has text before `$json`, calls open the reply."""
    separator: str | None = "\n"
    """What stands between two calls. None if a turn has only one."""
    arguments_key: str = "arguments"
    """Where `$json` has the arguments."""
    name_key: str = "name"
    """Where `$json` has the name."""
    parameter: str | None = None
    """If set, `$arguments` is this for each argument, with its `$key` and `$value`.

    A string is written bare and any other value as JSON, so the tool's schema gives the type,
    unless `$is_string`, which is `true` or `false`, stands before the value.
    """
    quote: str | None = None
    """If set, `$arguments` is like a JSON object, with bare keys and this around raw strings."""

    def __post_init__(self) -> None:
        is_json = self.parameter is None and self.quote is None
        _check("call", self.call, "$name $arguments", *(["$json"] if is_json else []))
        _check("around", self.around, "$calls")
        if self.parameter is not None:
            _check("parameter", self.parameter, "$key $value", "$key $is_string $value")
            if not all(text.strip() for text in split_pattern(self.parameter)[::2]):
                raise ValueError(f"parameter={self.parameter!r} needs text around each placeholder")


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """How one family of models writes a reply."""

    name: str
    signs: tuple[str, ...]
    """A checkpoint has this format if its chat template's source has all of these."""
    calls: tuple[CallSyntax, ...] = ()
    """Each way in which the model writes calls, the usual one first."""
    reasoning: str | None = "<think>\n$reasoning\n</think>"
    """The pattern of reasoning. Ignored unless the template or vocabulary has its first marker."""
    content: tuple[str, ...] = ("$content",)
    """Each way in which the model writes text, that of a final answer first."""

    def __post_init__(self) -> None:
        if self.reasoning is not None:
            _check("reasoning", self.reasoning, "$reasoning")
            if not all(text.strip() for text in self.reasoning.split("$reasoning")):
                raise ValueError(f"reasoning={self.reasoning!r} needs text on both sides")
        for pattern in self.content:
            _check("content", pattern, "$content")


@dataclass(frozen=True, kw_only=True)
class Tool:
    """A function that the model may call."""

    name: str
    parameters: Mapping[str, Any]
    """The JSON schema of its arguments, as the caller gave it. It may be empty."""
    is_strict: bool = False
    """The caller asks that the arguments fit the schema even where no call is forced."""

    def types_of(self, key: str) -> frozenset[str]:
        """Return the JSON types that the schema names for an argument. None named means any."""
        schemas = []
        for schema in self._alternatives([self.parameters]):
            properties = schema.get("properties")
            is_listed = isinstance(properties, Mapping) and key in properties
            schemas.append(
                schema["properties"][key] if is_listed else schema.get("additionalProperties")
            )
        types: list[Any] = []
        for schema in self._alternatives(schemas):
            types += _as_list(schema.get("type", []))
            values = [schema["const"]] if "const" in schema else _as_list(schema.get("enum", []))
            types += [_JSON_TYPES.get(type(value)) for value in values]
            if schema.get("nullable") is True:
                types.append("null")
        return frozenset(name for name in types if isinstance(name, str))

    def _alternatives(self, pending: list[Any]) -> Iterator[Mapping[str, Any]]:
        """Yield these schemas, and all that they refer to or combine."""
        seen: set[int] = set()
        while pending:
            schema = pending.pop()
            if isinstance(schema, Mapping) and id(schema) not in seen:
                seen.add(id(schema))
                yield schema
                for keyword in ("anyOf", "oneOf", "allOf"):
                    pending += _as_list(schema.get(keyword, []))
                if isinstance(reference := schema.get("$ref"), str):
                    target: Any = self.parameters
                    for step in reference.split("/")[1:]:
                        target = target.get(step) if isinstance(target, Mapping) else None
                    pending.append(target)


_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


@dataclass(frozen=True, kw_only=True)
class ReplySpec:
    """What one chat's reply may hold, and how it is written."""

    format: ReplyFormat
    markers: Mapping[str, int]
    """The ids of the tokens in the format's patterns, by spelling.

    Only the token itself is structure. The same spelling in ordinary tokens is text.
    """
    start: ReplyPart = "start"
    """Where the prompt leaves off: before any reasoning, inside it, or past it."""
    tools: tuple[Tool, ...] = ()
    """The tools that may be called."""
    is_call_forced: bool = False
    """The reply must be calls, after any reasoning."""
    is_parallel: bool = True
    """The reply may have more than one call."""
    is_prefilled: bool = False
    """The prompt ends with the start of the reply's content, which the model continues."""

    @property
    def needs_grammar(self) -> bool:
        """Whether a plugin has to hold the reply's calls to their schemas."""
        return self.is_call_forced or any(tool.is_strict for tool in self.tools)


class ChatPrompt(list[int]):
    """A chat's token ids. They also tell `stream` and `generate` how to read the reply."""

    def __init__(
        self,
        token_ids: Iterable[int],
        reply: ReplySpec,
        *,
        may_reason: bool,
        images: Sequence[PromptImage] = (),
    ) -> None:
        """Prompts come from `Engine.chat_prompt`."""
        super().__init__(token_ids)
        self.reply = reply
        self.may_reason = may_reason
        self.images = images
        """In the order of their tokens. A copy of the ids alone has none."""


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call that the model makes of one of a chat's tools."""

    id: str = field(compare=False)
    """Nine random letters and digits, for the result's `tool_call_id`."""
    name: str
    arguments: str
    """A JSON object as text. It is invalid if the model wrote it so, or was cut short."""


@dataclass(frozen=True, kw_only=True)
class ToolCallDelta:
    """What one token added to a tool call."""

    index: int
    """Which of the completion's calls it is."""
    id: str | None = None
    name: str | None = None
    """With `id`, set in a call's first delta only."""
    arguments: str = ""
