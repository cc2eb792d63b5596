"""Offers tools to the model: where its chat template reads them, or else in the system text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from bedplate.builtin.chat.prompt.calls import to_json, write_calls
from bedplate.builtin.chat.prompt.messages import Call, Message, join_texts
from bedplate.builtin.chat.prompt.probes import TemplateProbe
from bedplate.builtin.chat.prompt.samples import TOOL_NAME, TOOLS, sample
from bedplate.builtin.chat.prompt.tool_choice import Tools, function_of
from bedplate.plugin import ReplyFormat, Tool

_PLACES = ("tools", "bare tools", "xml_tools", "functions", "system message")
_FUNCTION_KEYS = {"type", "name", "description", "parameters", "strict"}


def read_tools(tools: Tools) -> list[Mapping[str, Any]]:
    """Return tools in OpenAI's form, without nulls. Any other form is left to the template."""
    read: list[Mapping[str, Any]] = []
    for tool in map(_tidy, tools):
        if isinstance(tool.get("function"), Mapping):
            read.append({**tool, "function": _tidy(tool["function"])})
        elif "name" in tool and tool.keys() <= _FUNCTION_KEYS:
            tool.pop("type", None)
            read.append({"type": "function", "function": tool})
        else:
            read.append(tool)
    return read


def _tidy(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: item for key, item in fields.items() if item is not None and key != "cache_control"
    }


def find_tools_place(probe: TemplateProbe) -> str | None:
    """Return where the template reads tools, if it does."""
    for place in _PLACES:
        messages, variables = offer_tools(place, TOOLS, sample("user"))
        if TOOL_NAME in probe.prompt(messages, **variables):
            return place
    return None


def offer_tools(
    place: str | None, tools: Tools, messages: list[Message]
) -> tuple[list[Message], dict[str, Any]]:
    """Return the messages and the variables that put tools in this place."""
    variables: dict[str, Any] = {"tools": tools}
    functions = list(map(function_of, tools))
    if place == "bare tools":
        variables["tools"] = functions
    elif place == "xml_tools":
        variables[place] = functions
    elif place == "functions":
        variables[place] = to_json(tools, indent=4)
    elif place == "system message":
        system, *rest = _with_system(messages)
        messages = [replace(system, extra={"tools": to_json(functions), **system.extra}), *rest]
    return messages, variables


def describe_tools(
    format: ReplyFormat,
    functions: Sequence[Mapping[str, Any]],
    messages: list[Message],
    *,
    is_call_forced: bool,
) -> list[Message]:
    """Return messages whose system text says which tools there are, and how to call them."""
    listed = "\n".join(map(to_json, functions))
    example = write_calls(format, [Call("", "tool_name", {"argument_name": "value"})])
    advice = "Reply by calling a tool," if is_call_forced else "If you need a tool, call it"
    text = (
        f"You have these tools, each with a JSON schema of its arguments:\n{listed}\n\n"
        f"{advice} in this form:\n{example}"
    )
    system, *rest = _with_system(messages)
    return [replace(system, content=join_texts(system.text, text)), *rest]


def _with_system(messages: list[Message]) -> list[Message]:
    has_system = messages[0].role in ("system", "developer")
    return messages if has_system else [Message("system"), *messages]


def simplify_tools(probe: TemplateProbe, tools: Tools) -> list[Mapping[str, Any]]:
    """Return each tool in the fullest form that the template does not fail on."""

    def simplify(tool: Mapping[str, Any]) -> Mapping[str, Any]:
        if probe.prompt(sample("user"), tools=[tool]):
            return tool
        completed = _complete(function_of(tool))
        forms = [{"type": "function", "function": f} for f in (completed, _flatten(completed))]
        return next((form for form in forms if probe.prompt(sample("user"), tools=[form])), tool)

    return list(map(simplify, tools))


def _complete(function: Mapping[str, Any]) -> dict[str, Any]:
    """Add the keys that templates take for granted."""
    parameters = {"type": "object", "properties": {}, "required": []}
    parameters |= _tidy(_as_mapping(function.get("parameters")))
    return {**function, "description": function.get("description", ""), "parameters": parameters}


def _flatten(function: Mapping[str, Any]) -> dict[str, Any]:
    """Give each argument a plain type, and move the rest of the schema into the descriptions."""
    schema = dict(function["parameters"])
    tool = Tool(name="", parameters=function["parameters"])
    properties: dict[str, dict[str, Any]] = {}
    for key, each in _as_mapping(schema.pop("properties")).items():
        rest = dict(_as_mapping(each))
        kind = min(tool.types_of(key) - {"null"}, default="string")
        if rest.get("type") == kind:
            del rest["type"]
        description = _describe(rest.pop("description", ""), rest)
        properties[key] = {"type": kind, "description": description}
        if kind == "object":
            properties[key]["additionalProperties"] = True
    required = [key for key in properties if key in _as_list(schema["required"])]
    del schema["type"], schema["required"]
    return {
        **function,
        "description": _describe(function["description"], schema),
        "parameters": {"type": "object", "properties": properties, "required": required},
    }


def _describe(description: Any, schema: Mapping[str, Any]) -> str:
    return f"{description} JSON schema: {to_json(schema)}".strip() if schema else str(description)


def _as_mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
