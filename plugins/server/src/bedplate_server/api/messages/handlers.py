"""The handlers of `/v1/messages` and `/v1/messages/count_tokens`."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from bedplate import ChatPrompt
from bedplate_server.api.backend import Backend
from bedplate_server.api.block_handler import BlockHandler
from bedplate_server.api.blocks import Block, BlockEvent
from bedplate_server.api.bodies import parse_object, to_json
from bedplate_server.api.errors import ApiError, renaming_params
from bedplate_server.api.handler import Json
from bedplate_server.api.messages.content import sign
from bedplate_server.api.messages.errors import check_prompt_len, wording_overflow, write_error
from bedplate_server.api.messages.fields import MessagesBody
from bedplate_server.api.messages.tools import ToolSet
from bedplate_server.api.truncation import MAX_PROMPT_TOKENS

# A prompt that overflows the context by no more than this is refused with its exact length.
_MAX_EXCESS_TOKENS = 200_000
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageHandler(BlockHandler):
    """Generates an Anthropic message, whole or as events.

    A tool call is "broken" if its input is truncated or malformed. Clients would repair the partial
    JSON and run the tool, so a call is held back until it is complete. A broken call is sent as
    text instead, and ends the message.
    """

    def __init__(self, backend: Backend, body: MessagesBody, defaults: Mapping[str, Any]) -> None:
        tool_set = ToolSet(body.tools)
        super().__init__(
            backend,
            body.model,
            body.conversation(tool_set),
            sampling=body.sampling(),
            defaults=defaults,
            field_names=body.field_names(),
            is_streamed=body.stream,
        )
        self._id = f"msg_{secrets.token_hex(12)}"
        self._eager_names = tool_set.eager_names
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._has_broken_call = False
        # The API reports which of the permitted edits it made to the history. We make none.
        self._edits: Json = {}
        if body.context_management is not None:
            self._edits = {"context_management": {"applied_edits": []}}

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        with renaming_params(self.field_names), wording_overflow():
            yield

    async def _make_prompt(self) -> ChatPrompt:
        """Return the prompt, and drop a `max_tokens` that does not fit in the context.

        Agents ask for more tokens than most contexts hold, so they generate to the context's end.
        """
        context, max_tokens = self.model.max_model_len, self.params.max_tokens
        prompt = await self.conversation.encode(self.backend.engine, context + _MAX_EXCESS_TOKENS)
        check_prompt_len(len(prompt), context if max_tokens == 0 else context - 1)
        if max_tokens is not None and len(prompt) + max_tokens > context:
            self.params = self.params.model_copy(update={"max_tokens": None})
        return prompt

    def build_reply(self) -> Json:
        content = []
        for block in self.blocks.items:
            content.append(self._finish_block(block))
            if self._has_broken_call:
                break
        return {**self._message(), "content": content, **self._stop(), **self._edits}

    def opening_events(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message()}

    def block_events(self, event: BlockEvent) -> Iterator[Json]:
        block = event.block
        if self._has_broken_call:
            return
        if block.kind == "call" and block.name not in self._eager_names:
            if event.step == "end":
                yield from self._release_call(block)
        elif event.step == "start":
            yield _start(block, _empty(block))
        elif event.step == "end":
            finished = self._finish_block(block)
            if block.kind == "reasoning":
                yield _delta(block, "signature_delta", "signature", finished["signature"])
            yield {**_end(block), "incomplete": True} if self._has_broken_call else _end(block)
        elif not (block.kind == "reasoning" and self._omits_thinking):
            yield _delta(block, *_DELTAS[block.kind], event.text)

    def closing_events(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()} | self._edits
        yield {"type": "message_stop"}

    def error_events(self, error: ApiError) -> list[Json]:
        return [write_error(error)]

    def _release_call(self, block: Block) -> Iterator[Json]:
        """Yield all the events of a call that was held back until its end."""
        finished = self._finish_block(block)
        if self._has_broken_call:
            yield _start(block, {"type": "text", "text": ""})
            yield _delta(block, *_DELTAS["text"], finished["text"])
        else:
            yield _start(block, _empty(block))
            yield from (_delta(block, *_DELTAS["call"], piece) for piece in block.pieces)
        yield _end(block)

    def _finish_block(self, block: Block) -> Json:
        """Return the JSON of a finished block, and note whether it is a broken call."""
        text = block.text
        if block.kind == "text":
            return {"type": "text", "text": text}
        if block.kind == "reasoning":
            shown, omitted = ("", text) if self._omits_thinking else (text, "")
            return {"type": "thinking", "thinking": shown, "signature": sign(omitted)}
        try:
            arguments = parse_object(text.encode(), "input")
            to_json(arguments)  # 1e999 is parsed as infinity, which cannot be written.
        except (ApiError, ValueError):
            self._has_broken_call = True
            return {"type": "text", "text": f"{block.name}({text}"}
        return {**_empty(block), "input": arguments}

    def _message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        ending, sequence = self.blocks.ending, None
        if ending == "length":
            is_limited = self.params.max_tokens is not None
            reason = "max_tokens" if is_limited else "model_context_window_exceeded"
        elif ending == "stop" and isinstance(self.blocks.stop_reason, str):
            reason, sequence = "stop_sequence", self.blocks.stop_reason
        elif self._has_broken_call:
            reason = "schema_enforcement_failed"
        else:
            reason = "tool_use" if ending == "tool_calls" else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Return the token counts. In this API, `input_tokens` leaves out the cached ones."""
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


class CountHandler:
    """Counts a prompt's tokens, even if they exceed the context."""

    num_sequences = 1

    def __init__(self, backend: Backend, body: MessagesBody) -> None:
        backend.find_model(body.model)
        self._engine = backend.engine
        self._conversation = body.conversation(ToolSet(body.tools))
        self._field_names = body.field_names()

    async def respond(self) -> Json:
        with renaming_params(self._field_names), wording_overflow():
            return {
                "input_tokens": len(
                    await self._conversation.encode(self._engine, MAX_PROMPT_TOKENS)
                )
            }


def _empty(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _start(block: Block, content: Json) -> Json:
    return {"type": "content_block_start", "index": block.index, "content_block": content}


def _delta(block: Block, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}


def _end(block: Block) -> Json:
    return {"type": "content_block_stop", "index": block.index}
