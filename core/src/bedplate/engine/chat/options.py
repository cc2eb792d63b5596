"""What a caller asks of a chat beside its messages, checked."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict

from bedplate.plugin import ReplySpec, RequestError, Tool

Conversation: TypeAlias = Sequence[Mapping[str, Any]]
Tools: TypeAlias = Sequence[Mapping[str, Any]]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_CONTINUE = "continue_final_message"


class ChatPrompt(list[int]):
    """A chat's token ids. They also tell `stream` and `generate` how to read the reply."""

    def __init__(self, token_ids: Iterable[int], reply: ReplySpec, *, may_reason: bool) -> None:
        """Prompts come from `Engine.chat_prompt`."""
        super().__init__(token_ids)
        self.reply = reply
        self.may_reason = may_reason


class ChatKeywords(TypedDict, total=False):
    """The keywords that `chat` and `chat_prompt` take as OpenAI's API does."""

    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    reasoning_effort: str | None
    continue_final_message: bool


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """The arguments of `chat_prompt`. Making one checks them."""

    tools: Tools | None = None
    template_args: Mapping[str, Any] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        tools = () if self.tools is None else self.tools
        if not isinstance(tools, list | tuple) or not all(isinstance(t, Mapping) for t in tools):
            raise RequestError("tools must be a list of dicts, each a tool's JSON schema.", "tools")
        for name in ("parallel_tool_calls", _CONTINUE):
            if not isinstance(value := getattr(self, name), bool):
                raise RequestError(f"{name} is {reprlib.repr(value)}. Pass True or False.", name)
        if self.reasoning_effort not in (None, *EFFORTS):
            raise RequestError(
                f"reasoning_effort is {reprlib.repr(self.reasoning_effort)}. Give one of "
                f"{', '.join(EFFORTS)}.",
                "reasoning_effort",
            )
        _check_template_args(self.variables)

    @property
    def variables(self) -> Mapping[str, Any]:
        """What the caller gives the template."""
        return {} if self.template_args is None else self.template_args

    @property
    def is_continued(self) -> bool:
        """Whether the reply carries on the last message."""
        return self.continue_final_message or self.variables.get(_CONTINUE) is True

    def choose_tools(self) -> tuple[tuple[Tool, ...], bool]:
        """Return the tools that the reply may call, and whether it must call one."""
        offered = _read_tools(self.tools or ())
        match self.tool_choice:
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
                    f"Invalid tool_choice={reprlib.repr(self.tool_choice)}. Send 'none', 'auto', "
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

    @property
    def is_parallel(self) -> bool:
        """Whether the reply may have several calls. Naming a function asks for just one."""
        choice = self.tool_choice
        is_named = isinstance(choice, Mapping) and choice.get("type") == "function"
        return self.parallel_tool_calls and not is_named


def _check_template_args(args: Any) -> None:
    if not isinstance(args, Mapping) or not all(isinstance(name, str) for name in args):
        raise RequestError("template_args must be a dict, by variable name.", "template_args")
    for name in ("messages", "tools"):
        if name in args:
            raise RequestError(
                f"template_args cannot set {name!r}. Pass it as its own argument.", "template_args"
            )
    if not isinstance(args.get(_CONTINUE), bool | None):
        raise RequestError(f"{_CONTINUE} in template_args must be True or False.", "template_args")


def function_of(tool: Any) -> Mapping[str, Any]:
    """Return a tool's name, description and parameters, whether or not it wraps them."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def _read_tools(tools: Tools) -> dict[str, Tool]:
    """A tool without a name means something only to the template."""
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
