"""Renders one request with a chat template: its history, its tools and its options."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from bedplate.builtin.chat.formats import GENERIC
from bedplate.builtin.chat.prompt.escaping import Escaper
from bedplate.builtin.chat.prompt.history import HistoryAdapter
from bedplate.builtin.chat.prompt.messages import Message
from bedplate.builtin.chat.prompt.probes import TemplateProbe
from bedplate.builtin.chat.prompt.reasoning import EffortVariables
from bedplate.builtin.chat.prompt.tool_choice import Tools, choose_tools, function_of
from bedplate.builtin.chat.prompt.tools import (
    describe_tools,
    find_tools_place,
    offer_tools,
    read_tools,
    simplify_tools,
)
from bedplate.plugin import ReplyFormat, RequestError
from bedplate.plugin.experimental import ChatOptions


class ChatRenderer:
    """Renders requests to text. There is one for requests with tools, and one for the rest."""

    def __init__(self, probe: TemplateProbe, format: ReplyFormat) -> None:
        self.effort = EffortVariables(probe)
        self._probe = probe
        self._format = format
        self._history = HistoryAdapter(probe, format)

    def render(self, messages: list[Message], options: ChatOptions, escaper: Escaper) -> str:
        """Return the prompt, with the caller's text still escaped."""
        messages = [escaper.escape_message(message) for message in messages]
        given = read_tools(options.tools or ())
        tools = escaper.escape(given, "tools")
        if tools and self._probe.is_chat and not self._tools_place:
            messages = self._describe_tools(given, options, escaper, messages)
        variables = self.effort.choose(options.reasoning_effort, options.variables)
        for name, value in options.variables.items():
            variables[name] = escaper.escape(value, "template_args")
        try:
            if options.is_continued:
                return self._render_open(messages, tools, variables)
            return self._render(messages, tools, variables)
        except RequestError as error:  # The template's complaint may quote the caller's text.
            error.args = (escaper.restore(str(error)),)
            raise

    @cached_property
    def _tools_place(self) -> str | None:
        return find_tools_place(self._probe)

    def _describe_tools(
        self, tools: Tools, options: ChatOptions, escaper: Escaper, messages: list[Message]
    ) -> list[Message]:
        """Describe the tools in the system text, for a template that ignores them."""
        callable_tools, is_call_forced = choose_tools(options)
        if not callable_tools:
            return messages
        # A model that has no format for calls would not make one unless it is forced to.
        if not is_call_forced and self._format.name == GENERIC.name:
            raise RequestError(
                "This model's chat template ignores tools, so the model would never see them. "
                "Force a call with tool_choice, or give a template that reads tools with "
                "--chat-template.",
                "tools",
            )
        names = [tool.name for tool in callable_tools]
        functions = [each for each in map(function_of, tools) if each.get("name") in names]
        escaped = escaper.escape(functions, "tools")
        return describe_tools(self._format, escaped, messages, is_call_forced=is_call_forced)

    def _render_open(
        self, messages: list[Message], tools: Tools, variables: Mapping[str, Any]
    ) -> str:
        """Return the prompt up to the end of the last message's text, as transformers cuts it."""
        last = messages[-1]
        if last.role != "assistant" or last.calls:
            raise RequestError(
                "continue_final_message needs a last message that is the assistant's and has no "
                "tool calls. Add one, or leave the option out.",
                "continue_final_message",
            )
        # The space after the tag shows whether the template trims the text.
        tag = f"{secrets.randbits(96):029d}"
        content: str | tuple[str, ...] = f"{last.text}{tag} "
        if isinstance(last.content, tuple):
            content = (*last.content[:-1], f"{last.content[-1]}{tag} ")
        messages = [*messages[:-1], replace(last, content=content)]
        text = self._render(messages, tools, {**variables, "add_generation_prompt": False})
        prompt, is_shown, rest = text.rpartition(tag)
        if not is_shown:
            raise RequestError(
                "The model's chat template leaves out the last message, so it cannot be continued.",
                "continue_final_message",
            )
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _render(self, messages: list[Message], tools: Tools, variables: Mapping[str, Any]) -> str:
        try:
            return self._render_once(messages, tools, variables)
        except RequestError:
            # No probe could try every schema, so a tool is changed only once the template fails.
            simpler = simplify_tools(self._probe, tools)
            if simpler == tools:
                raise
            return self._render_once(messages, simpler, variables)

    def _render_once(
        self, messages: list[Message], tools: Tools, variables: Mapping[str, Any]
    ) -> str:
        probe = self._probe
        offered: dict[str, Any] = {}
        if tools:
            messages, offered = offer_tools(self._tools_place, tools, messages)
        written = probe.form.write(self._history.adapt(messages))
        return probe.template.render(
            {**probe.variables(), **offered, **variables, "messages": written}
        )
