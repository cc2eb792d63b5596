"""`Conversation`, the common form of chat completions, responses and messages requests."""

from __future__ import annotations

import asyncio
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from bedplate import AsyncEngine, ChatPrompt, ContextLengthError, RequestError
from bedplate_server.api.bodies import parse_object
from bedplate_server.api.errors import ApiError
from bedplate_server.api.sampling import check_grammar_size
from bedplate_server.api.sizes import count_digits, count_punctuation, walk
from bedplate_server.api.truncation import MAX_TEXT_CHARACTERS

MAX_MESSAGES = 16384
MAX_TOOLS = 512
# The engine copies every value, and a template may print them all in one call of the JSON encoder.
_MAX_TEMPLATE_VALUES = 300_000
_MAX_TEMPLATE_DIGITS = 1_000_000
# Several times the ratio of ordinary text.
_MAX_CHARACTERS_PER_TOKEN = 16

_MAX_DECODING = 2
_IMAGE_TURNS: WeakKeyDictionary[AsyncEngine, asyncio.Semaphore] = WeakKeyDictionary()

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """A chat's messages and the constraints on its reply, in the chat completions format."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    template_args: dict[str, Any] = field(default_factory=dict)
    structure: dict[str, Any] | None = None
    """The schema, regex or choices that the reply must match, for the `structured` plugin."""

    def __post_init__(self) -> None:
        """Refuse a tool whose schema is too large for a grammar, before the request is queued."""
        for tool in self.tools:
            match tool, self.tool_choice:
                case _, "none":
                    return
                case {"function": {"parameters": schema, "name": name} as function}, choice:
                    named = {"type": "function", "function": {"name": name}}
                    if function.get("strict") or choice in ("required", named):
                        check_grammar_size([schema], "tools")

    async def encode(self, engine: AsyncEngine, max_len: int | None = None) -> ChatPrompt:
        """Check the limits, and return the prompt. `max_len` defaults to the context."""
        has_images = await asyncio.to_thread(self._check_limits, engine.plan.max_model_len)
        if not has_images:
            return await self._render(engine, max_len)
        # A decoded image may take hundreds of megabytes, and text must still find a thread.
        async with _IMAGE_TURNS.setdefault(engine, asyncio.Semaphore(_MAX_DECODING)):
            rendering = asyncio.ensure_future(self._render(engine, max_len))
            try:
                return await asyncio.shield(rendering)
            finally:  # Its thread goes on if the client leaves, and so keeps the turn.
                await asyncio.gather(rendering, return_exceptions=True)

    async def _render(self, engine: AsyncEngine, max_len: int | None) -> ChatPrompt:
        args, effort = dict(self.template_args), self.reasoning_effort
        if effort is None and args.get("reasoning_effort") == "none":
            effort = args.pop("reasoning_effort")  # Few templates would act on it themselves.
        return await engine.chat_prompt(
            self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=effort,
            continue_final_message=self.continue_final_message,
            template_args=args,
            max_len=max_len,
        )

    def _check_limits(self, max_model_len: int) -> bool:
        """Return whether there are images."""
        if not isinstance(self.messages, list) or not 0 < len(self.messages) <= MAX_MESSAGES:
            raise RequestError(
                f"messages must be a list of 1 to {MAX_MESSAGES} messages.", "messages"
            )
        if len(self.tools) > MAX_TOOLS:
            raise RequestError(f"There are over {MAX_TOOLS} tools. Send fewer.", "tools")
        budget = _Budget(max_model_len)
        budget.image_urls = {id(url) for url in _image_urls(self.messages)}
        for name in ("tools", "tool_choice", "template_args", "messages"):
            budget.spend(getattr(self, name), name)
        for at, message in enumerate(self.messages):
            _check_role(message, at)
            for function in _called_functions(message, at):
                if isinstance(function, dict) and isinstance(function.get("arguments"), str):
                    budget.spend_on_json(function["arguments"])
        return bool(budget.image_urls)


class _Budget:
    """Limits what one request gives the template: count of values, digits and length of a text."""

    def __init__(self, max_model_len: int) -> None:
        self.image_urls: set[int] = set()
        """The identities of the strings that are images, which no template sees."""
        self._values_left, self._digits_left = _MAX_TEMPLATE_VALUES, _MAX_TEMPLATE_DIGITS
        # The engine searches a text for the template's markers in one call, which holds the GIL.
        self._max_characters = max(MAX_TEXT_CHARACTERS, _MAX_CHARACTERS_PER_TOKEN * max_model_len)

    def spend(self, value: Any, param: str) -> None:
        for part in walk(value):
            self._take(1, count_digits(part), param)
            is_long = isinstance(part, str) and len(part) > self._max_characters
            if is_long and id(part) not in self.image_urls:
                raise ContextLengthError(
                    f"A text in the conversation has {len(part)} characters, and the limit is "
                    f"{self._max_characters}. Shorten it.",
                    param,
                )

    def spend_on_json(self, text: str) -> None:
        """Count a tool call's JSON arguments, which the engine will parse for the template."""
        data = text.encode()
        try:
            self.spend(parse_object(data, "text"), "messages")
        except ApiError:
            # Truncated arguments are allowed. Count the most that a parser could find in them.
            num_digits = len(data) - len(data.translate(None, b"0123456789"))
            self._take(sum(count_punctuation(data)), num_digits, "messages")

    def _take(self, num_values: int, num_digits: int, param: str) -> None:
        self._values_left -= num_values
        self._digits_left -= num_digits
        if self._values_left < 0 or self._digits_left < 0:
            raise RequestError(
                f"The conversation has over {_MAX_TEMPLATE_VALUES} keys and values, or over "
                f"{_MAX_TEMPLATE_DIGITS} digits in numbers. Send less.",
                param,
            )


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def as_content(parts: Sequence[str | dict[str, Any]]) -> str | list[dict[str, Any]]:
    """Return a message's content. Several texts stay parts, to be joined as the template needs."""
    if len(parts) < 2 and all(isinstance(part, str) for part in parts):
        return "".join(map(str, parts))
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def _image_urls(messages: list[Any]) -> Iterator[str]:
    for message in messages:
        content = message.get("content") if isinstance(message, dict) else None
        for part in content[:_MAX_TEMPLATE_VALUES] if isinstance(content, list) else ():
            match part:
                case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
                    yield url


def _check_role(message: Any, at: int) -> None:
    role = message.get("role") if isinstance(message, dict) else None
    if role not in _ROLES:
        raise RequestError(
            f"messages[{at}] has the role {reprlib.repr(role)}. Send an object whose role is one "
            f"of {', '.join(_ROLES)}.",
            "messages",
        )


def _called_functions(message: dict[str, Any], at: int) -> list[Any]:
    """Return the `function` of each tool call in a message. Their contents are not checked."""
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list) or len(calls) > MAX_TOOLS:
        raise RequestError(
            f"messages[{at}].tool_calls must be a list of up to {MAX_TOOLS} calls.", "messages"
        )
    functions = [call.get("function", call) for call in calls if isinstance(call, dict)]
    return [*functions, message.get("function_call")]
