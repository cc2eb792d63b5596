"""Validates the `input` items of a Responses request, and turns them into chat messages.

Each item first becomes a "fragment": the JSON of a chat message that holds only that item. The
store keeps fragments, and `merge_fragments` joins those that form one assistant turn.
"""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from pydantic import Field
from pydantic_core import from_json, to_json

from bedplate_server.api.bodies import Body
from bedplate_server.api.conversation import as_content, image_part
from bedplate_server.api.errors import ApiError
from bedplate_server.api.handler import Json
from bedplate_server.api.responses.reading import read_by_type
from bedplate_server.api.responses.tools import Name, function_name, write_custom_input

FindItem = Callable[[str], bytes | None]

_REASONING_PREFIX = "bedplate.1."


def pack_reasoning(text: str) -> str:
    """Return a reasoning item's `encrypted_content`, which is all that many clients send back.

    The text is encoded, not encrypted: the same item also has it in the clear.
    """
    return _REASONING_PREFIX + base64.b64encode(text.encode()).decode()


def _unpack_reasoning(packed: str) -> str | None:
    if not packed.startswith(_REASONING_PREFIX):
        return None
    try:
        return base64.b64decode(packed.removeprefix(_REASONING_PREFIX), validate=True).decode()
    except ValueError:
        return None


class _Text(Body):
    """A text part of an item's content."""

    IGNORED = frozenset(
        {"annotations", "cache_control", "logprobs", "parsed", "prompt_cache_breakpoint"}
    )

    type: str
    text: str


class _Refusal(_Text):
    """A `refusal` part, which is read as text."""

    text: str = Field(alias="refusal")


class _Image(Body):
    """An `input_image` part. The model's own processor decides the detail."""

    IGNORED = frozenset({"cache_control", "detail", "prompt_cache_breakpoint"})
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {"file_id": ()}

    type: str
    image_url: str


_PARTS: dict[str, type[_Text]] = {
    **dict.fromkeys(("input_text", "output_text", "reasoning_text", "summary_text", "text"), _Text),
    "refusal": _Refusal,
}


def _read_parts(
    content: Any, path: str, kinds: Mapping[str, type[_Text | _Image]]
) -> list[str | Json]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise ApiError(f"{path} must be a string or a list of parts.", path)
    advice = f"Send input_text{' or input_image' * ('input_image' in kinds)} parts here."
    parts = (read_by_type(kinds, part, f"{path}[{at}]", advice) for at, part in enumerate(content))
    return [part.text if isinstance(part, _Text) else image_part(part.image_url) for part in parts]


def _read_texts(content: Any, path: str) -> list[str]:
    return list(map(str, _read_parts(content, path, _PARTS)))


def _read_content(content: Any, path: str) -> str | list[Json]:
    return as_content(_read_parts(content, path, {**_PARTS, "input_image": _Image}))


class _Item(Body):
    """Base of the input items. Used directly, it is an `item_reference`."""

    # Clients send output items back with whatever the API or their own library added.
    IGNORED = frozenset(
        {
            "async",
            "async_",
            "caller",
            "created_by",
            "internal_chat_message_metadata_passthrough",
            "parsed_arguments",
            "phase",
            "status",
        }
    )

    type: str
    id: str = ""

    def fragment(self, path: str, find_item: FindItem) -> bytes:
        """Return the item's fragment. For a reference, that is the stored item with this id."""
        found = find_item(self.id)
        if found is None:
            raise ApiError(
                f"{path} refers to the item {self.id[:100]!r}, which is not stored. Its response "
                "had store=false or another cache_salt, or has been dropped. Send the item itself.",
                f"{path}.id",
                code="item_not_found",
            )
        return found


class _Message(_Item):
    """A `message` item."""

    role: Literal["system", "developer", "user", "assistant"]
    content: Any

    def fragment(self, path: str, find_item: FindItem) -> bytes:
        if self.role == "assistant":
            return text_fragment(self.role, "".join(_read_texts(self.content, f"{path}.content")))
        return to_json(
            {"role": self.role, "content": _read_content(self.content, f"{path}.content")}
        )


class _Reasoning(_Item):
    """A `reasoning` item. Its text is the content, the packed content, the summary or stored."""

    content: Any = ()
    summary: Any = ()
    encrypted_content: str = ""

    def fragment(self, path: str, find_item: FindItem) -> bytes:
        content = "\n\n".join(_read_texts(self.content or [], f"{path}.content"))
        summary = "\n\n".join(_read_texts(self.summary or [], f"{path}.summary"))
        text = content or _unpack_reasoning(self.encrypted_content) or summary
        if not text and (stored := find_item(self.id)):
            return stored
        if not text and self.encrypted_content:
            raise ApiError(
                f"{path} has only an encrypted_content that this server did not write and cannot "
                "read. Leave the item out, or start a new conversation.",
                f"{path}.encrypted_content",
                code="invalid_encrypted_content",
            )
        return reasoning_fragment(text)


class _Call(_Item):
    """A `function_call` item."""

    call_id: Name
    name: Name
    namespace: str | None = None
    arguments: str

    def fragment(self, path: str, find_item: FindItem) -> bytes:
        text = (
            write_custom_input(self.arguments) if self.type != "function_call" else self.arguments
        )
        return call_fragment(self.call_id, function_name(self.namespace, self.name), text)


class _CustomCall(_Call):
    """A `custom_tool_call` item, whose input is free text."""

    arguments: str = Field(alias="input")


class _Result(_Item):
    """The output of a function call or a custom tool call."""

    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: Any

    def fragment(self, path: str, find_item: FindItem) -> bytes:
        content = _read_content(self.output, f"{path}.output")
        if self.call_id:
            return to_json({"role": "tool", "tool_call_id": self.call_id, "content": content})
        if self.name:
            name = function_name(self.namespace, self.name)
            return to_json({"role": "tool", "name": name, "content": content})
        raise ApiError(
            f"{path}.call_id is required.", f"{path}.call_id", code="missing_required_parameter"
        )


_ITEMS: dict[str, type[_Item]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _Call,
    "function_call_output": _Result,
    "custom_tool_call": _CustomCall,
    "custom_tool_call_output": _Result,
    "item_reference": _Item,
}


def read_item(given: Any, path: str, find_item: FindItem) -> bytes:
    """Check an input item, and return its fragment."""
    is_bare_id = isinstance(given, dict) and "id" in given and given.keys() <= {"id", "type"}
    advice = f"Leave it out. The types are {', '.join(_ITEMS)}."
    item = read_by_type(_ITEMS, given, path, advice, "item_reference" if is_bare_id else "message")
    return item.fragment(path, find_item)


def text_fragment(role: str, text: str) -> bytes:
    return to_json({"role": role, "content": text})


def reasoning_fragment(text: str) -> bytes:
    return to_json({"role": "assistant", "reasoning": text})


def call_fragment(call_id: str, name: str, arguments: str) -> bytes:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return to_json({"role": "assistant", "call": call})


@dataclass
class _Turn:
    """Collects the fragments that form one assistant message."""

    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def takes(self, fragment: Json) -> bool:
        """Return whether `fragment` belongs to this turn.

        Text ends a turn, unless the turn has calls: their results must come right after it.
        """
        return "call" in fragment or bool(self.calls) or not self.content

    def add(self, fragment: Json) -> None:
        if "call" in fragment:
            self.calls.append(fragment["call"])
        elif "content" in fragment:
            self.content.append(fragment["content"])
        else:
            self.reasoning.append(fragment["reasoning"])

    def message(self) -> Json:
        message: Json = {"role": "assistant", "content": "".join(self.content)}
        if self.reasoning:
            message["reasoning_content"] = "\n\n".join(self.reasoning)
        if self.calls:
            message["tool_calls"] = self.calls
        return message


def merge_fragments(fragments: Iterable[bytes]) -> list[Json]:
    """Return the chat messages of a conversation's fragments."""
    messages: list[Json | _Turn] = []
    call_ids = set()
    for fragment in map(from_json, fragments):
        if fragment["role"] != "assistant":
            if (call_id := fragment.get("tool_call_id")) and call_id not in call_ids:
                raise ApiError(
                    f"input has the output of the call {call_id[:100]!r}, but not that call. Send "
                    "the call's item before it, or the previous_response_id that has it.",
                    "input",
                )
            messages.append(fragment)
        elif fragment.get("reasoning") != "":
            turn = messages[-1] if messages else None
            if not (isinstance(turn, _Turn) and turn.takes(fragment)):
                messages.append(turn := _Turn())
            turn.add(fragment)
            if "call" in fragment:
                call_ids.add(fragment["call"]["id"])
    return [each.message() if isinstance(each, _Turn) else each for each in messages]
