"""Translates a request's `system` and `messages` to the chat completions format."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from bedplate_server.api.bodies import Body
from bedplate_server.api.conversation import as_content
from bedplate_server.api.handler import Json
from bedplate_server.api.messages.content import (
    Content,
    Document,
    Image,
    RedactedThinking,
    SearchResult,
    Text,
    Thinking,
    ToolChange,
    ToolReference,
    ToolResult,
    ToolUse,
    read_blocks,
    read_part,
    read_texts,
    refusal,
)
from bedplate_server.api.messages.tools import ToolSet

Effort = Literal["low", "medium", "high", "xhigh", "max"]

_READABLE: dict[str, type[Text | Document | SearchResult]] = {
    "text": Text,
    "document": Document,
    "search_result": SearchResult,
}
_IN_RESULT: dict[str, type[Text | Document | SearchResult | ToolReference | Image]] = {
    **_READABLE,
    "image": Image,
    "tool_reference": ToolReference,
}
_BY_ROLE: dict[str, dict[str, type[Body]]] = {
    "system": {"text": Text, "tool_addition": ToolChange, "tool_removal": ToolChange},
    "user": {**_READABLE, "image": Image, "tool_result": ToolResult},
    "assistant": {
        "text": Text,
        "thinking": Thinking,
        "redacted_thinking": RedactedThinking,
        "tool_use": ToolUse,
    },
}
# Claude Code starts its system prompt with this line, which Anthropic's server removes. We do too:
# its fingerprints change, so later prompts would miss the prefix cache.
_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\n]*;)*\s*")


class _TurnConfig(Body):
    """The `output_config` of a system message."""

    effort: Effort | None = None


class _Message(Body):
    """An entry of `messages`."""

    IGNORED = frozenset({"cache_control"})

    role: Literal["user", "assistant", "system"]
    content: Content = ""
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: _TurnConfig = _TurnConfig()


class History:
    """A request's messages in the chat completions format.

    The constructor translates them, and applies any tool changes in them to `tool_set`.
    """

    def __init__(self, system: Any, messages: Sequence[Any], tool_set: ToolSet) -> None:
        self.messages: list[Json] = []
        self.effort: Effort | None = None
        """The last reasoning effort that a message set."""
        self._tool_set = tool_set
        if texts := [_ATTRIBUTION.sub("", text) for text in read_texts(system, "system")]:
            self._add_text("system", texts)
        read = [read_part(_Message, each, f"messages[{at}]") for at, each in enumerate(messages)]
        last_user = max((at for at, each in enumerate(read) if each.role == "user"), default=-1)
        # The API merges consecutive messages of one role into a single turn.
        for role, turn in itertools.groupby(enumerate(read), lambda pair: pair[1].role):
            blocks = itertools.chain.from_iterable(
                self._blocks(message, at, is_past=at < last_user) for at, message in turn
            )
            if role == "assistant":
                self._add_assistant(blocks)
            else:
                self._add_turn(role, blocks)
        self.is_prefilled = read[-1].role == "assistant" and self._check_prefill(len(read) - 1)
        """Whether the reply continues the last message, which is the assistant's."""

    def _blocks(self, message: _Message, at: int, *, is_past: bool) -> Iterator[tuple[Body, str]]:
        """Yield a message's blocks and their paths. `is_past` means that a user message follows."""
        self.effort = message.output_config.effort or self.effort
        path = f"messages[{at}]"
        if message.role != "system" and message.model_fields_set != {"role", "content"}:
            raise refusal(path, f"Send {message.role} messages with role and content alone.")
        is_cleared = is_past and message.clear_at == "next_user_message"
        for block, where in read_blocks(message.content, f"{path}.content", _BY_ROLE[message.role]):
            if not (is_cleared and isinstance(block, Text)):
                yield block, where

    def _add_turn(self, role: str, blocks: Iterable[tuple[Body, str]]) -> None:
        """Add a user or system turn. Tool results go first, to directly follow their calls."""
        texts: list[str | Json] = []
        num_before = len(self.messages)
        for block, path in blocks:
            if isinstance(block, ToolResult):
                self._add_result(block, path)
            elif isinstance(block, ToolChange):
                self._tool_set.change(block, path)
            elif isinstance(block, Text | Document | SearchResult):
                texts.append(block.as_text(path))
            elif isinstance(block, Image):
                texts.append(block.as_part(path))
        self._add_text(role, texts)
        if role == "user" and len(self.messages) == num_before:
            self.messages.append({"role": role, "content": ""})

    def _add_text(self, role: str, texts: Sequence[str | Json]) -> None:
        if content := _as_content(texts):
            self.messages.append({"role": role, "content": content})

    def _add_result(self, result: ToolResult, path: str) -> None:
        texts: list[str | Json] = []
        for block, where in read_blocks(result.content, f"{path}.content", _IN_RESULT):
            if isinstance(block, ToolReference):
                self._tool_set.load(block.tool_name)
            texts.append(block.as_part(where) if isinstance(block, Image) else block.as_text(where))
        if result.is_error or result.status == "failed":  # Templates have no error flag.
            first, rest = (
                (texts[0], texts[1:]) if texts and isinstance(texts[0], str) else ("", texts)
            )
            is_marked = first[:5].lower() == "error"
            texts = [first if is_marked else f"Error: {first or 'the tool failed.'}", *rest]
        self.messages.append(
            {"role": "tool", "tool_call_id": result.tool_use_id, "content": _as_content(texts)}
        )

    def _add_assistant(self, blocks: Iterable[tuple[Body, str]]) -> None:
        texts, thoughts, calls = [], [], []
        for block, path in blocks:
            if isinstance(block, Text):
                texts.append(block.text)
            elif isinstance(block, Thinking):
                thoughts.append(block.as_text(path))
            elif isinstance(block, ToolUse):
                function = {"name": block.name, "arguments": block.input}
                calls.append({"id": block.id, "type": "function", "function": function})
        message: Json = {"role": "assistant", "content": _as_content(texts)}
        if reasoning := "\n".join(filter(None, thoughts)):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        self.messages.append(message)

    def _check_prefill(self, at: int) -> bool:
        """Return whether the final assistant message has text to continue. Drop it if empty."""
        last = self.messages[-1]
        if "tool_calls" in last:
            raise refusal(
                f"messages[{at}]",
                "The last message has a tool_use. Add a user message with its tool_result.",
            )
        if last["content"] or "reasoning_content" in last:
            return True
        self.messages.pop()
        return False


def _as_content(parts: Sequence[str | Json]) -> str | list[Json]:
    return as_content([part for part in parts if part])
