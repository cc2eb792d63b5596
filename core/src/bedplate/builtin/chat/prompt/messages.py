"""Reads a conversation in any of the forms that clients of OpenAI's chat API send."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import from_json

from bedplate.builtin.chat.prompt.images import take_image
from bedplate.plugin import RequestError

_REASONING_KEYS = (
    *("reasoning_content", "reasoning", "thinking"),
    *("reasoning_details", "thinking_blocks"),
)
_READ_KEYS = {"role", "content", "refusal", "tool_calls", "function_call", "tool_call_id"}
# Clients send these back as they got them, and they hold nothing for the model.
_ECHOED_KEYS = {"annotations", "parsed", "index", "cache_control", "provider_specific_fields"}
_KNOWN_KEYS = {*_REASONING_KEYS, *_READ_KEYS, *_ECHOED_KEYS}


@dataclass
class Call:
    """A call of a tool, with its result if the conversation has one."""

    id: str
    name: str
    arguments: Mapping[str, Any] | str
    """A string only if they are not a JSON object, as when the call was cut short."""
    result: Message | None = None


@dataclass(frozen=True)
class Message:
    """One turn. A tool's result stands alone only if it answers no call."""

    role: str
    content: str | tuple[str, ...] | None = ""
    """A tuple has the text of each part."""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""
    """The call that a result answers."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Other keys, such as `name`, which a template may read."""

    @property
    def text(self) -> str:
        return "\n".join(self.content) if isinstance(self.content, tuple) else self.content or ""

    @property
    def results(self) -> list[Message]:
        return [call.result for call in self.calls if call.result]

    def without_results(self) -> Message:
        return replace(self, calls=tuple(replace(call, result=None) for call in self.calls))


def join_messages(messages: Sequence[Message]) -> Message:
    """Return several messages as one. Only the last may have calls."""
    if len(messages) == 1:
        return messages[0]
    return replace(
        messages[0],
        content=join_texts(*(message.text for message in messages)),
        reasoning=join_texts(*(message.reasoning for message in messages)),
        calls=messages[-1].calls,
    )


def join_texts(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def read_messages(messages: Any, images: list[object]) -> list[Message]:
    """Check a caller's messages, and put each result with its call. Any images join `images`."""
    if not is_list(messages) or not messages:
        raise RequestError(
            "messages must be a list of at least one message, such as "
            "[{'role': 'user', 'content': 'Hello'}].",
            "messages",
        )
    return _pair([_read_message(x, f"messages[{at}]", images) for at, x in enumerate(messages)])


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _read_message(message: Any, name: str, images: list[object]) -> Message:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not role or not isinstance(role, str):
        raise RequestError(f"{name} must be a dict with a role, such as 'user'.", "messages")
    role = "tool" if role == "function" else role
    # Templates ask whether a key is there, and would print a null as "None".
    given = {key: value for key, value in message.items() if value is not None}
    if "audio" in given:
        raise RequestError(f"{name} has audio, which is not supported. Send text.", "messages")
    content, thoughts = given.get("content"), []
    if is_list(content):
        thoughts = [part for part in given["content"] if role == "assistant" and _is_thought(part)]
        parts = [part for part in given["content"] if not (thoughts and _is_thought(part))]
        content = tuple(_read_part(part, name, images) for part in parts) or ""
    elif not (isinstance(content, str) or (content is None and role in ("assistant", "tool"))):
        raise RequestError(f"{name} needs content: a string or a list of text parts.", "messages")
    read = Message(
        role,
        content,
        call_id=_read_id(given.get("tool_call_id")),
        extra={key: value for key, value in given.items() if key not in _KNOWN_KEYS},
    )
    if role != "assistant":
        return read
    if refusal := given.get("refusal"):
        text = _read_part({"type": "refusal", "refusal": refusal}, name, images)
        read = replace(read, content=join_texts(read.text, text))
    # A client may send the same reasoning in several spellings.
    spellings = map(_read_thought, [*map(given.get, _REASONING_KEYS), thoughts])
    return replace(
        read, reasoning=next(filter(None, spellings), ""), calls=_read_calls(given, name)
    )


def _read_part(part: Any, name: str, images: list[object]) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image" | "image_url"}:
            return take_image(part, name, images)
        case {"type": str(kind)} if kind not in ("text", "refusal"):
            problem = f"a part of type {kind[:40]!r}, which is not supported"
        case _:
            problem = "a malformed part"
    raise RequestError(
        f"{name} has {problem}. Send parts as {{'type': 'text', 'text': '...'}}.", "messages"
    )


def _is_thought(part: Any) -> bool:
    kinds = ("thinking", "reasoning", "redacted_thinking")
    return isinstance(part, Mapping) and part.get("type") in kinds


def _read_thought(value: Any, depth: int = 4) -> str:
    """Return the text in a string, a block or a list of blocks. An encrypted block has none."""
    if isinstance(value, str):
        return value
    if depth and isinstance(value, Mapping):
        keys = ("text", "thinking", "reasoning", "content", "summary")
        return _read_thought(next(filter(None, map(value.get, keys)), None), depth - 1)
    if depth and is_list(value):
        return "\n".join(filter(None, (_read_thought(item, depth - 1) for item in value)))
    return ""


def _read_calls(message: Mapping[str, Any], name: str) -> tuple[Call, ...]:
    calls = message.get("tool_calls") or []
    if not is_list(calls):
        raise RequestError(f"{name}.tool_calls must be a list of calls.", "messages")
    if not calls and message.get("function_call"):
        calls = [message["function_call"]]
    return tuple(_read_call(call, name) for call in calls)


def _read_call(call: Any, name: str) -> Call:
    match call:
        case {"custom": {"name": str(tool), "input": text}}:
            return Call(_read_id(call.get("id")), tool, {"input": text})
        case {"function": {"name": str(tool)} as function} | ({"name": str(tool)} as function):
            return Call(_read_id(call.get("id")), tool, _read_arguments(function, name))
    raise RequestError(f"{name} has a tool call without a function's name. Add it.", "messages")


def _read_id(value: Any) -> str:
    return str(value) if isinstance(value, str | int) else ""


def _read_arguments(function: Mapping[str, Any], name: str) -> Mapping[str, Any] | str:
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            value = from_json(arguments.strip().encode() or b"{}", allow_inf_nan=False)
        except ValueError:
            return arguments
        return value if isinstance(value, dict) else {} if value is None else arguments
    if arguments is None or isinstance(arguments, Mapping):
        return arguments or {}
    raise RequestError(
        f"{name} has a tool call whose arguments are of type {type(arguments).__name__}. Send a "
        "JSON object, or its text.",
        "messages",
    )


def _pair(messages: list[Message]) -> list[Message]:
    """Move each result into its call, and give each call an id of its own."""
    paired: list[Message] = []
    waiting: defaultdict[tuple[str, ...], deque[Call]] = defaultdict(deque)
    ids: set[str] = set()

    def find(*key: str) -> Call | None:
        calls = waiting[key]
        while calls and calls[0].result:
            calls.popleft()
        return calls[0] if calls else None

    for message in messages:
        if message.role == "tool":
            if message.call_id:
                call = find("id", message.call_id) or find("id", "")
            else:
                name = message.extra.get("name")
                call = (find("name", name) if isinstance(name, str) else None) or find()
            if call:
                extra = {**message.extra, "name": message.extra.get("name") or call.name}
                call.result = replace(message, call_id=call.id, extra=extra)
                continue
        elif message.role in ("user", "assistant") and not message.calls:
            waiting.clear()
        for call in message.calls:
            for key in (("id", call.id), ("name", call.name), ()):
                waiting[key].append(call)
            if not call.id or call.id in ids:
                call.id = f"auto{len(ids):05}"
            ids.add(call.id)
        paired.append(message)
    return paired
