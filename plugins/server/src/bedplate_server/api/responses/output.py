"""Writes a reply's blocks as the `output` items of a response, and as streaming events."""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from bedplate import Logprob
from bedplate_server.api.blocks import Block, BlockEvent
from bedplate_server.api.handler import Json
from bedplate_server.api.logprobs import chat_logprobs
from bedplate_server.api.responses.items import (
    call_fragment,
    pack_reasoning,
    reasoning_fragment,
    text_fragment,
)
from bedplate_server.api.responses.tools import ClientTool, read_custom_input


def new_id(prefix: str) -> str:
    """Return an unguessable id, since anyone who has an id can read what is stored under it."""
    return f"{prefix}_{secrets.token_hex(24)}"


class OutputItem(ABC):
    """Writes one block as an item of `output`. The caller adds its events' sequence numbers."""

    def __init__(self, block: Block, id_prefix: str) -> None:
        self.block = block
        self.id = new_id(id_prefix)

    def as_json(self) -> Json:
        """Return the item, with all of the block's text so far."""
        return self._item("incomplete" if self.block.is_cut else "completed", self.block.text)

    def events(self, event: BlockEvent) -> Iterator[Json]:
        place = {"output_index": self.block.index}
        if event.step == "start":
            item = self._item("in_progress", None)
            yield {"type": "response.output_item.added", **place, "item": item}
            yield from self._opening()
        elif event.step == "grow":
            yield from self._growth(event)
        else:
            yield from self._closing(self.block.text)
            yield {"type": "response.output_item.done", **place, "item": self.as_json()}

    def _event(self, name: str, **fields: object) -> Json:
        place = {"item_id": self.id, "output_index": self.block.index}
        return {"type": f"response.{name}", **place, **fields}

    @abstractmethod
    def fragment(self) -> bytes:
        """Return the item in the form that is stored for later requests (see `items.py`)."""

    @abstractmethod
    def _item(self, status: str, text: str | None) -> Json:
        """Return the item's JSON. `text` is None when the item has only just started."""

    def _opening(self) -> list[Json]:
        return []

    @abstractmethod
    def _growth(self, event: BlockEvent) -> list[Json]:
        """Return the events for text that was added to the block."""

    @abstractmethod
    def _closing(self, text: str) -> list[Json]:
        """Return the events that end the block, given its whole text."""


class MessageItem(OutputItem):
    """A text block, as a `message` item."""

    def __init__(self, block: Block, vocabulary: Sequence[bytes]) -> None:
        super().__init__(block, "msg")
        self._vocabulary = vocabulary

    def fragment(self) -> bytes:
        return text_fragment("assistant", self.block.text)

    def _item(self, status: str, text: str | None) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "status": status}
        return {**head, "content": [] if text is None else [self._part(text)]}

    def _part(self, text: str) -> Json:
        logprobs = self._describe(self.block.logprobs)
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _describe(self, logprobs: list[Logprob]) -> list[Json]:
        return chat_logprobs(logprobs, self._vocabulary)["content"] if logprobs else []

    def _opening(self) -> list[Json]:
        return [self._event("content_part.added", content_index=0, part=self._part(""))]

    def _growth(self, event: BlockEvent) -> list[Json]:
        logprobs = self._describe(event.logprobs)
        return [
            self._event("output_text.delta", content_index=0, delta=event.text, logprobs=logprobs)
        ]

    def _closing(self, text: str) -> list[Json]:
        part = self._part(text)
        return [
            self._event("output_text.done", content_index=0, text=text, logprobs=part["logprobs"]),
            self._event("content_part.done", content_index=0, part=part),
        ]


class ReasoningItem(OutputItem):
    """A reasoning block, as a `reasoning` item.

    A requested summary repeats the whole reasoning, because many clients show nothing else.
    """

    def __init__(self, block: Block, has_summary: bool) -> None:
        super().__init__(block, "rs")
        self._has_summary = has_summary

    def fragment(self) -> bytes:
        return reasoning_fragment(self.block.text)

    def _item(self, status: str, text: str | None) -> Json:
        item = {"id": self.id, "type": "reasoning", "status": status, "summary": [], "content": []}
        if text is None:
            return item
        return {
            **item,
            "summary": [{"type": "summary_text", "text": text}] if self._has_summary else [],
            "content": [{"type": "reasoning_text", "text": text}],
            "encrypted_content": pack_reasoning(text),
        }

    def _opening(self) -> list[Json]:
        return self._part_events("added", "")

    def _growth(self, event: BlockEvent) -> list[Json]:
        return self._text_events("delta", delta=event.text)

    def _closing(self, text: str) -> list[Json]:
        return self._text_events("done", text=text) + self._part_events("done", text)

    def _text_events(self, step: str, **fields: str) -> list[Json]:
        events = [self._event(f"reasoning_text.{step}", content_index=0, **fields)]
        if self._has_summary:
            events.append(self._event(f"reasoning_summary_text.{step}", summary_index=0, **fields))
        return events

    def _part_events(self, step: str, text: str) -> list[Json]:
        part = {"type": "reasoning_text", "text": text}
        events = [self._event(f"content_part.{step}", content_index=0, part=part)]
        if self._has_summary:
            part = {"type": "summary_text", "text": text}
            events.append(self._event(f"reasoning_summary_part.{step}", summary_index=0, part=part))
        return events


class FunctionCallItem(OutputItem):
    """A tool call, as a `function_call` item."""

    def __init__(self, block: Block, target: ClientTool) -> None:
        super().__init__(block, "ctc" if target.is_custom else "fc")
        self._head = {"id": self.id, "call_id": block.call_id, "name": target.name}
        if target.namespace:
            self._head["namespace"] = target.namespace

    def fragment(self) -> bytes:
        return call_fragment(self.block.call_id, self.block.name, self.block.text)

    def _item(self, status: str, text: str | None) -> Json:
        return {"type": "function_call", **self._head, "status": status, "arguments": text or ""}

    def _growth(self, event: BlockEvent) -> list[Json]:
        return [self._event("function_call_arguments.delta", delta=event.text)]

    def _closing(self, text: str) -> list[Json]:
        return [self._event("function_call_arguments.done", arguments=text)]


class CustomCallItem(FunctionCallItem):
    """A `custom_tool_call` item. Its input is sent at once, when the JSON around it is complete."""

    def _item(self, status: str, text: str | None) -> Json:
        text = read_custom_input(text) if text else ""
        return {"type": "custom_tool_call", **self._head, "status": status, "input": text}

    def _growth(self, event: BlockEvent) -> list[Json]:
        return []

    def _closing(self, text: str) -> list[Json]:
        text = read_custom_input(text)
        return [
            self._event("custom_tool_call_input.delta", delta=text),
            self._event("custom_tool_call_input.done", input=text),
        ]
