"""Prompts for a chat template without a model, and short ways to write messages."""

import json
import tempfile
from functools import cache, cached_property
from pathlib import Path

from transformers import AutoTokenizer

from bedplate.builtin.chat.formats import FORMATS
from bedplate.builtin.chat.template_chat import TemplateChat
from bedplate.plugin.experimental import ChatOptions
from support.checkpoints import make_tokenizer
from support.published import give_template, template
from support.text import load_tokenizer

_PARAMETERS = {
    "type": "object",
    "properties": {"port": {"type": "string", "description": "A harbour"}},
    "required": ["port"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": text, "parameters": _PARAMETERS}}
    for name, text in (("tide", "Times of high water"), ("wind", "Strength of the wind"))
]

_plain_tokenizer = cache(make_tokenizer)


class Chat:
    """A template, with a small vocabulary that has a token for each of its markers."""

    def __init__(self, source, *, has_tokens=True, formats=FORMATS):
        self._temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self._temporary.name)
        _plain_tokenizer().save_pretrained(self.folder)
        give_template(self.folder, source, has_tokens=has_tokens)
        self.tokenizer = load_tokenizer(self.folder)
        self.encoder = TemplateChat(self.folder, self.tokenizer.loaded, formats)

    def ids(self, messages, **options):
        return self.encoder.encode(messages, ChatOptions(**options), 2**17)

    def text(self, messages, **options):
        return self.tokenizer.decode(self.ids(messages, **options))

    def their_ids(self, messages, **arguments):
        arguments = {"add_generation_prompt": True, "return_dict": False} | arguments
        return self._theirs.apply_chat_template(messages, **arguments)

    def their_text(self, messages, **arguments):
        return self.tokenizer.decode(self.their_ids(messages, **arguments))

    @cached_property
    def _theirs(self):
        return AutoTokenizer.from_pretrained(self.folder)


@cache
def published(name):
    return Chat(template(name))


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, *calls, **more):
    return {"role": "assistant", "content": content, **more} | (
        {"tool_calls": list(calls)} if calls else {}
    )


def call(call_id, port, name="tide", *, as_text=False):
    arguments = json.dumps({"port": port}) if as_text else {"port": port}
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(call_id, content, name="tide"):
    return {"role": "tool", "content": content, "tool_call_id": call_id, "name": name}
