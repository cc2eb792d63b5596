"""From OpenAI's messages and tools to the engine's prompt."""

from __future__ import annotations

import asyncio
import reprlib
from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from bedplate import AsyncEngine, ContextLengthError
from bedplate_server.api.bodies import Body, parse_object, read_body
from bedplate_server.api.errors import ApiError, renaming
from bedplate_server.api.sizes import count_digits, walk
from bedplate_server.api.truncation import MOST_CHARACTERS

MOST_MESSAGES = 16384
MOST_TOOLS = 512
# The engine copies each, and a template may print them all in one call of the JSON encoder.
_MOST_TEMPLATE_VALUES = 300_000
_MOST_TEMPLATE_DIGITS = 1_000_000
# Several times what ordinary text has.
_MOST_CHARACTERS_PER_TOKEN = 16

_ROLES = ("system", "developer", "user", "assistant", "tool")


class Function(Body):
    IGNORED = frozenset({"description", "strict"})

    name: Annotated[str, Field(min_length=1, max_length=256)]
    parameters: dict[str, Any] = Field(default_factory=dict)


class Tool(Body):
    IGNORED = frozenset({"cache_control"})

    type: Literal["function"]
    function: Function


class _Toolbox(Body):
    tools: list[Tool]


class ConversationFields(Body):
    """Messages and tools reach the template as they were sent, since it may print them whole."""

    messages: SkipValidation[list[dict[str, Any]] | None] = None
    tools: Annotated[list[dict[str, Any]], Field(max_length=MOST_TOOLS)] = Field(
        default_factory=list
    )
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def functions(self) -> dict[str, Function]:
        found: dict[str, Function] = {}
        for tool in read_body(_Toolbox, {"tools": self.tools}).tools:
            if found.setdefault(tool.function.name, tool.function) is not tool.function:
                raise ApiError(f"Two tools are named {tool.function.name!r}. Rename one.", "tools")
        return found

    async def encode(self, engine: AsyncEngine, max_len: int | None = None) -> list[int]:
        if not isinstance(self.messages, list) or not 0 < len(self.messages) <= MOST_MESSAGES:
            raise ApiError(f"messages must be a list of 1 to {MOST_MESSAGES} messages.", "messages")
        budget = _Budget(engine.plan.max_model_len)
        messages = await asyncio.to_thread(self._adapt_messages, self.messages, budget)
        args = {"add_generation_prompt": self.add_generation_prompt, **self.chat_template_kwargs}
        with renaming({"template_args": "chat_template_kwargs"}):
            return await engine.chat_prompt(
                messages, tools=self.tools, template_args=args, max_len=max_len
            )

    def _adapt_messages(self, messages: list[Any], budget: _Budget) -> list[dict[str, Any]]:
        budget.spend(self.tools, "tools")
        budget.spend(self.chat_template_kwargs, "chat_template_kwargs")
        budget.spend(messages, "messages")
        return [_adapt(message, at, budget) for at, message in enumerate(messages)]


class _Budget:
    """Bounds what one request hands to the template: its values, their digits, and each text."""

    def __init__(self, max_model_len: int) -> None:
        self._values_left, self._digits_left = _MOST_TEMPLATE_VALUES, _MOST_TEMPLATE_DIGITS
        # The engine searches a text for the template's markers in one call, which holds the GIL.
        self._most_characters = max(MOST_CHARACTERS, _MOST_CHARACTERS_PER_TOKEN * max_model_len)

    def spend(self, value: Any, field: str) -> None:
        for part in walk(value):
            self._values_left -= 1
            self._digits_left -= count_digits(part)
            if self._values_left < 0 or self._digits_left < 0:
                raise ApiError(
                    f"With {field}, the conversation has over {_MOST_TEMPLATE_VALUES} keys and "
                    f"values, or over {_MOST_TEMPLATE_DIGITS} digits in numbers. Send less.",
                    field,
                )
            if isinstance(part, str) and len(part) > self._most_characters:
                raise ContextLengthError(
                    f"A text in {field} has {len(part)} characters, and the limit is "
                    f"{self._most_characters}. Shorten it.",
                    field,
                )


def _adapt(message: Any, at: int, budget: _Budget) -> dict[str, Any]:
    role = message.get("role") if isinstance(message, dict) else None
    if role not in _ROLES:
        raise ApiError(
            f"messages[{at}] has the role {reprlib.repr(role)}. Send an object whose role is one "
            f"of {', '.join(_ROLES)}.",
            "messages",
        )
    adapted = {**message, "role": "system" if role == "developer" else role}
    if calls := adapted.pop("tool_calls", None):
        if not isinstance(calls, list) or len(calls) > MOST_TOOLS:
            raise ApiError(
                f"messages[{at}].tool_calls must be a list of up to {MOST_TOOLS} calls.", "messages"
            )
        adapted["tool_calls"] = [_adapt_call(call, at, budget) for call in calls]
    return adapted


def _adapt_call(call: Any, at: int, budget: _Budget) -> Any:
    """OpenAI sends the arguments as a string, and templates expect the object."""
    match call:
        case {"function": {"name": str(), "arguments": str(text)} as function}:
            try:
                arguments = parse_object(text.encode() or b"{}", "text")
            except ApiError:
                return call  # A call that max_tokens cut short is still part of the history.
            budget.spend(arguments, "messages")
            return {**call, "function": {**function, "arguments": arguments}}
        case {"function": {"name": str()}}:
            return call
    raise ApiError(f"messages[{at}] has a tool call without a function's name.", "messages")
