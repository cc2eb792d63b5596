"""Decides which of a vocabulary's added tokens are structure in a chat, and who may write them.

`"special": true` is not enough: many vocabularies leave it off their role and tool tokens, and
others add ordinary text, such as runs of spaces, words and HTML tags.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import groupby, product
from os.path import commonprefix

from bedplate.builtin.chat.prompt.messages import Message
from bedplate.builtin.chat.prompt.probes import TemplateProbe
from bedplate.builtin.chat.prompt.samples import STEM, TOOL_NAME, sample
from bedplate.plugin.experimental import LoadedTokenizer

_ASSISTANT_TEXT, _OTHER_TEXT = "\0assistant\0", "\0other\0"
_PUNCTUATION = re.compile(r"[^\w\s▁'-]")  # No plain word has any.
_LETTER = re.compile(r"[^\W\d_]")
_TAG = re.compile(r"</?(.*?)\s*/?>")
_HTML_ELEMENTS = """
    a abbr address area article aside audio b base bdi bdo big blockquote body br button canvas
    caption center cite code col colgroup data datalist dd del details dfn dialog div dl dt em embed
    fieldset figcaption figure font footer form h1 h2 h3 h4 h5 h6 head header hgroup hr html i
    iframe img input ins kbd label legend li link main map mark math menu meta meter nav noscript
    object ol optgroup option output p picture pre progress q rp rt ruby s samp script section
    select slot small source span strike strong style sub summary sup svg table tbody td template
    textarea tfoot th thead time title tr track tt u ul var video wbr
""".split()  # noqa: SIM905


class Markers:
    """The tokens that only a template may write."""

    def __init__(
        self, ids: Mapping[str, int], generated: Collection[str], words: Collection[str]
    ) -> None:
        self.ids = ids
        """Each marker's token id, by spelling."""
        self.generated = generated
        """The markers that the model writes within its own turn, such as `</think>`."""
        self.pattern = _any_of(ids)
        first_marks = {found[0] for text in ids if (found := _PUNCTUATION.search(text))}
        mark = _any_of(first_marks).pattern
        self.strict_pattern = re.compile(
            f"{self.pattern.pattern}|(?:{mark})(?:(?!{self.pattern.pattern})(?:{mark}))*"
        )
        """Matches markers, and any run of the characters, such as `<`, that they must have."""
        ends = range(3)
        insides = {text[start : len(text) - end] for text in ids for start in ends for end in ends}
        self.insides = insides - {"", *ids, *words}
        """Texts that brackets would turn into a marker, except names that the template reads."""

    def ids_in(self, text: str) -> list[int]:
        return [self.ids[spelling] for spelling in self.pattern.findall(text)]


def find_markers(
    tokenizer: LoadedTokenizer, probe: TemplateProbe, offering: TemplateProbe
) -> Markers:
    """Return the vocabulary's markers. `offering` renders with tools, and `probe` without."""
    added = tokenizer.backend.get_added_tokens_decoder()
    words = probe.template.words
    # Between them, these have a turn of every role.
    starts = ["user", "system user", "developer user", "user call", "user call+text"]
    prompts = [
        _mark_speakers(each, sample(*start.split(), *end))
        for start, end, each in product(starts, ((), ("assistant", "user")), (probe, offering))
    ]
    written = "\n".join([*words, *prompts])
    special = {token.content for token in added.values() if token.special}
    special.update(tokenizer.named_tokens.values())
    # Some checkpoints pad with a character such as "!", which has no other spelling as text.
    special = {text for text in special if len(text) > 1 or not text.isprintable()}
    ids = {
        token.content: token_id
        for token_id, token in added.items()
        if token.content in special or _is_structure(token.content, written)
    }
    return Markers(ids, _generated(ids, prompts, probe, offering) - special, words)


def _mark_speakers(probe: TemplateProbe, messages: list[Message]) -> str:
    """Return a sample's prompt, with one text for the assistant's words and one for the rest."""
    prompt = probe.prompt(messages).replace(TOOL_NAME, "f")
    for message in messages:
        if message.role == "assistant" and message.text:
            prompt = prompt.replace(message.text, _ASSISTANT_TEXT)
        for call in message.calls:
            assert not isinstance(call.arguments, str)
            prompt = prompt.replace(call.arguments["key"], "")
    return re.sub(rf"{STEM}\d\d", _OTHER_TEXT, prompt)


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of them, as the tokenizer does."""
    return re.compile(_as_tree(sorted(spellings)) or "(?!)")


def _as_tree(spellings: list[str]) -> str:
    """Return a regex shaped like a trie, so that a `<` is not tried against every token."""
    start = commonprefix(spellings)  # noqa: RUF071 (these are not paths)
    rests = [text[len(start) :] for text in spellings if text != start]
    branches = [_as_tree(list(group)) for _, group in groupby(rests, key=lambda text: text[0])]
    optional = "?" if len(rests) < len(spellings) else ""
    return re.escape(start) + (f"(?:{'|'.join(branches)}){optional}" if branches else "")


def _is_structure(spelling: str, written: str) -> bool:
    if not (_LETTER.search(spelling) and _PUNCTUATION.search(spelling)):
        return False
    if any(text in written for text in (spelling, _partner(spelling))):
        return True
    # A template may not mention every marker that the model was trained on.
    tag = _TAG.fullmatch(spelling.strip())
    return tag is not None and tag[1].lower() not in _HTML_ELEMENTS


def _closes(spelling: str) -> bool:
    return spelling[1:2] == "/"


def _partner(spelling: str) -> str:
    """Return `</x>` for `<x>`, and the reverse."""
    return spelling[0] + (spelling[2:] if _closes(spelling) else "/" + spelling[1:])


def _generated(
    ids: Collection[str], prompts: list[str], probe: TemplateProbe, offering: TemplateProbe
) -> set[str]:
    """Return the markers that a model writes inside its turn: for calls, `<think>` and the like."""
    find = _any_of(ids).findall
    talk = sample("user", "assistant", "user")
    plain = set(find(probe.prompt(talk[:2]) + probe.prompt(talk)))
    calls: set[str] = set()
    for kind in ("call", "call+text", "calls", "calls+text"):  # Some markers only follow a second.
        user, turn = sample("user", kind)
        calls |= set(find(probe.prompt([user, turn.without_results()]))) - plain
    framing = set(find(offering.prompt(talk[:1]))) - plain - set(map(_partner, plain))
    for prompt in prompts:
        for gap in prompt.split(_OTHER_TEXT)[:-1]:
            _, is_after_assistant, end = gap.rpartition(_ASSISTANT_TEXT)
            found = find(end)
            if not is_after_assistant:
                # The template's own instructions may mention any marker. Only the last can open
                # this text, and not if it is a closing one.
                found = [spelling for spelling in found[-1:] if not _closes(spelling)]
            framing.update(found)
    framing.update([_partner(spelling) for spelling in framing])
    return calls | ({spelling for spelling in ids if _partner(spelling) in ids} - framing)
