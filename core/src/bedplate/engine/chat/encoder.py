"""Turns a conversation into a prompt in which only the chat template can write structure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from bedplate.engine.chat.escaping import Escaper, MarkedEncoder
from bedplate.engine.chat.markers import find_markers
from bedplate.engine.chat.options import ChatOptions, ChatPrompt, Conversation, Tools
from bedplate.engine.chat.probes import TemplateProbe
from bedplate.engine.chat.template import ChatTemplate
from bedplate.engine.reply.formats import choose_format, find_reply_markers
from bedplate.engine.tokenizer import Tokenizer
from bedplate.plugin import ReplyFormat, ReplyPart, ReplySpec, RequestError

# The fields of an assistant's message that the model wrote as free text.
_GENERATED_FIELDS = ("content", "reasoning_content", "reasoning", "thinking")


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
        self._defaults = {
            **tokenizer.named_tokens,
            "add_generation_prompt": True,
            "documents": None,
        }
        self._probe = TemplateProbe(self.template, self._defaults)

    def encode(
        self, messages: Conversation, options: ChatOptions, max_model_len: int
    ) -> ChatPrompt:
        args, tools = _check_template_args(options.template_args), options.tools or None
        callable_tools, is_call_forced = options.choose_tools()
        shaped = self._probe.shape(_check_messages(messages), tools is not None)
        encoder = self._encoder
        render = partial(self._render, shaped, tools, args)
        escaper = Escaper(encoder.markers, max_model_len, is_strict=False)
        text = render(escaper)
        # The template may have joined pieces of the caller's text into a marker. Escaping the
        # pieces too shows whether it did, but could hide other text that the template looks for.
        strict = Escaper(encoder.markers, max_model_len, is_strict=True)
        strict_text = render(strict)
        if encoder.markers.ids_in(text) != encoder.markers.ids_in(strict_text):
            escaper, text = strict, strict_text
        reply = ReplySpec(
            format=self.format,
            markers=self._reply_markers,
            start=self._find_start(text),
            tools=callable_tools,
            is_call_forced=is_call_forced,
            is_parallel=options.is_parallel,
        )
        token_ids = encoder.encode(text, escaper, max_model_len)
        return ChatPrompt(token_ids, reply, may_reason=options.reasoning_effort != "none")

    def _find_start(self, prompt: str) -> ReplyPart:
        """A template may open the reasoning itself."""
        if self.format.reasoning:
            opening = self.format.reasoning.split("$reasoning")[0].strip()
            if prompt.rstrip().endswith(opening):
                return "reasoning"
        return "start"

    @cached_property
    def _reply_markers(self) -> dict[str, int]:
        return find_reply_markers(self.format, self._tokenizer)

    @cached_property
    def _encoder(self) -> MarkedEncoder:
        markers = find_markers(self._tokenizer, self.template.words, self._probe)
        return MarkedEncoder(self._tokenizer, markers)

    def _render(
        self,
        messages: Sequence[dict[str, Any]],
        tools: Tools | None,
        args: Mapping[str, Any],
        escaper: Escaper,
    ) -> str:
        variables = {
            **self._defaults,
            **{name: escaper.escape(value, "template_args") for name, value in args.items()},
            "messages": [_escape_message(message, escaper) for message in messages],
            "tools": escaper.escape(tools, "tools"),
        }
        try:
            return self.template.render(variables)
        except RequestError as error:  # The template's complaint may quote the caller's text.
            error.args = (escaper.restore(str(error)),)
            raise


def _escape_message(message: dict[str, Any], escaper: Escaper) -> dict[str, Any]:
    generated = _GENERATED_FIELDS if message["role"] == "assistant" else ()
    escaped: dict[str, Any] = {}
    for key, value in message.items():
        escaped |= escaper.escape({key: value}, "messages", is_generated=key in generated)
    return escaped | {"role": escaper.escape_role(message["role"])}


def split_conversations(messages: Any) -> list[Any]:
    """Return one conversation, or a list of them, as a list."""
    is_many = _is_list(messages) and messages and _is_list(messages[0])
    return list(messages) if is_many else [messages]


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _check_messages(messages: Any) -> list[dict[str, Any]]:
    if not _is_list(messages) or not messages:
        raise RequestError(
            "messages must be a list of at least one message, such as "
            "[{'role': 'user', 'content': 'Hello'}].",
            "messages",
        )
    return [_check_message(message, f"messages[{at}]") for at, message in enumerate(messages)]


def _check_message(message: Any, name: str) -> dict[str, Any]:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not role or not isinstance(role, str):
        raise RequestError(f"{name} must be a dict with a role, such as 'user'.", "messages")
    content = message.get("content")
    if content is None and role == "assistant":  # as when it only called tools
        content = ""
    elif _is_list(content):
        for part in content:
            _check_part(part, name)
    elif not isinstance(content, str):
        raise RequestError(f"{name} needs content: a string or a list of text parts.", "messages")
    # Templates ask whether a key is there, and would print a null as "None".
    return {key: item for key, item in {**message, "content": content}.items() if item is not None}


def _check_part(part: Any, name: str) -> None:
    match part:
        case {"type": "text", "text": str()}:
            return
        case {"type": str(kind)} if kind != "text":
            problem = f"a part of type {kind[:40]!r}, which is not supported"
        case _:
            problem = "a malformed part"
    raise RequestError(
        f"{name} has {problem}. Send parts as {{'type': 'text', 'text': '...'}}.", "messages"
    )


def _check_template_args(args: Any) -> Any:
    if args is None:
        return {}
    if not isinstance(args, Mapping) or not all(isinstance(name, str) for name in args):
        raise RequestError("template_args must be a dict, by variable name.", "template_args")
    for name in ("messages", "tools"):
        if name in args:
            raise RequestError(
                f"template_args cannot set {name!r}. Pass it as its own argument.", "template_args"
            )
    return args
