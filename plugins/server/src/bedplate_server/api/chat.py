"""The handler of `/v1/chat/completions`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from bedplate import Completion, Delta, Output, ToolCall, ToolCallDelta
from bedplate_server.api.backend import Backend
from bedplate_server.api.blocks import find_ending
from bedplate_server.api.chat_fields import ChatBody
from bedplate_server.api.choices import ChoicesHandler
from bedplate_server.api.errors import ApiError
from bedplate_server.api.handler import Json
from bedplate_server.api.logprobs import chat_logprobs
from bedplate_server.api.run import Prompt, Usage
from bedplate_server.api.truncation import MAX_PROMPT_TOKENS


class ChatHandler(ChoicesHandler[ChatBody]):
    """Generates a chat completion: for each choice, a message with any reasoning and tool calls."""

    ID_PREFIX = "chatcmpl"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, backend: Backend, body: ChatBody, defaults: Mapping[str, Any]) -> None:
        super().__init__(backend, body)
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        self.field_names |= {"prompt": "messages", "template_args": "chat_template_kwargs"}
        self._conversation = body.conversation(self.structure)
        self.params = self._make_params(
            defaults, logprobs=body.top_logprobs if body.logprobs else None
        )
        self.num_sequences = self.params.n
        self._shows_reasoning = body.include_reasoning and not body.reasoning.exclude
        self._is_parallel = True
        self._last_arguments: dict[int, list[str] | None] = {}
        """For each choice streamed so far, the pieces of its latest tool call's arguments."""

    async def _make_prompts(self) -> Sequence[Prompt]:
        truncation = self._plan_truncation()
        max_len = MAX_PROMPT_TOKENS if truncation else None
        prompt = await self._conversation.encode(self.backend.engine, max_len)
        if truncation and len(prompt) > truncation.max_prompt_len:
            prompt[:] = truncation.cut(prompt)  # in place, so that its reply is still parsed
            if truncation.side == "right":  # Any reasoning that the template opened is cut off.
                prompt.reply = replace(prompt.reply, start="start")
        self._is_parallel = prompt.reply.is_parallel
        return [prompt]

    def _whole_choices(self, outputs: Sequence[Output]) -> list[Json]:
        choices = []
        for completion in outputs[0].completions:
            calls = completion.tool_calls
            message = {"role": "assistant", "content": None if calls else "", "refusal": None}
            choice = self._describe(completion, calls[-1].arguments if calls else None)
            choices.append({"message": message | self._write_parts(completion), **choice})
        return choices

    def _chunk_choices(self, index: int, delta: Delta) -> Iterator[Json]:
        if index not in self._last_arguments:
            opening = {"role": "assistant", "content": ""}
            yield {"index": index, "delta": opening, "logprobs": None, "finish_reason": None}
        pieces = self._last_arguments.get(index)
        for call in delta.tool_calls:
            if pieces is None or call.name is not None:
                pieces = []
            pieces.append(call.arguments)
        self._last_arguments[index] = pieces
        added = self._write_parts(delta)
        if added or delta.logprobs or delta.finish_reason:
            arguments = "".join(pieces) if pieces and delta.finish_reason else None
            yield {"delta": added, **self._describe(delta, arguments)}

    def _describe(self, part: Completion | Delta, last_arguments: str | None) -> Json:
        """Return a choice's fields other than its message: index, logprobs and why it ended."""
        logprobs = None
        if part.logprobs is not None:
            # Leave out the end-of-turn token, which is not content. A reply limited to one call has
            # no such token: it ends with the call's last token.
            ends_with_call = last_arguments is not None and not self._is_parallel
            has_end_token = isinstance(part.stop_reason, int) or (
                part.finish_reason == "stop" and part.stop_reason is None and not ends_with_call
            )
            entries = part.logprobs[:-1] if has_end_token else part.logprobs
            logprobs = chat_logprobs(entries, self.vocabulary)
        return {
            "index": part.index,
            "logprobs": logprobs,
            "finish_reason": part.finish_reason and find_ending(part, last_arguments),
            "stop_reason": part.stop_reason,
        }

    def _write_usage(self, usage: Usage) -> Json:
        details = {"reasoning_tokens": usage.reasoning_tokens}
        return {**super()._write_usage(usage), "completion_tokens_details": details}

    def _write_parts(self, part: Completion | Delta) -> Json:
        """Return the non-empty fields of a message, or of a chunk's delta."""
        fields: Json = {}
        if part.reasoning and self._shows_reasoning:
            # DeepSeek's clients read the first name, and those of vLLM and OpenRouter the second.
            fields["reasoning_content"] = fields["reasoning"] = part.reasoning
        if part.content:
            fields["content"] = part.content
        if part.tool_calls:
            fields["tool_calls"] = [_write_call(call) for call in part.tool_calls]
        return fields


def _write_call(call: ToolCall | ToolCallDelta) -> Json:
    written: Json = {"index": call.index} if isinstance(call, ToolCallDelta) else {}
    if call.name is None:
        return {**written, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {**written, "id": call.id, "type": "function", "function": function}
