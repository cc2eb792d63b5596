"""Translates a Responses request's tools and `tool_choice` to the chat completions format.

A tool in a namespace becomes a function with a joined name. A custom tool, which takes free text,
becomes a function of one string.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from bedplate_server.api.bodies import Body, parse_object
from bedplate_server.api.conversation import MAX_TOOLS
from bedplate_server.api.errors import ApiError
from bedplate_server.api.handler import Json
from bedplate_server.api.responses.reading import read_by_type

Name = Annotated[str, Field(min_length=1, max_length=256)]
ToolList = Annotated[list[Any], Field(max_length=MAX_TOOLS)]

_NO_HOSTED_TOOLS = (
    "This server runs no hosted or built-in tools. Turn it off in the client, or offer it as a "
    "function that the client runs."
)


def function_name(namespace: str | None, name: str) -> str:
    """Return the name by which the model knows a tool."""
    return f"{namespace}__{name}" if namespace else name


def write_custom_input(text: str) -> str:
    """Return the arguments of the function call that stands for a custom tool's call."""
    return json.dumps({"input": text}, ensure_ascii=False)


def read_custom_input(arguments: str) -> str:
    """Return a custom tool's input. Malformed arguments are passed on, for the tool to refuse."""
    try:
        text = parse_object(arguments.encode(), "call").get("input")
    except ApiError:
        return arguments
    return text if isinstance(text, str) else arguments


class _Tool(Body):
    """Base of the entries of `tools`."""

    # These change nothing here: every tool is loaded, called directly and waited for.
    IGNORED = frozenset({"allowed_callers", "async", "defer_loading", "output_schema"})

    type: str
    name: Name
    description: str = ""


class _Function(_Tool):
    """A `function` tool, whose arguments are JSON."""

    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_chat_form(cls, given: Any) -> Any:
        if "function" in given:
            raise ApiError(
                "function belongs to chat completions. Put its fields beside type.", "function"
            )
        return given


class _Custom(_Tool):
    """A `custom` tool, whose input is free text."""

    format: dict[str, Any] | None = None


class _Namespace(_Tool):
    """A named group of tools."""

    tools: ToolList


class _AnyText(Body):
    """A custom tool's `format` of the type `text`."""

    type: str


class _Grammar(_AnyText):
    """A custom tool's `format` of the type `grammar`."""

    syntax: Literal["lark", "regex"]
    definition: str


class _NamedChoice(Body):
    """A `tool_choice` that names one tool."""

    type: str
    name: Name
    namespace: str | None = None


class _AllowedChoice(Body):
    """A `tool_choice` that lists the tools which may be called."""

    type: str
    mode: Literal["auto", "required"]
    tools: ToolList


_LEAVES: dict[str, type[_Tool]] = {"function": _Function, "custom": _Custom}
_TOOLS: dict[str, type[_Tool]] = {**_LEAVES, "namespace": _Namespace}
_INPUT_FORMATS: dict[str, type[_AnyText]] = {"text": _AnyText, "grammar": _Grammar}
_NAMED_CHOICES = dict.fromkeys(_LEAVES, _NamedChoice)


@dataclass(frozen=True)
class ClientTool:
    """A tool's name and kind as the client sent them, before it became a function."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class ToolSet:
    """One request's tools, validated and translated."""

    def __init__(self, tools: list[Any]) -> None:
        self.functions: list[Json] = []
        """The tools in the chat completions format."""
        self.targets: dict[str, ClientTool] = {}
        """Maps the function names that the model sees to the client's tools."""
        self.strict_if_possible: set[str] = set()
        """Custom tools, and functions that omit `strict` and forbid additional properties."""
        self.echo = [self._add(tool, f"tools[{at}]") for at, tool in enumerate(tools)]
        """The tools as the response repeats them."""

    def read_choice(self, choice: Any) -> str | Json:
        """Return `tool_choice` in the chat completions format."""
        if isinstance(choice, str):
            if choice not in ("none", "auto", "required"):
                raise ApiError(
                    f"Invalid tool_choice={choice[:100]!r}. Send 'none', 'auto', 'required' or "
                    "{'type': 'function', 'name': ...}.",
                    "tool_choice",
                )
            return choice
        kinds: dict[str, type[Body]] = {**_NAMED_CHOICES, "allowed_tools": _AllowedChoice}
        found = read_by_type(kinds, choice, "tool_choice", _NO_HOSTED_TOOLS)
        if not isinstance(found, _AllowedChoice):
            return self._name_function(choice, "tool_choice")
        allowed = [
            self._name_function(tool, f"tool_choice.tools[{at}]")
            for at, tool in enumerate(found.tools)
        ]
        return {"type": "allowed_tools", "allowed_tools": {"mode": found.mode, "tools": allowed}}

    def _name_function(self, given: Any, path: str) -> Json:
        choice = read_by_type(_NAMED_CHOICES, given, path, _NO_HOSTED_TOOLS)
        name = function_name(choice.namespace, choice.name)
        if name not in self.targets:
            # A tool in a namespace may go by its own name, if no other has it.
            alike = [joined for joined, target in self.targets.items() if target.name == name]
            name = alike[0] if len(alike) == 1 else name
        return {"type": "function", "function": {"name": name}}

    def _add(self, given: Any, path: str, namespace: str | None = None, preface: str = "") -> Json:
        """Register a tool or a namespace's tools, and return the JSON to echo in the response."""
        kinds = _LEAVES if namespace else _TOOLS
        tool = read_by_type(kinds, given, path, _NO_HOSTED_TOOLS)
        if isinstance(tool, _Namespace):
            # A namespace's description may be long, so only its first tool has it.
            preface = tool.description and f"The {tool.name}__* tools: {tool.description}"
            members = [
                self._add(member, f"{path}.tools[{at}]", tool.name, "" if at else preface)
                for at, member in enumerate(tool.tools)
            ]
            return {**dict(tool), "tools": members}
        if len(self.functions) == MAX_TOOLS:
            raise ApiError(f"There are over {MAX_TOOLS} tools. Send fewer.", "tools")
        name = function_name(namespace, tool.name)
        texts = [preface, tool.description]
        if isinstance(tool, _Function):
            fields = {"parameters": tool.parameters, "strict": tool.strict}
            if tool.strict is None and (tool.parameters or {}).get("additionalProperties") is False:
                self.strict_if_possible.add(name)
        else:
            note, fields = _describe_input(given.get("format"), f"{path}.format")
            texts.append(note)
            self.strict_if_possible.add(name)
        function = {"name": name, "description": "\n\n".join(filter(None, texts)) or None, **fields}
        function = {key: value for key, value in function.items() if value is not None}
        self.functions.append({"type": "function", "function": function})
        self.targets[name] = ClientTool(tool.name, namespace, isinstance(tool, _Custom))
        return dict(tool)


def _describe_input(given: Any, path: str) -> tuple[str, Json]:
    """Return a note on a custom tool's input for the model, and its function's other fields."""
    text: Json = {"type": "string"}
    parameters = {
        "type": "object",
        "properties": {"input": text},
        "required": ["input"],
        "additionalProperties": False,
    }
    advice = "Send text or grammar."
    grammar = None if given is None else read_by_type(_INPUT_FORMATS, given, path, advice)
    if not isinstance(grammar, _Grammar):
        return "", {"parameters": parameters}
    if grammar.syntax == "regex":
        text["pattern"] = f"^(?:{grammar.definition})$"
        return "", {"parameters": parameters, "strict": True}
    note = f"The input must follow this Lark grammar:\n{grammar.definition}"
    return note, {"parameters": parameters}
