"""Learns what a chat template does by rendering small conversations with it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import product
from typing import Any

from bedplate.engine.chat.template import ChatTemplate
from bedplate.plugin import BedplateError

# Digits pass unchanged through a template's filters.
ASSISTANT_TEXT = "7391046281"
"""What every assistant's message says."""
OTHER_TEXT = "7391046282"
"""What every other message, and a tool's description, says."""
_FIRST, _SECOND, _UNREAD, _ARGUMENT = "7391046283", "7391046284", "7391046285", "7391046286"

_CALL_ID = "call00001"  # Some templates demand nine letters and digits.
_USER = {"role": "user", "content": OTHER_TEXT}
_ASSISTANT = {"role": "assistant", "content": ASSISTANT_TEXT}
_RESULT = {"role": "tool", "content": OTHER_TEXT, "tool_call_id": _CALL_ID, "name": "f"}
_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_FUNCTION = {"name": "f", "description": OTHER_TEXT, "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


def _call(content: str | None, arguments: Any, count: int = 1) -> dict[str, Any]:
    function = {"name": "f", "arguments": arguments}
    call = {"id": _CALL_ID, "type": "function", "function": function}
    return {"role": "assistant", "content": content, "tool_calls": [call] * count}


def _with_json_arguments(call: Any) -> Any:
    match call:
        case {"function": {"arguments": dict(arguments)} as function}:
            with suppress(TypeError, ValueError, RecursionError):  # Escaping refuses these by name.
                text = json.dumps(arguments, ensure_ascii=False)
                return {**call, "function": {**function, "arguments": text}}
    return call


# Templates differ in which of these forms they take.
_CALL_FORMS = list(
    product((ASSISTANT_TEXT, None), ({"a": _ARGUMENT}, json.dumps({"a": _ARGUMENT})))
)
# For each role, conversations with a message of it, and that message's index.
_CONVERSATIONS: dict[str, list[tuple[list[dict[str, Any]], int]]] = {
    "user": [([_USER], 0), ([{**_USER, "role": "system"}, _USER], 1)],
    "system": [([{**_USER, "role": "system"}, _USER], 0)],
    "developer": [([{**_USER, "role": "developer"}, _USER], 0)],
    "assistant": [([_USER, _ASSISTANT, _USER], 1)],
    "tool": [([_USER, _call(*form), _RESULT], 2) for form in _CALL_FORMS],
}


class TemplateProbe:
    """Answers questions about one checkpoint's chat templates."""

    def __init__(self, template: ChatTemplate, variables: Mapping[str, Any]) -> None:
        self._template = template
        self._variables = variables
        self._answers: dict[tuple[str, bool, bool], bool] = {}

    def shape(self, messages: list[dict[str, Any]], has_tools: bool) -> list[dict[str, Any]]:
        """Give each content, and each call of a tool, the form that the template reads."""
        shaped = []
        for message in messages:
            content, reads = message["content"], partial(self._reads, message["role"], has_tools)
            if isinstance(content, str):
                if not reads(as_parts=False) and reads(as_parts=True):
                    content = [{"type": "text", "text": content}]
            elif content is not None and not reads(as_parts=True):
                content = "\n".join(part["text"] for part in content)
            shaped.append(self._shape_calls({**message, "content": content}))
        return shaped

    def prompts(self) -> Iterator[str]:
        """Yield prompts that between them have a turn of every role, with and without tools."""
        for conversations in _CONVERSATIONS.values():
            for messages, _ in conversations:
                for has_tools in (False, True):
                    yield self._prompt(messages, has_tools)
                    yield self._prompt([*messages, _ASSISTANT, _USER], has_tools)

    def plain_prompts(self) -> list[str]:
        """Return prompts in which no tool is offered or called."""
        return [self._prompt([_USER, _ASSISTANT, *end], False) for end in ([], [_USER])]

    def calling_prompts(self) -> list[str]:
        """Return prompts that end with an assistant's calls. Some markers only follow a second."""
        return [
            self._prompt([_USER, _call(*form, n)], False) for form in _CALL_FORMS for n in (1, 2)
        ]

    def offering_prompt(self) -> str:
        """Return a prompt in which a tool is offered."""
        return self._prompt([_USER], True)

    def _shape_calls(self, message: dict[str, Any]) -> dict[str, Any]:
        calls = message.get("tool_calls")
        if not calls or not isinstance(calls, list | tuple):
            return message
        content, arguments = self._call_form
        if content is None and not message["content"]:
            message = {**message, "content": None}
        if isinstance(arguments, str):
            message = {**message, "tool_calls": [_with_json_arguments(call) for call in calls]}
        return message

    @cached_property
    def _call_form(self) -> tuple[str | None, Any]:
        """DeepSeek's templates may need the arguments as JSON text, and a content of null."""
        for form in _CALL_FORMS:
            if _ARGUMENT in self._render([_USER, _call(*form), _RESULT], True):
                return form
        return _CALL_FORMS[0]

    def _reads(self, role: str, has_tools: bool, *, as_parts: bool) -> bool:
        """Return whether the template writes out all the text of content in this form."""
        key = (role if role in _CONVERSATIONS else "user", has_tools, as_parts)
        if key not in self._answers:
            self._answers[key] = self._try_content(*key)
        return self._answers[key]

    def _try_content(self, role: str, has_tools: bool, as_parts: bool) -> bool:
        # A template that prints the list itself shows the key that it has no reason to read.
        parts = [{"type": "text", "text": text, "x": _UNREAD} for text in (_FIRST, _SECOND)]
        content = parts if as_parts else _FIRST + _SECOND
        for messages, index in _CONVERSATIONS[role]:
            changed = list(messages)
            changed[index] = {**messages[index], "content": content}
            prompt = self._render(changed, has_tools)
            if _FIRST in prompt and _SECOND in prompt and _UNREAD not in prompt:
                return True
        return False

    def _prompt(self, messages: list[dict[str, Any]], has_tools: bool) -> str:
        return self._render(self.shape(messages, has_tools), has_tools)

    def _render(self, messages: list[dict[str, Any]], has_tools: bool) -> str:
        """Return nothing if the template refuses the conversation."""
        variables = {"messages": messages, "tools": _TOOLS if has_tools else None}
        try:
            return self._template.render({**self._variables, **variables})
        except BedplateError:
            return ""
