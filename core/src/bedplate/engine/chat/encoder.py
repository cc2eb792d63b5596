"""Turns a conversation into a prompt in which only the chat template can write structure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from bedplate.engine.chat.escaping import Escaper, MarkedEncoder
from bedplate.engine.chat.markers import find_markers
from bedplate.engine.chat.messages import is_list, read_messages
from bedplate.engine.chat.options import ChatOptions, ChatPrompt, Conversation
from bedplate.engine.chat.probes import TemplateProbe
from bedplate.engine.chat.reasoning import find_start, reasoning_marks
from bedplate.engine.chat.renderer import ChatRenderer
from bedplate.engine.chat.template import ChatTemplate
from bedplate.engine.reply.formats import choose_format, find_reply_markers
from bedplate.engine.tokenizer import Tokenizer
from bedplate.plugin import ReplyFormat, ReplySpec


class ChatEncoder:
    """Renders a conversation and encodes it. Markers that the caller spells stay text."""

    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        formats: Sequence[ReplyFormat] = (),
        template_file: Path | None = None,
    ) -> None:
        self.template = ChatTemplate(folder, template_file)
        self.format = choose_format(formats, self.template.source, tokenizer)
        self._tokenizer = tokenizer
        self._probes = [
            TemplateProbe(self.template, tokenizer.named_tokens, has_tools=has_tools)
            for has_tools in (False, True)
        ]
        self._renderers = [ChatRenderer(probe, self.format) for probe in self._probes]

    def encode(
        self, messages: Conversation, options: ChatOptions, max_model_len: int
    ) -> ChatPrompt:
        callable_tools, is_call_forced = options.choose_tools()
        history = read_messages(messages)
        renderer, encoder = self._renderers[bool(options.tools)], self._encoder
        escaper = Escaper(encoder.markers, max_model_len, is_strict=False)
        text = renderer.render(history, options, escaper)
        # The template may have joined pieces of the caller's text into a marker. Escaping the
        # pieces too shows whether it did, but could hide other text that the template looks for.
        strict = Escaper(encoder.markers, max_model_len, is_strict=True)
        strict_text = renderer.render(history, options, strict)
        if encoder.markers.ids_in(text) != encoder.markers.ids_in(strict_text):
            escaper, text = strict, strict_text
        token_ids = encoder.encode(text, escaper, max_model_len)

        last, continued = history[-1], None
        if options.is_continued:
            continued = escaper.escape(last.text, "messages", is_generated=True)
        elif last.text.rstrip().endswith(reasoning_marks(self.format)):
            # A mark that is no token is not escaped, and only the template's own may count.
            ended = replace(last, content=f"{last.text}.")
            text = renderer.render([*history[:-1], ended], options, escaper)
        reply = ReplySpec(
            format=self.format,
            markers=self._reply_markers,
            start=find_start(self.format, text, continued),
            tools=callable_tools,
            is_call_forced=is_call_forced,
            is_parallel=options.is_parallel,
        )
        may_reason = renderer.effort.allows_reasoning(options.reasoning_effort, options.variables)
        return ChatPrompt(token_ids, reply, may_reason=may_reason)

    @cached_property
    def _reply_markers(self) -> dict[str, int]:
        return find_reply_markers(self.format, self._tokenizer)

    @cached_property
    def _encoder(self) -> MarkedEncoder:
        return MarkedEncoder(self._tokenizer, find_markers(self._tokenizer, *self._probes))


def split_conversations(messages: Any) -> list[Any]:
    """Return one conversation, or a list of them, as a list."""
    is_many = is_list(messages) and messages and is_list(messages[0])
    return list(messages) if is_many else [messages]
