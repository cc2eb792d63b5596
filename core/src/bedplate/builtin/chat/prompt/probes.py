"""Learns what a chat template does by rendering small conversations with it."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import date
from functools import cached_property, partial
from typing import Any

from bedplate.builtin.chat.prompt.forms import MessageForm, learn_form
from bedplate.builtin.chat.prompt.messages import Message
from bedplate.builtin.chat.prompt.samples import TOOLS, has_all, sample
from bedplate.builtin.chat.prompt.template import ChatTemplate
from bedplate.plugin import BedplateError

# The variables that turn thinking off and on, with their values for each.
SWITCHES: dict[str, tuple[Any, Any]] = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "thinking_mode": ("disabled", "enabled"),
    "thinking_budget": (0, -1),
    "disable_reasoning": (True, False),
}


class TemplateProbe:
    """Renders trial conversations, with tools or without: each case may have its own template."""

    def __init__(
        self, template: ChatTemplate, named_tokens: Mapping[str, str], *, has_tools: bool
    ) -> None:
        self.template = template
        self._defaults = {
            **named_tokens,
            "add_generation_prompt": True,
            "documents": None,
            "tools": TOOLS if has_tools else None,
        }

    def variables(self) -> dict[str, Any]:
        """Return the variables that every rendering starts from."""
        return self._with_stand_ins(self._needed)

    def prompt(self, messages: list[Message], **variables: Any) -> str:
        """Return the prompt for these messages, or "" if the template refuses them."""
        return self._render(self.form.write(messages), **variables)

    def shows(self, messages: list[Message]) -> bool:
        """Return whether the template takes a sample and writes out all of it."""
        return has_all(self.prompt(messages), messages)

    @cached_property
    def is_chat(self) -> bool:
        """Whether the template shows a user's message. If not, probing can tell nothing."""
        return self.shows(sample("user"))

    @cached_property
    def form(self) -> MessageForm:
        on = {name: SWITCHES[name][True] for name in self.switches}
        return learn_form(self._render, partial(self._render, add_generation_prompt=False, **on))

    @cached_property
    def switches(self) -> list[str]:
        """The names in `SWITCHES` that change this template's prompt."""
        render = partial(self._render, MessageForm().write(sample("user")))
        found = []
        for name in filter(self.template.variables.__contains__, SWITCHES):
            off, on = (render(**{name: value}) for value in SWITCHES[name])
            if off and on and off != on:
                found.append(name)
        return found

    @cached_property
    def _needed(self) -> tuple[str, ...]:
        """The variables without which the template fails, though a request may have no value."""
        messages = MessageForm().write(sample("user"))
        for names in ((), ("tools",), ("functions", "datetime")):
            if self._attempt({**self._with_stand_ins(names), "messages": messages}):
                return names
        return ()

    def _with_stand_ins(self, names: tuple[str, ...]) -> dict[str, Any]:
        # The time of day is left out, or no two prompts would share a prefix.
        stand_ins = {"tools": [], "functions": "[]", "datetime": f"{date.today():%b %d %Y}"}
        return self._defaults | {
            name: self._defaults.get(name) or stand_ins[name] for name in names
        }

    def _render(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        return self._attempt({**self.variables(), **variables, "messages": messages})

    def _attempt(self, variables: Mapping[str, Any]) -> str:
        try:
            return self.template.render(variables)
        except BedplateError:
            return ""
