"""Groups a reply's deltas into blocks of reasoning, text and tool calls."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import from_json

from bedplate import Completion, Delta, Logprob

BlockKind = Literal["reasoning", "text", "call"]
Ending = Literal["stop", "tool_calls", "length"]


@dataclass(kw_only=True)
class Block:
    """One stretch of reasoning or text, or one tool call."""

    index: int
    """The block's position in the reply."""
    kind: BlockKind
    call_id: str = ""
    name: str = ""
    """The tool's name. Only a call has this and `call_id`."""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    is_cut: bool = False
    """Whether the reply ended in the middle of this block. Set before its `end` event."""

    @property
    def text(self) -> str:
        """The reasoning, the text or the call's arguments, so far."""
        return "".join(self.pieces)


@dataclass(frozen=True)
class BlockEvent:
    """Reports that a block started, gained text or ended."""

    step: Literal["start", "grow", "end"]
    block: Block
    text: str = ""
    """The text that a `grow` event adds, which is never empty."""
    logprobs: list[Logprob] = field(default_factory=list)
    """The logprobs of the tokens in `text`, if the request asked for them."""


class Blocks:
    """Builds one completion's blocks. Only the last is open, and it ends before the next starts.

    Blocks are changed in place, so read an event's block before taking the next event.
    """

    def __init__(self, vocabulary: Sequence[bytes]) -> None:
        self._vocabulary = vocabulary
        self.items: list[Block] = []
        self.ending: Ending | None = None
        """Why the reply ended. None until the last delta."""
        self.stop_reason: str | int | None = None
        """The stop string or stop token that ended the reply, if one did."""
        self._held_logprobs: list[Logprob] = []

    def add(self, delta: Delta) -> Iterator[BlockEvent]:
        """Add a delta to the blocks, and yield the events that it causes."""
        if delta.finish_reason != "stop" or isinstance(delta.stop_reason, str):  # not an end token
            self._held_logprobs += delta.logprobs or ()
        for call in delta.tool_calls:
            if call.name is None:
                yield from self._grow("call", call.arguments)
        yield from self._grow("reasoning", delta.reasoning)
        yield from self._grow("text", delta.content)
        for call in delta.tool_calls:
            if call.name is not None:
                yield from self._start("call", call.id or "", call.name)
                yield from self._grow("call", call.arguments)
        if delta.finish_reason:
            yield from self._finish(delta)

    def _start(self, kind: BlockKind, call_id: str = "", name: str = "") -> Iterator[BlockEvent]:
        if self.items:
            yield BlockEvent("end", self.items[-1])
        self.items.append(Block(index=len(self.items), kind=kind, call_id=call_id, name=name))
        yield BlockEvent("start", self.items[-1])

    def _grow(self, kind: BlockKind, text: str) -> Iterator[BlockEvent]:
        if not text:
            return
        if not self.items or self.items[-1].kind != kind:
            self._drop_markers(text)
            yield from self._start(kind)
        block, logprobs, self._held_logprobs = self.items[-1], self._held_logprobs, []
        block.pieces.append(text)
        block.logprobs += logprobs
        yield BlockEvent("grow", block, text, logprobs)

    def _drop_markers(self, text: str) -> None:
        """Drop the logprobs of marker tokens, such as `</think>`, before a block's first `text`."""
        pieces = [self._vocabulary[entry.token_id] for entry in self._held_logprobs]
        start = b"".join(pieces).rfind(text.encode())
        if start < 0:  # Broken UTF-8, or whitespace from before a call, does not match its bytes.
            del self._held_logprobs[: -1 if self.items else 0]
        elif start > 0:
            ends = itertools.accumulate(map(len, pieces))
            del self._held_logprobs[: sum(end <= start for end in ends)]

    def _finish(self, delta: Delta) -> Iterator[BlockEvent]:
        calls = [block for block in self.items if block.kind == "call"]
        self.ending = find_ending(delta, calls[-1].text if calls else None)
        self.stop_reason = delta.stop_reason
        if self.items:
            last = self.items[-1]
            if last.kind == "call":
                last.is_cut = self.ending != "tool_calls" and not _is_json(last.text)
            else:
                last.is_cut = self.ending == "length"
            yield BlockEvent("end", last)


def find_ending(last: Completion | Delta, last_arguments: str | None) -> Ending:
    """Return why a reply ended. `last_arguments` is its last tool call's, if it has a call."""
    if last.finish_reason == "length":
        return "length"
    # A stop string or token may have cut the arguments short.
    if last_arguments is not None and (last.stop_reason is None or _is_json(last_arguments)):
        return "tool_calls"
    return "stop"


def _is_json(text: str) -> bool:
    try:
        from_json(text)
    except ValueError:
        return False
    return True
