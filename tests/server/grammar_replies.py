"""Has a tiny model reply in any format, with its markers as tokens of either kind or as text."""

import json
import re
from dataclasses import dataclass

import jsonschema
import pytest
from tokenizers import AddedToken, Tokenizer

from bedplate import ChatPrompt, Engine
from bedplate.builtin.chat.formats import FORMATS
from bedplate.plugin import ReplySpec, Tool, split_pattern
from support.checkpoints import make_checkpoint
from support.scripted import Script, saying

BY_NAME = {each.name: each for each in FORMATS}

_MARKER = re.compile(
    r"<\|[^\s<>|]+\|?>|<\w+\|>|<\uff5c[^\s<>\uff5c]+\uff5c>|\[/?[A-Z_]{4,}\]|\uff5cDSML\uff5c"
    r"|</?(?:[a-z]+:)?(?:think|tool_call|arg_key|arg_value|escape|\w+_function_call)>"
)


def _markers_of(format):
    patterns = [format.reasoning or "", *format.content]
    for each in format.calls:
        patterns += [each.call, each.around, each.parameter or "", each.quote or ""]
    return sorted(set(_MARKER.findall("\n".join(patterns))))


def arguments(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def tool(name, parameters, is_strict=True):
    return Tool(name=name, parameters=parameters, is_strict=is_strict)


def opening_of(format, index=0):
    """Return the text with which a format's calls start."""
    syntax = BY_NAME[format].calls[index]
    return syntax.around.split("$calls")[0] + split_pattern(syntax.call)[0]


def thinking(format, text):
    return BY_NAME[format].reasoning.replace("$reasoning", text)


def checked_calls(completion, tools):
    """Return each call's name and arguments, having checked these against its tool's schema."""
    assert completion.finish_reason == "stop", completion.text
    schemas = {each.name: each.parameters for each in tools}
    calls = [(call.name, json.loads(call.arguments)) for call in completion.tool_calls]
    for name, value in calls:
        jsonschema.validate(value, schemas[name], format_checker=jsonschema.FormatChecker())
    return calls


@dataclass
class Model:
    engine: Engine
    tokenizer: Tokenizer

    @classmethod
    def open(cls, folder, markers):
        """`markers` is special, ordinary or text."""
        make_checkpoint(folder, vocab_size=448, max_position_embeddings=4096)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        if markers != "text":
            spellings = sorted({text for each in FORMATS for text in _markers_of(each)})
            is_special = markers == "special"
            tokenizer.add_tokens(
                [AddedToken(text, normalized=False, special=is_special) for text in spellings]
            )
        tokenizer.add_tokens([AddedToken("<td>", normalized=False)])
        assert tokenizer.get_vocab_size() <= 448
        tokenizer.save(str(folder / "tokenizer.json"))
        return cls(Engine(folder, plugins=[Script()], kv_cache_memory_bytes="32MiB"), tokenizer)

    def reply(self, format, tools=(), script="", *, params=None, **options):
        """Return the completions of a model that says `script`, and then ends as soon as it may."""
        return self.replies(format, tools, [(script, params or {})], **options)

    def replies(self, format, tools, scripts, *, structure=None, **spec):
        """As `reply`, for several scripts at once, each with its sampling parameters."""
        format = BY_NAME[format]
        ids = {text: self.tokenizer.token_to_id(text) for text in _markers_of(format)}
        markers = {text: token for text, token in ids.items() if token is not None}
        reply = ReplySpec(format=format, markers=markers, tools=tuple(tools), **spec)
        extra = {} if structure is None else {"structured": structure}
        usual = {"temperature": 1, "seed": 0, "max_tokens": 1500, "logit_bias": self._haste()}
        params = [saying(script, extra=extra, **usual | own) for script, own in scripts]
        return self.engine.generate(
            [ChatPrompt([40], reply, may_reason=True)] * len(params), params
        )

    def says(self, format, tools, script, **options):
        """Return the completion if the grammar allows all of `script`, and otherwise None."""
        return self.says_each(format, tools, [script], **options)[0]

    def says_each(self, format, tools, scripts, *, params=None, **options):
        wanted = [self.tokenizer.encode(script).ids for script in scripts]
        runs = [(ids, {"max_tokens": len(ids) + 1, **(params or {})}) for ids in wanted]
        replies = self.replies(format, tools, runs, **options)
        return [
            each if each.token_ids[: len(ids)] == ids and each.finish_reason == "stop" else None
            for each, ids in zip(replies, wanted, strict=True)
        ]

    def _haste(self):
        """Return biases with which a random model soon closes its strings and containers."""
        biases = {'"': 5, "}": 5, "]": 4, ",": 3, ":": 3, "@": 3, ".": 2, "\n": -2}
        biases |= dict.fromkeys(" \t\r", -5) | dict.fromkeys(['<|"|>', "</arg_value>"], 5)
        encoded = ((self.tokenizer.encode(text).ids, bias) for text, bias in biases.items())
        return {ids[0]: bias for ids, bias in encoded if len(ids) == 1}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A model for each kind of marker."""
    kinds = ("special", "ordinary", "text")
    opened = {kind: Model.open(tmp_path_factory.mktemp(kind), kind) for kind in kinds}
    yield opened
    for model in opened.values():
        model.engine.close()
