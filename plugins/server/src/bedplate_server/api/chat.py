"""`/v1/chat/completions`."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from pydantic import SkipValidation

from bedplate import Completion, Delta, Output
from bedplate_server.api.answer import Answer, Json
from bedplate_server.api.backend import Backend
from bedplate_server.api.conversation import ConversationFields
from bedplate_server.api.errors import ApiError, renaming
from bedplate_server.api.fields import GenerationBody, NumAlternatives
from bedplate_server.api.logprobs import chat_logprobs
from bedplate_server.api.run import Prompt
from bedplate_server.api.tool_calls import OPENING_TAG, Reader
from bedplate_server.api.tool_choice import plan_tool_use
from bedplate_server.api.truncation import MOST_TOKENS


class ChatBody(GenerationBody, ConversationFields):
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        **GenerationBody.UNSUPPORTED,
        "add_special_tokens": (False,),
        "audio": (),
        "chat_template": (),
        "continue_final_message": (False,),
        "documents": ([],),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "reasoning_effort": (),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    messages: SkipValidation[list[dict[str, Any]]]
    logprobs: bool = False
    top_logprobs: NumAlternatives = 0
    tool_choice: SkipValidation[str | dict[str, Any]] = "auto"
    parallel_tool_calls: bool = True


class ChatAnswer(Answer[ChatBody]):
    ID_PREFIX = "chatcmpl"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, backend: Backend, body: ChatBody, defaults: Mapping[str, Any]) -> None:
        super().__init__(backend, body)
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        structures = body.structures()
        tool_use = plan_tool_use(
            body.tool_choice, body.functions(), is_parallel=body.parallel_tool_calls
        )
        if tool_use and tool_use.schema:
            # The turn is all calls, so it has no text for another format to shape.
            structures = {"tools": {"json": tool_use.schema}}
        elif tool_use:
            for field in structures:
                raise ApiError(
                    f"{field} would keep the model from calling a tool. Leave it out, or set "
                    "tool_choice to 'none', 'required' or a function.",
                    field,
                )
        self._reads_tags = bool(tool_use and not tool_use.schema)
        self.field_names |= {"prompt": "messages", "extra": next(iter(structures), "extra")}
        with renaming(self.field_names):
            self.params = body.sampling(
                defaults, structures, logprobs=body.top_logprobs if body.logprobs else None
            )
        self.num_sequences = self.params.n
        self._new_reader = tool_use.new_reader if tool_use else Reader
        self._turns: dict[int, _Turn] = {}

    async def _make_prompts(self) -> Sequence[Prompt]:
        engine = self.backend.engine
        if truncation := self._plan_truncation():
            prompt = truncation.cut(await self.body.encode(engine, MOST_TOKENS))
        else:
            prompt = await self.body.encode(engine)
        if self._reads_tags and self.body.skip_special_tokens is None:
            # In some vocabularies the tags are special tokens.
            tag = await engine.tokenize(OPENING_TAG, add_special_tokens=False)
            if not await engine.detokenize(tag, skip_special_tokens=True):
                self.params = self.params.model_copy(update={"skip_special_tokens": False})
        return [prompt]

    def _whole_choices(self, outputs: Sequence[Output]) -> list[Json]:
        choices = []
        for completion in outputs[0].completions:
            turn = _Turn(self._new_reader())
            message = {"role": "assistant", "content": "", "refusal": None, **turn.add(completion)}
            for call in message.get("tool_calls", ()):
                del call["index"]
                message["content"] = message["content"] or None
            choices.append({"message": message, **self._describe(completion, turn)})
        return choices

    def _chunk_choices(self, index: int, delta: Delta) -> Iterator[Json]:
        if index not in self._turns:
            self._turns[index] = _Turn(self._new_reader())
            opening = {"role": "assistant", "content": ""}
            yield {"index": index, "delta": opening, "logprobs": None, "finish_reason": None}
        turn = self._turns[index]
        added = turn.add(delta)
        if added or delta.logprobs or delta.finish_reason:
            yield {"delta": added, **self._describe(delta, turn)}

    def _describe(self, part: Completion | Delta, turn: _Turn) -> Json:
        has_stopped, logprobs = part.finish_reason == "stop", None
        if part.logprobs is not None:
            # The token that ends a turn is no part of its content.
            has_end_token = has_stopped and not isinstance(part.stop_reason, str)
            entries = part.logprobs[:-1] if has_end_token else part.logprobs
            logprobs = chat_logprobs(entries, self.vocabulary)
        finish_reason: str | None = part.finish_reason
        # A stop string or token may have cut the arguments short.
        if has_stopped and turn.num_calls and (part.stop_reason is None or self._reads_tags):
            finish_reason = "tool_calls"
        return {
            "index": part.index,
            "logprobs": logprobs,
            "finish_reason": finish_reason,
            "stop_reason": part.stop_reason,
        }


class _Turn:
    """One choice's message, as it grows."""

    def __init__(self, reader: Reader) -> None:
        self.num_calls = 0
        self._reader = reader

    def add(self, part: Completion | Delta) -> Json:
        """Return what the message gains, in the form of a chunk's `delta`."""
        added: Json = {}
        for piece in self._reader.read(part.text, is_last=part.finish_reason is not None):
            if isinstance(piece, str):
                if piece:
                    added["content"] = added.get("content", "") + piece
                continue
            function = {"arguments": piece.arguments}
            call: Json = {"function": function}
            if piece.name is not None:
                self.num_calls += 1
                function["name"] = piece.name
                call |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
            added.setdefault("tool_calls", []).append({"index": self.num_calls - 1, **call})
        return added
