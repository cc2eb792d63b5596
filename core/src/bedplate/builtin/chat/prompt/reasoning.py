"""Tells a chat template how much the model is to reason, and sees where its prompt leaves off."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from bedplate.builtin.chat.prompt.probes import SWITCHES, TemplateProbe
from bedplate.builtin.chat.prompt.samples import sample
from bedplate.plugin import ReplyFormat, ReplyPart
from bedplate.plugin.experimental import ChatOptions

_EFFORT_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_RANKS = {effort: rank for rank, effort in enumerate(ChatOptions.EFFORTS)} | {"no_think": 0}
# A template may print any level that it is given. Other levels count only if its source has them.
_USUAL_EFFORTS = ("low", "medium", "high")


class EffortVariables:
    """Translates `reasoning_effort` into one template's variables."""

    def __init__(self, probe: TemplateProbe) -> None:
        self._probe = probe

    def choose(self, effort: str | None, args: Mapping[str, Any]) -> dict[str, Any]:
        """Return the variables for an effort. If `args` sets a switch, no other is set."""
        if effort is None:
            return {}
        switches, rank = self._probe.switches, _RANKS[effort]
        chosen = {}
        if args.keys().isdisjoint(switches):
            chosen = {name: SWITCHES[name][effort != "none"] for name in switches}
        for name, accepted in self._accepted.items():
            levels = [level for level in accepted if _RANKS[level] or not rank]
            if levels:  # Take the nearest level, and the higher of two that are as near.
                chosen[name] = min(levels, key=lambda each: abs(_RANKS[each] - rank - 0.25))
        return chosen

    def allows_reasoning(self, effort: str | None, args: Mapping[str, Any]) -> bool:
        """Return whether the reply may reason. What `args` says to the template comes first."""
        if effort != "none":
            return True
        switches = [name for name in self._probe.switches if name in args]
        levels = [args[name] for name in self._accepted if name in args]
        return any(args[name] != SWITCHES[name][False] for name in switches) or any(
            level not in ("none", "no_think") for level in levels
        )

    @cached_property
    def _accepted(self) -> dict[str, list[str]]:
        """The levels that each variable of the template takes."""
        probe = self._probe
        on = {name: SWITCHES[name][True] for name in probe.switches}
        known = [each for each in _RANKS if each in _USUAL_EFFORTS or each in probe.template.words]
        return {
            name: [each for each in known if probe.prompt(sample("user"), **on, **{name: each})]
            for name in _EFFORT_VARIABLES
            if name in probe.template.variables
        }


def reasoning_marks(format: ReplyFormat) -> tuple[str, ...]:
    """Return what opens and what closes the reasoning, if the format has any."""
    return tuple(map(str.strip, format.reasoning.split("$reasoning"))) if format.reasoning else ()


def find_start(format: ReplyFormat, prompt: str, continued: str | None) -> ReplyPart:
    """Return the part of the reply that comes next. `continued` is any prefilled text."""
    if not format.reasoning:
        return "start" if continued is None else "content"
    opening, closing = reasoning_marks(format)
    prompt = prompt.rstrip()
    if continued is not None:
        is_opened = prompt.removesuffix(continued.strip()).rstrip().endswith(opening)
        turn = opening * is_opened + continued
        return "reasoning" if turn.rfind(opening) > turn.rfind(closing) else "content"
    if prompt.endswith(opening):
        return "reasoning"
    # A closing that also ends content, as Harmony's does, only says that a new message begins.
    is_telling = not any(closing in pattern for pattern in format.content)
    return "content" if is_telling and prompt.endswith(closing) else "start"


def has_content(format: ReplyFormat, text: str) -> bool:
    """Return whether an assistant's text has more than whitespace after any closed reasoning."""
    marks = reasoning_marks(format)
    return bool((text.rpartition(marks[1])[2] if marks else text).strip())
