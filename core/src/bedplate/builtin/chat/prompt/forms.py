"""The keys and types in which a chat template reads a message, and how they are found out."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from bedplate.builtin.chat.prompt.images import as_parts, has_image
from bedplate.builtin.chat.prompt.messages import Call, Message
from bedplate.builtin.chat.prompt.samples import STEM, has_all, sample

AS_PART = "content"
"""The `reasoning_key` of a template that reads reasoning as a part of the content."""
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "tool_plan", AS_PART)
_ROLES = ("user", "system", "developer", "assistant", "tool")
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
# Matches where a template printed a sample's list of parts, or its arguments as a Python dict.
_PRINTED = re.compile(r"""["']type["']: ?["'](?:text|thinking)["']|'key': '""")

Render = Callable[[list[dict[str, Any]]], str]


@dataclass(frozen=True)
class MessageForm:
    """Writes messages as the dicts that one template reads."""

    takes_parts: frozenset[str] = frozenset()
    """The roles whose content may be a list of parts."""
    needs_parts: frozenset[str] = frozenset()
    blank: str = ""
    """The content of an assistant's message that says nothing."""
    reasoning_key: str | None = None
    needs_reasoning: bool = False
    """Every assistant's message must have the key."""
    no_content: tuple[str | None, ...] = ("",)
    """The values of `content` that may stand for none, in a message with calls."""
    needs_json_text: bool = False
    """Arguments must be text."""
    takes_any_text: bool = True
    """Arguments may be text that is no JSON object."""
    needs_short_ids: bool = False
    takes_named_calls: bool = True
    """A message with calls may have a `name`."""

    def write(self, messages: Iterable[Message]) -> list[dict[str, Any]]:
        return [self._write_message(each) for turn in messages for each in (turn, *turn.results)]

    def _write_message(self, message: Message) -> dict[str, Any]:
        written = {"role": message.role, "content": self._write_content(message), **message.extra}
        if message.role == "assistant" and (message.reasoning or self.needs_reasoning):
            if self.reasoning_key == AS_PART:
                thought = {"type": "thinking", "thinking": message.reasoning}
                written["content"] = [thought, *_as_parts(message)]
            else:
                written[self.reasoning_key or _REASONING_KEYS[0]] = message.reasoning
        if message.calls:
            written["tool_calls"] = [self._write_call(call) for call in message.calls]
            if not self.takes_named_calls:
                written.pop("name", None)
        if message.call_id:
            written["tool_call_id"] = self._write_id(message.call_id)
        return written

    def _write_content(self, message: Message) -> Any:
        role, text = message.role if message.role in _ROLES else "user", message.text
        if not text and message.calls:
            return message.content if message.content in self.no_content else self.no_content[0]
        if has_image(text):
            return _as_parts(message)
        if role in (self.takes_parts if isinstance(message.content, tuple) else self.needs_parts):
            return _as_parts(message)
        return text or (self.blank if role == "assistant" else "")

    def _write_call(self, call: Call) -> dict[str, Any]:
        arguments = call.arguments
        if isinstance(arguments, str) and not self.takes_any_text:
            arguments = {"arguments": arguments}
        if self.needs_json_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": call.name, "arguments": arguments}
        return {"id": self._write_id(call.id), "type": "function", "function": function}

    def _write_id(self, call_id: str) -> str:
        if not self.needs_short_ids or _SHORT_ID.fullmatch(call_id):
            return call_id
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


def _as_parts(message: Message) -> list[dict[str, str]]:
    texts = message.content if isinstance(message.content, tuple) else [message.text]
    if has_image(message.text):
        return [part for text in texts for part in as_parts(text)]
    return [{"type": "text", "text": text} for text in texts]


def learn_form(render: Render, render_thinking: Render) -> MessageForm:
    """Find a template's form by trial. The renderers return "" if the template refuses.

    `render_thinking` turns thinking on and adds no generation prompt, which shows most reasoning.
    """
    form = MessageForm()

    def works(messages: list[Message], **changes: Any) -> bool:
        prompt = render(replace(form, **changes).write(messages))
        return has_all(prompt, messages) and not _PRINTED.search(prompt)

    def first_working(messages: list[Message], *options: dict[str, Any]) -> MessageForm:
        return replace(form, **next((each for each in options if works(messages, **each)), {}))

    def with_parts(role: str, *kinds: str) -> MessageForm:
        takes, needs = form.takes_parts | {role}, form.needs_parts | {role}
        in_parts = [_in_parts(message, role) for message in sample(*kinds)]
        if not works(in_parts, takes_parts=takes):
            return form
        needs = form.needs_parts if works(sample(*kinds)) else needs
        return replace(form, takes_parts=takes, needs_parts=needs)

    form = with_parts("user", "user")
    form = with_parts("system", "system", "user")
    form = with_parts("developer", "developer", "user")
    form = first_working(sample("user", "assistant", "user"), {}, {"needs_reasoning": True})
    form = with_parts("assistant", "user", "assistant", "user")
    user, answer, question = sample("user", "assistant", "user")
    form = first_working([user, replace(answer, content=""), question], {}, {"blank": " "})

    user, turn = sample("user", "call")
    (call,) = turn.calls

    def calling(**changes: Any) -> list[Message]:
        return [user, replace(turn, calls=(replace(call, result=None, **changes),))]

    options = product((("",), (None,)), (False, True))
    form = first_working(calling(), *({"no_content": a, "needs_json_text": b} for a, b in options))
    with_null = render(replace(form, no_content=(None,)).write(calling()))
    # Some templates write a turn of its own for an empty content, and others print a null.
    if has_all(with_null, calling()) and len(with_null) < len(render(form.write(calling()))):
        form = replace(form, no_content=("", None))
    form = with_parts("tool", "user", "call")
    form = first_working(calling(arguments=f"{STEM}99"), {}, {"takes_any_text": False})
    form = first_working(calling(id="call_with_a_long_id"), {}, {"needs_short_ids": True})
    named = [user, replace(turn, extra={"name": "agent"})]
    form = first_working(named, {}, {"takes_named_calls": False})

    for key, kind in product(_REASONING_KEYS, ("call+thought", "assistant+thought")):
        messages = sample("user", kind)
        prompt = render_thinking(replace(form, reasoning_key=key).write(messages))
        if messages[1].reasoning in prompt and not _PRINTED.search(prompt):
            return replace(form, reasoning_key=key)
    return form


def _in_parts(message: Message, role: str) -> Message:
    """Return the sample message with two text parts wherever it, or a result, has this role."""
    if message.role == role:
        return replace(message, content=(message.text, f"{STEM}99"))
    calls = [replace(c, result=c.result and _in_parts(c.result, role)) for c in message.calls]
    return replace(message, calls=tuple(calls))
