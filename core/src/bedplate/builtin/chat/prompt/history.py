"""Rearranges a conversation wherever a chat template would refuse it or leave part of it out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property
from itertools import takewhile

from bedplate.builtin.chat.prompt.calls import fill, write_calls
from bedplate.builtin.chat.prompt.messages import Message, join_messages, join_texts
from bedplate.builtin.chat.prompt.probes import TemplateProbe
from bedplate.builtin.chat.prompt.reasoning import reasoning_marks
from bedplate.builtin.chat.prompt.samples import has_all, sample
from bedplate.builtin.chat.prompt.tools import find_tools_place
from bedplate.plugin import ReplyFormat

_INSTRUCTING = ("system", "developer")
# The kinds of turn that some templates do not let follow each other, and a sample with each pair.
_DOUBTFUL_PAIRS = {
    ("user", "user"): ("user", "user"),
    ("assistant", "assistant"): ("user", "assistant", "assistant", "user"),
    ("assistant", "call"): ("user", "assistant", "call", "assistant", "user"),
    ("call", "user"): ("user", "call", "user"),
}


class HistoryAdapter:
    """Fits conversations to one template. Each question about the template is probed once.

    The messages are already escaped, so any marker that this class writes stays a real marker.
    """

    def __init__(self, probe: TemplateProbe, format: ReplyFormat) -> None:
        self._probe = probe
        self._format = format
        self._takes = cache(self._try)
        self._tells_apart = cache(self._try_telling_apart)
        self._takes_content = cache(self._try_content)
        self._shows_reasoning = cache(self._try_reasoning)

    def adapt(self, messages: list[Message]) -> list[Message]:
        if not self._probe.is_chat:
            return messages
        messages = self._place_reasoning(messages)
        messages = self._place_instructions(self._write_tool_use(messages))
        return self._fill_gaps(self._split_calls(self._join_runs(messages)))

    def _place_reasoning(self, messages: list[Message]) -> list[Message]:
        """Move reasoning into the content, if the template has no key for it.

        Reasoning before the last user message is dropped, as templates that have a key do.
        """
        start = _last_user(messages) + 1
        if not (any(each.reasoning for each in messages[start:]) and self._reads_inline_reasoning):
            return messages
        return messages[:start] + [self._inline_reasoning(each) for each in messages[start:]]

    def _inline_reasoning(self, message: Message) -> Message:
        if not (message.reasoning and self._format.reasoning):
            return message
        thought = fill(self._format.reasoning, reasoning=message.reasoning)
        return replace(message, content=join_texts(thought, message.text), reasoning="")

    def _write_tool_use(self, messages: list[Message]) -> list[Message]:
        """Turn the calls and the results that the template has no place for into text."""
        written = []
        for message in messages:
            if message.role == "tool" and not self._shows_lone_results:
                written.append(_as_user_turn([message]))
            elif not message.calls or (self._shows_calls and self._shows_results):
                written.append(message)
            else:
                written += self._write_turn(message, keeps_results=self._shows_results)
        return written

    def _write_turn(self, message: Message, *, keeps_results: bool) -> list[Message]:
        results = message.results
        if not self._shows_calls:
            text = "\n".join(filter(None, (message.text, write_calls(self._format, message.calls))))
            message = replace(message, content=text, calls=())
        elif keeps_results:
            return [message]
        else:
            message = message.without_results()
        return [message, *(results if keeps_results or not results else [_as_user_turn(results)])]

    def _place_instructions(self, messages: list[Message]) -> list[Message]:
        """Turn each system or developer message that the template would drop into a user's."""
        messages = [
            replace(each, role="system")
            if each.role == "developer" and not self._knows_developer
            else each
            for each in messages
        ]
        opening = list(takewhile(lambda each: each.role in _INSTRUCTING, messages))
        rest = [
            replace(each, role="user")
            if each.role in _INSTRUCTING and not self._shows_later(each.role)
            else each
            for each in messages[len(opening) :]
        ]
        roles = [each.role for each in opening[:4]]
        if len(opening) > 1 and not self._tells_apart(*roles, "user"):
            opening = [join_messages(opening)]
        if not opening:
            return rest
        if not self._takes(roles[0], "user"):
            at = 0
        elif rest and _kind(rest[-1]) != "user" and not self._takes(roles[0], "user", "assistant"):
            at = max(_last_user(rest), 0)  # The template writes them in a final question only.
        else:
            return opening + rest
        question = [each for each in rest[at : at + 1] if each.role == "user"]
        joined = replace(join_messages(opening + question), role="user")
        return [*rest[:at], joined, *rest[at + len(question) :]]

    def _join_runs(self, messages: list[Message]) -> list[Message]:
        """Join neighbouring messages of one role, if the template refuses them apart."""
        runs = [messages[:1]]
        for message in messages[1:]:
            last = runs[-1][-1]
            if last.role == message.role and not (last.calls or self._may_follow(last, message)):
                runs[-1].append(message)
            else:
                runs.append([message])
        return list(map(join_messages, runs))

    def _split_calls(self, messages: list[Message]) -> list[Message]:
        """Split a turn's calls and content into several turns, if the template needs that."""
        answers = [at for at, each in enumerate(messages) if _kind(each) == "assistant"]
        last_answer, last_user = max(answers, default=-1), _last_user(messages)
        split: list[Message] = []
        for at, message in enumerate(messages):
            # What a template shows of a turn may depend on what comes after it.
            later = ("assistant",) * (at < last_answer) + ("user",) * (at < last_user)
            split += self._split_turn(message, later) if message.calls else [message]
        return split

    def _split_turn(self, message: Message, later: tuple[str, ...]) -> Iterator[Message]:
        kind = "call+text+thought" if message.reasoning else "call+text"
        if message.text and not self._takes_content(kind, *later):
            if not message.text.strip():
                message = replace(message, content="")
            elif self._shows_reasoning(*later):
                reasoning = join_texts(message.reasoning, message.text)
                message = replace(message, content="", reasoning=reasoning)
            else:
                yield replace(message, calls=())
                message = replace(message, content="", reasoning="")
        if len(message.calls) == 1 or self._takes("user", "calls"):
            yield message
        else:
            yield replace(message, calls=message.calls[:1])
            yield from (Message("assistant", calls=(call,)) for call in message.calls[1:])

    def _fill_gaps(self, messages: list[Message]) -> list[Message]:
        """Put an empty turn wherever the template demands one."""
        filled: list[Message] = []
        has_begun, has_user = False, _last_user(messages) >= 0
        for message in messages:
            kind = _kind(message)
            if has_begun:
                is_gap = not self._may_follow(filled[-1], message)
            else:
                is_gap = kind in ("assistant", "call") and not self._may_begin(kind, has_user)
            if is_gap:
                filled.append(Message("assistant" if kind == "user" else "user"))
            filled.append(message)
            has_begun |= kind not in _INSTRUCTING
        if not has_begun and not self._takes(filled[0].role):
            filled.append(Message("user"))
        return filled

    def _may_follow(self, first: Message, second: Message) -> bool:
        kinds = _DOUBTFUL_PAIRS.get((_kind(first), _kind(second)))
        return kinds is None or self._takes(*kinds)

    def _may_begin(self, kind: str, has_user: bool) -> bool:
        later = ("assistant", "user") if has_user else ()
        return self._tells_apart("assistant", "user") and self._takes(kind, *later)

    def _shows_later(self, role: str) -> bool:
        return (
            self._takes(role, "user", "assistant", role, "user")
            and self._takes("user", role, "user", role, "assistant", role, "assistant", role)
            and (not self._shows_calls or self._takes("user", "call", role, "assistant", "user"))
        )

    def _try(self, *kinds: str) -> bool:
        """Return whether the template takes a sample of these kinds, and shows all of it."""
        return self._probe.shows(self._write_tool_use(sample(*kinds)))

    def _try_telling_apart(self, *kinds: str) -> bool:
        """Like `_try`, but the last message but one must not be taken for a user's."""
        messages, prompt = sample(*kinds), self._probe.prompt
        return self._takes(*kinds) and prompt(messages) != prompt(
            sample(*kinds[:-2], *["user"] * 2)
        )

    def _try_content(self, kind: str, *later: str) -> bool:
        """Return whether content may stand beside calls."""
        if later or not self._takes("user", kind):
            return self._takes("user", kind, *later)
        # A template may write the content after the results, and close the turn that is to go on.
        user, turn = sample("user", kind)
        prompt = self._probe.prompt(self._write_tool_use([user, turn]))
        return turn.text not in prompt.partition(turn.results[0].text)[2]

    def _try_reasoning(self, *later: str) -> bool:
        """Return whether the template shows the reasoning before calls."""
        messages = sample("user", "call+thought", *later)
        return messages[1].reasoning in self._probe.prompt(messages)

    @cached_property
    def _knows_developer(self) -> bool:
        """Whether `developer` is a role of its own, and not just printed or read as `system`."""
        if "developer" not in self._probe.template.words or not self._takes("developer", "user"):
            return False
        developer, system = (sample(role, "user") for role in ("developer", "system"))
        return self._probe.prompt(developer) != self._probe.prompt(system)

    @cached_property
    def _shows_calls(self) -> bool:
        user, turn = sample("user", "call")
        turn = turn.without_results()
        without = self._probe.prompt([user, replace(turn, calls=())], add_generation_prompt=False)
        return self._probe.prompt([user, turn], add_generation_prompt=False) not in ("", without)

    @cached_property
    def _shows_results(self) -> bool:
        probe = self._probe
        if not (self._shows_calls or "tool" in probe.template.words or find_tools_place(probe)):
            return (
                False  # The template may print any role's name, but the model never saw this one.
            )
        user, turn = sample("user", "call")
        prompt = probe.prompt([user, *self._write_turn(turn, keeps_results=True)])
        return has_all(prompt, turn.results)

    @cached_property
    def _shows_lone_results(self) -> bool:
        kinds = ("tool", "user", "tool", "assistant", "tool")
        return self._shows_results and self._probe.shows(sample(*kinds))

    @cached_property
    def _reads_inline_reasoning(self) -> bool:
        if self._probe.form.reasoning_key or not self._format.reasoning:
            return False
        user, turn = sample("user", "call+thought")
        prompt = self._probe.prompt(self._write_tool_use([user, self._inline_reasoning(turn)]))
        before, is_shown, _ = prompt.partition(user.text)[2].partition(turn.reasoning)
        # The template may already have closed an empty reasoning of its own.
        return bool(is_shown) and reasoning_marks(self._format)[1] not in before


def _kind(message: Message) -> str:
    return "call" if message.calls else message.role


def _last_user(messages: list[Message]) -> int:
    return max((at for at, each in enumerate(messages) if each.role == "user"), default=-1)


def _as_user_turn(results: list[Message]) -> Message:
    texts = (f"<tool_response>\n{result.text}\n</tool_response>" for result in results)
    return Message("user", "\n".join(texts))
