import json
import re
import subprocess
import weakref

import jsonschema
import pytest
from tokenizers import Tokenizer

from bedplate import Engine, RequestError, SamplingParams
from bedplate_server.structured.vocabulary import index_vocabulary
from server.serving import CHAT, COMPLETIONS, HI, wait_for

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 90},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["🦉", "cat", None]}},
}
DRAWS = {"temperature": 1, "seed": 0, "n": 8}


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema, "strict": True}}


def finished_texts(server, **fields):
    choices = server.complete("Go", **{"max_tokens": 600, **DRAWS, **fields}).choices
    assert {choice.finish_reason for choice in choices} == {"stop"}
    return [choice.text for choice in choices]


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": as_format(SCHEMA)},
        {"structured_outputs": {"json": SCHEMA}},
        {"guided_json": json.dumps(SCHEMA)},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_random_model_keeps_to_the_schema(server, fields):
    texts = finished_texts(server, **fields)
    assert len(set(texts)) > 1
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_a_keyword_that_cannot_be_enforced_is_refused_only_under_strict(server):
    schema = {"type": "array", "items": {"type": "null"}, "maxItems": 2, "uniqueItems": True}
    wanted = as_format(schema)
    assert "uniqueItems" in server.refuse(CHAT, messages=HI, response_format=wanted)["message"]
    del wanted["json_schema"]["strict"]
    for text in finished_texts(server, response_format=wanted):
        assert json.loads(text) in ([], [None], [None, None])


def test_a_json_object(server):
    closers = server.post("/tokenize", prompt='"}').json()["tokens"]
    fields = {"response_format": {"type": "json_object"}, "logit_bias": dict.fromkeys(closers, 4)}
    assert {type(json.loads(text)) for text in finished_texts(server, **fields)} == {dict}


@pytest.mark.parametrize("pattern", [r"[a-f]{2}\d{3}", r"a/b\\c\.\"", "(é|🦉){2}\n", r"^yes$"])
def test_a_regex(server, pattern):
    for text in finished_texts(server, guided_regex=pattern):
        assert re.fullmatch(pattern, text)


def test_choices_are_plain_text(server):
    choices = ['a "b" | c', "a.*", "🦉\n", "<|im_end|>", "a.*a\x7f"]
    texts = finished_texts(server, structured_outputs={"choice": choices}, n=128, temperature=50)
    assert set(texts) == set(choices)


def test_whitespace_is_bounded_for_a_model_that_loves_it(server):
    blanks = server.post("/tokenize", prompt="\n \t").json()["tokens"]
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    schema["x-guidance"] = {"whitespace_pattern": r"\s*"}
    texts = finished_texts(server, guided_json=schema, logit_bias=dict.fromkeys(blanks, 50))
    assert max(len(run) for text in texts for run in re.findall(r"\s+", text)) == 8


def test_streamed_equals_plain(server):
    fields = {"response_format": as_format(SCHEMA), "temperature": 1, "seed": 4}
    deltas = [chunk.choices[0].delta.content or "" for chunk in server.streamed_chat(**fields)]
    assert "".join(deltas) == server.chat(**fields).choices[0].message.content


@pytest.mark.parametrize(
    ("fields", "param", "reason"),
    [
        ({"guided_regex": "("}, "guided_regex", "unclosed group"),
        ({"guided_choice": []}, "guided_choice", "at least one"),
        ({"guided_choice": [1]}, "guided_choice", "string"),
        ({"guided_json": "{"}, "guided_json", "not valid JSON"),
        ({"guided_json": {"$ref": "#/nowhere"}}, "guided_json", "nowhere"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "guided_json", "uniqueItems"),
        ({"guided_json": {"const": "a" * 300_000}}, "guided_json", "limit is 262144"),
        ({"structured_outputs": {"grammar": "a"}}, "structured_outputs", "grammar"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
        ({"response_format": {"type": "yaml"}}, "response_format.type", "yaml"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "combined"),
        ({"guided_regex": "a", "min_tokens": 3}, "min_tokens", "grammar"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos", "ends the answer"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_followed_is_refused_before_any_output(server, fields, param, reason):
    error = server.refuse(CHAT, messages=HI, **fields)
    assert error["param"] == param
    assert reason in error["message"]


def test_a_schema_that_would_overflow_the_stack_is_refused(server):
    links = {
        f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(4000)
    }
    schema = {"$ref": "#/$defs/d0", "$defs": {**links, "d4000": {"type": "null"}}}
    assert "too complex" in server.refuse(COMPLETIONS, prompt="Go", guided_json=schema)["message"]


def test_slow_grammars_hold_up_nobody_even_when_their_clients_leave(server):
    def num_compiling():
        return len(list(server.folder.glob("compiling-*")))

    known = {"guided_choice": ["known"]}
    server.text("Go", **known)
    (server.folder / "slow").touch()
    try:
        for wave in range(5):
            bodies = [{"prompt": "Go", "guided_choice": [f"slow {wave} {n}"]} for n in range(8)]
            connections = [server.send_and_wait(COMPLETIONS, **body) for body in bodies]
            wait_for(lambda: num_compiling() >= 8)
            assert server.text("Go", **known) == "known"
            for connection in connections:
                connection.close()
            assert server.complete("Go", ignore_eos=True).usage.completion_tokens == 16
        assert num_compiling() == 8
    finally:
        (server.folder / "slow").unlink()
    assert server.text("Go", guided_choice=["new"]) == "new"


def test_a_compiled_grammar_is_shared_only_within_a_salt(tiny_model, monkeypatch):
    trials, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: trials.append(a) or run(*a, **k))
    extra, counts = {"structured": {"choice": ["salted"]}}, []
    with Engine(tiny_model, kv_cache_memory_bytes="8MiB") as engine:
        trials.clear()
        for salt in ("ann", "ann", "bob"):
            engine.generate("Go", SamplingParams(extra=extra, cache_salt=salt))
            counts.append(len(trials))
    assert counts == [1, 1, 2]


def test_from_python(tiny_model):
    def wanting(structure):
        return SamplingParams(seed=1, extra={"structured": structure})

    with Engine(tiny_model, kv_cache_memory_bytes="8MiB") as engine:
        jsonschema.validate(json.loads(engine.chat(HI, wanting({"json": SCHEMA}))[0].text), SCHEMA)
        assert engine.generate("Go", wanting({"choice": ["only"]}))[0].text == "only"
        for structure in ({"json": {"type": "banana"}}, {"json": {"const": {1}}}, {}, "json"):
            with pytest.raises(RequestError):
                engine.stream("Go", wanting(structure))


def test_a_vocabulary_lasts_as_long_as_its_tokenizer(tiny_model):
    """However many models there are, none is indexed twice, and a restart leaves nothing behind."""
    tokenizers = [Tokenizer.from_file(str(tiny_model / "tokenizer.json")) for _ in range(4)]
    found = [weakref.ref(index_vocabulary(each, None)) for each in tokenizers]
    assert [index_vocabulary(each, None) for each in tokenizers] == [each() for each in found]
    del tokenizers
    assert [each() for each in found] == [None] * 4
