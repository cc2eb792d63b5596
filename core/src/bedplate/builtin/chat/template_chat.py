"""The plugin's `Chat`: joins the template, the guard on special tokens and the reply parser."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from bedplate import ChatPrompt
from bedplate.builtin.chat.prompt.escaping import Escaper, MarkedEncoder
from bedplate.builtin.chat.prompt.images import expand_images
from bedplate.builtin.chat.prompt.markers import find_markers
from bedplate.builtin.chat.prompt.messages import read_messages
from bedplate.builtin.chat.prompt.probes import TemplateProbe
from bedplate.builtin.chat.prompt.reasoning import find_start, has_content, reasoning_marks
from bedplate.builtin.chat.prompt.renderer import ChatRenderer
from bedplate.builtin.chat.prompt.template import ChatTemplate
from bedplate.builtin.chat.prompt.tool_choice import choose_tools, is_parallel
from bedplate.builtin.chat.reply.detection import choose_format, find_reply_markers
from bedplate.builtin.chat.reply.reader import TokenReader
from bedplate.plugin import ReplyFormat, ReplySpec, RequestError
from bedplate.plugin.experimental import Chat, ChatOptions, LoadedTokenizer


class TemplateChat(Chat):
    """Chats through a checkpoint's Jinja template. Markers that the caller spells stay text."""

    def __init__(
        self,
        folder: Path,
        tokenizer: LoadedTokenizer,
        formats: Sequence[ReplyFormat] = (),
        template_file: Path | None = None,
    ) -> None:
        self.template = ChatTemplate(folder, template_file)
        self.format = choose_format(formats, self.template.source, tokenizer)
        self.reply_format = self.format if self.template.exists else None
        self._tokenizer = tokenizer
        self._probes = [
            TemplateProbe(self.template, tokenizer.named_tokens, has_tools=has_tools)
            for has_tools in (False, True)
        ]
        self._renderers = [ChatRenderer(probe, self.format) for probe in self._probes]

    def encode(
        self, messages: Sequence[Mapping[str, Any]], options: ChatOptions, max_len: int
    ) -> ChatPrompt:
        callable_tools, is_call_forced = choose_tools(options)
        given: list[object] = []
        history = read_messages(messages, given)
        if given and not options.read_images:
            raise RequestError("Nothing here reads images. Send only text.", "messages")
        images = options.read_images(given) if given and options.read_images else ()
        renderer, encoder = self._renderers[bool(options.tools)], self._encoder
        escaper = Escaper(encoder.markers, max_len, is_strict=False)
        text = renderer.render(history, options, escaper)
        # The template may have joined pieces of the caller's text into a marker. Escaping the
        # pieces too shows whether it did, but could hide other text that the template looks for.
        strict = Escaper(encoder.markers, max_len, is_strict=True)
        strict_text = renderer.render(history, options, strict)
        if encoder.markers.ids_in(text) != encoder.markers.ids_in(strict_text):
            escaper, text = strict, strict_text
        text, images = expand_images(text, images)
        token_ids = encoder.encode(text, escaper, max_len)

        last, continued = history[-1], None
        if options.is_continued:
            continued = escaper.escape(last.text, "messages", is_generated=True)
        elif last.text.rstrip().endswith(reasoning_marks(self.format)):
            # The caller's text ends in a reasoning tag that is not a token, so was not escaped.
            # Render without that ending, or `find_start` would take it for the template's.
            ended = replace(last, content=f"{last.text}.")
            text = renderer.render([*history[:-1], ended], options, escaper)
        start = find_start(self.format, text, continued)
        reply = ReplySpec(
            format=self.format,
            markers=self._reply_markers,
            start=start,
            tools=callable_tools,
            is_call_forced=is_call_forced,
            is_parallel=is_parallel(options),
            is_prefilled=start == "content" and has_content(self.format, continued or ""),
        )
        may_reason = renderer.effort.allows_reasoning(options.reasoning_effort, options.variables)
        return ChatPrompt(token_ids, reply, may_reason=may_reason, images=images)

    def reply_reader(
        self, reply: ReplySpec, *, skips_special: bool, thinking_budget: int | None
    ) -> TokenReader | None:
        if not (reply.tools or reply.format.reasoning) and reply.format.content == ("$content",):
            return None
        return TokenReader(
            reply, self._tokenizer, skips_special=skips_special, budget=thinking_budget
        )

    @cached_property
    def _reply_markers(self) -> dict[str, int]:
        return find_reply_markers(self.format, self._tokenizer)

    @cached_property
    def _encoder(self) -> MarkedEncoder:
        return MarkedEncoder(self._tokenizer, find_markers(self._tokenizer, *self._probes))
