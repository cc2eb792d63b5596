"""Runs the reply parser on tokens, without a model."""

import json
from dataclasses import dataclass

from bedplate.builtin.chat.formats import FORMATS
from bedplate.builtin.chat.reply.detection import find_reply_markers
from bedplate.builtin.chat.reply.parser import ReplyParser
from bedplate.plugin import ReplySpec, Tool
from support.checkpoints import make_tokenizer
from support.published import give_template
from support.text import load_tokenizer

PARAMETERS = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "description": "Where"},
        "code": {"type": "string", "description": "A number that must stay text"},
        "days": {"type": "integer", "description": "How many"},
        "metric": {"type": "boolean", "description": "Units"},
        "more": {"type": "object", "description": "Anything", "properties": {}},
    },
    "required": ["port"],
}
NAMES = ("tide", "tide_table")
TOOLS = [
    {"type": "function", "function": {"name": n, "description": "Tides", "parameters": PARAMETERS}}
    for n in NAMES
]
BY_NAME = {each.name: each for each in FORMATS}


def tokenizer_for(folder, source, *, has_tokens=True):
    make_tokenizer().save_pretrained(folder)
    return load_tokenizer(give_template(folder, source, has_tokens=has_tokens))


def spec_for(format, tokenizer=None, *, parameters=PARAMETERS, **fields):
    tools = tuple(Tool(name=name, parameters=parameters) for name in NAMES)
    markers = find_reply_markers(format, tokenizer) if tokenizer else {}
    return ReplySpec(**{"format": format, "markers": markers, "tools": tools, **fields})


@dataclass
class Reply:
    reasoning: str
    content: str
    calls: list
    """Each is a name and its arguments, as text."""

    @property
    def values(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def parse(spec, pieces, *, special=(), is_cut=False):
    """Feed the pieces, of which an int is a marker's id. Check that the parts add up."""
    parser = ReplyParser(spec, special=special)
    streamed = Reply("", "", [])
    texts = [parser.marker_characters[p] if isinstance(p, int) else p for p in pieces]
    for at, text in enumerate([*texts, ""]):
        is_last = at == len(texts)
        parts = parser.feed(text, is_last=is_last, is_cut=is_last and is_cut)
        streamed.reasoning += parts.reasoning
        streamed.content += parts.content
        for call in parts.tool_calls:
            if call.name is not None:
                streamed.calls.append((call.name, ""))
            assert call.index == len(streamed.calls) - 1
            streamed.calls[-1] = (streamed.calls[-1][0], streamed.calls[-1][1] + call.arguments)
    calls = [(call.name, call.arguments) for call in parser.tool_calls]
    assert streamed == Reply(parser.reasoning, parser.content, calls)
    return streamed


def as_pieces(text, spec, tokenizer):
    """Return each marker in a text as its id, and each other character by itself."""
    (encoding,) = tokenizer.backend.encode_batch([text], add_special_tokens=False)
    pieces, done = [], 0
    for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
        if token in spec.markers.values() or token in tokenizer.special_tokens:
            pieces += [*text[done:start], token if token in spec.markers.values() else ""]
            done = end
    return [*pieces, *text[done:]]
