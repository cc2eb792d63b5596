"""Prompts that are too long, and what a checkpoint's own files add to a request."""

import json
import shutil

import openai
import pytest
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from server.serving import CHAT, COMPLETIONS, HI, NAME, Puppeteer, Server, events, refusal

CONTEXT = 64
LONG = "".join(f"{number}# " for number in range(100))
TALK = [{"role": "user", "content": LONG}]
SHIPPED = {"temperature": 0.6, "top_k": 3, "top_p": 0.95, "repetition_penalty": 1.5}
PLAIN = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1}


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    """It has sampling defaults, and its tokenizer adds a BOS token."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("short") / "model")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, **SHIPPED}))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    bos = tokenizer.id_to_token(1)
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", None, [(bos, 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def short(model):
    flags = ("--max-model-len", CONTEXT, "--kv-cache-memory-bytes", "8MiB", "-o", "cpu.threads=1")
    with Server(model.parent, model, *flags) as server:
        yield server


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": LONG}),
        (COMPLETIONS, {"prompt": ["Hi", LONG]}),
        (COMPLETIONS, {"prompt": [5] * CONTEXT}),
        (COMPLETIONS, {"prompt": "Hi", "max_tokens": CONTEXT}),
        (COMPLETIONS, {"prompt": "Hi", "min_tokens": CONTEXT}),
        (COMPLETIONS, {"prompt": "a" * 2_000_001}),
        (COMPLETIONS, {"prompt": "a" * 2_000_001, "add_special_tokens": False}),
        (COMPLETIONS, {"prompt": LONG, "truncate_prompt_tokens": CONTEXT + 1}),
        (COMPLETIONS, {"prompt": LONG, "truncate_prompt_tokens": 60, "max_tokens": 5}),
        (CHAT, {"messages": TALK}),
        (CHAT, {"messages": TALK * 1000}),
        (CHAT, {"messages": HI, "max_completion_tokens": CONTEXT}),
        (CHAT, {"messages": HI, "max_tokens": CONTEXT, "truncate_prompt_tokens": -1}),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_an_overflow_has_openais_code_and_opening(short, path, body):
    error = short.refuse(path, **body)
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith(f"This model's maximum context length is {CONTEXT} tokens. ")


def test_the_client_sees_the_code_and_only_for_an_overflow(short):
    for fields, code in [({"messages": TALK}, "context_length_exceeded"), ({"messages": []}, None)]:
        with pytest.raises(openai.BadRequestError) as caught:
            short.client.chat.completions.create(model=NAME, stream=True, **fields)
        assert caught.value.code == code
        assert ("context_length_exceeded" in caught.value.body["message"]) == bool(code)


def test_an_overflow_in_a_batch(model, tmp_path):
    (tmp_path / "in").write_text(
        f"{json.dumps({'prompt': LONG})}\n{json.dumps({'messages': TALK})}"
    )
    files = ("-i", tmp_path / "in", "-o", tmp_path / "out")
    with Puppeteer(tmp_path, "batch", model, "--max-model-len", CONTEXT, *files) as child:
        assert child.finish() == 1
    records = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert [each["error"]["code"] for each in records] == ["context_length_exceeded"] * 2


@pytest.mark.parametrize("adds_special", [True, False])
@pytest.mark.parametrize("side", [None, "right"])
@pytest.mark.parametrize(("text", "length"), [(LONG, 2), (LONG, 17), ("Hi", 17), ("Hi", 9999)])
def test_a_text_is_cut_as_transformers_cuts_it(short, model, text, length, side, adds_special):
    """vLLM has transformers cut it, from the left unless the request says otherwise."""
    oracle = AutoTokenizer.from_pretrained(model, truncation_side=side or "left")
    ids = oracle.encode(text, truncation=True, max_length=length, add_special_tokens=adds_special)
    assert (ids[0] == 1) == adds_special
    scoring = {"echo": True, "logprobs": 0, "max_tokens": 0}
    cutting = {"truncate_prompt_tokens": length, "truncation_side": side}
    body = {"prompt": text, "add_special_tokens": adds_special, **scoring, **cutting}
    (expected,) = short.post(COMPLETIONS, prompt=ids, **scoring).json()["choices"]
    (plain,) = short.post(COMPLETIONS, **body).json()["choices"]
    (streamed,) = events(short.post(COMPLETIONS, **body, stream=True))[0]["choices"]
    assert plain == streamed
    assert plain["logprobs"] == expected["logprobs"]
    assert plain["text"] == (expected["text"] if text == LONG else text)


def test_token_ids_and_conversations_keep_their_end(short):
    ids = short.post("/tokenize", messages=TALK).json()["tokens"]
    fields = {"max_tokens": 9, "temperature": 1, "seed": 1}
    expected = short.text(ids[-30:], **fields)
    assert short.text(ids, truncate_prompt_tokens=30, **fields) == expected
    reply = short.chat(TALK, truncate_prompt_tokens=30, **fields)
    assert (reply.usage.prompt_tokens, reply.choices[0].message.content) == (30, expected)


def test_minus_one_leaves_room_for_the_answer(short):
    fields = {"truncate_prompt_tokens": -1, "ignore_eos": True}
    for reply, num_new in [
        (short.complete(LONG, **fields), 16),
        (short.complete(LONG, **fields, max_tokens=0), 0),
        (short.chat(TALK, **fields, max_tokens=20), 20),
        (short.chat(TALK, **fields), 1),
    ]:
        assert (reply.usage.completion_tokens, reply.usage.total_tokens) == (num_new, CONTEXT)


def test_a_cut_must_leave_some_text(short):
    error = refusal(short.post(COMPLETIONS, prompt=LONG, truncate_prompt_tokens=1))
    assert error["param"] == "truncate_prompt_tokens"


@pytest.mark.parametrize(
    ("path", "body"), [(COMPLETIONS, {"prompt": "Hi"}), (CHAT, {"messages": HI, "max_tokens": 16})]
)
def test_the_checkpoints_defaults_fill_what_a_request_leaves_out(short, path, body):
    def choices(**fields):
        return short.post(path, **body, seed=1, n=4, **fields).json()["choices"]

    assert choices() == choices(**SHIPPED) == choices(**dict.fromkeys(SHIPPED))
    assert choices() != choices(**PLAIN)
    assert choices() != choices(top_k=0) == choices(**SHIPPED | {"top_k": 0})
