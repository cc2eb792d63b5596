"""Small conversations with which a chat template is probed."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

from bedplate.builtin.chat.prompt.messages import Call, Message

# Digits pass unchanged through a template's filters.
STEM = "73910462"
"""Every text in a sample is this and two more digits."""
TOOL_NAME = f"f{STEM}00"
_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_FUNCTION = {"name": TOOL_NAME, "description": f"{STEM}01", "parameters": _PARAMETERS}
TOOLS = [{"type": "function", "function": _FUNCTION}]


def sample(*kinds: str) -> list[Message]:
    """Return a conversation in which no two texts are the same.

    A kind is a role, or `call` or `calls` for an assistant's turn with one or two answered calls.
    `+text` gives such a turn content, and `+thought` gives any turn reasoning.
    """
    texts = (f"{STEM}{number}" for number in count(10))
    messages = []
    for kind in kinds:
        role, *more = kind.split("+")
        calls = tuple(_call(texts) for _ in range({"call": 1, "calls": 2}.get(role, 0)))
        content = next(texts) if "text" in more or not calls else ""
        reasoning = next(texts) if "thought" in more else ""
        messages.append(Message("assistant" if calls else role, content, reasoning, calls))
    return messages


def _call(texts: Iterator[str]) -> Call:
    argument = next(texts)
    call_id = f"call{argument[-5:]}"  # Some templates demand nine letters and digits.
    result = Message("tool", next(texts), call_id=call_id, extra={"name": TOOL_NAME})
    return Call(call_id, TOOL_NAME, {"key": argument}, result)


def has_all(prompt: str, messages: list[Message]) -> bool:
    """Return whether a prompt has all of a sample's content, arguments and results."""
    texts = [line for message in messages for line in message.text.splitlines()]
    for call in (call for message in messages for call in message.calls):
        texts += [call.arguments] if isinstance(call.arguments, str) else call.arguments.values()
        texts += call.result.text.splitlines() if call.result else []
    return bool(prompt) and all(text in prompt for text in texts)
