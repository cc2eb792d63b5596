"""Reads `tools` and `tool_choice`: which tools a reply may call, and whether it must."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from bedplate.plugin import RequestError, Tool
from bedplate.plugin.experimental import ChatOptions

Tools: TypeAlias = Sequence[Mapping[str, Any]]


def choose_tools(options: ChatOptions) -> tuple[tuple[Tool, ...], bool]:
    """Return the tools that the reply may call, and whether it must call one."""
    offered = _read_tools(options.tools or ())
    match options.tool_choice:
        case "none":
            return (), False
        case "auto":
            return tuple(offered.values()), False
        case "required":
            mode, names = "required", list(offered)
        case {"type": "function", "function": {"name": str(name)}}:
            mode, names = "required", [name]
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]},
        }:
            names = [function_of(tool).get("name", "") for tool in allowed]
        case _:
            raise RequestError(
                f"Invalid tool_choice={reprlib.repr(options.tool_choice)}. Send 'none', 'auto', "
                "'required' or {'type': 'function', 'function': {'name': ...}}.",
                "tool_choice",
            )
    for name in names:
        if not isinstance(name, str) or name not in offered:
            raise RequestError(
                f"tool_choice names {reprlib.repr(name)}, which is not in tools. Add it.",
                "tool_choice",
            )
    if mode == "required" and not names:
        raise RequestError(
            "tool_choice is 'required', but there are no tools. Send some.", "tool_choice"
        )
    return tuple(offered[name] for name in dict.fromkeys(names)), mode == "required"


def is_parallel(options: ChatOptions) -> bool:
    """Return whether the reply may have several calls. Naming a function asks for just one."""
    choice = options.tool_choice
    is_named = isinstance(choice, Mapping) and choice.get("type") == "function"
    return options.parallel_tool_calls and not is_named


def function_of(tool: Any) -> Mapping[str, Any]:
    """Return a tool's name, description and parameters, whether or not it wraps them."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def _read_tools(tools: Tools) -> dict[str, Tool]:
    """Return the tools by name. One without a name cannot be called, and is left out."""
    found: dict[str, Tool] = {}
    for function in map(function_of, tools):
        name, parameters = function.get("name"), function.get("parameters")
        if not (name and isinstance(name, str)):
            continue
        if name in found:
            raise RequestError(f"Two tools are named {reprlib.repr(name)}. Rename one.", "tools")
        found[name] = Tool(
            name=name,
            parameters=parameters if isinstance(parameters, Mapping) else {},
            is_strict=function.get("strict") is True,
        )
    return found
