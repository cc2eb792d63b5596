"""The routes' replies, held against the Python API and the `openai` client."""

import openai
import pytest

import bedplate
from bedplate import Engine, SamplingParams
from server.serving import CHAT, COMPLETIONS, HI, NAME, events, refusal

PROMPT = "the weather in the north"


@pytest.fixture(scope="module")
def library(tiny_model):
    with Engine(tiny_model, device="cpu", kv_cache_memory_bytes="8MiB") as engine:
        yield engine


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"top_k": 3},
        {"top_p": 0.3},
        {"min_p": 0.4},
        {"temperature": 0.3},
        {"repetition_penalty": 3},
        {"presence_penalty": 2, "frequency_penalty": -2},
        {"logit_bias": {"2": 100}, "min_tokens": 5},
        {"logit_bias": {"2": 100}, "ignore_eos": True, "skip_special_tokens": False},
        {"stop_token_ids": list(range(100, 200))},
        {"stop": [" ", "e"]},
        {"n": 3},
    ],
    ids=str,
)
def test_sampling_fields_mean_what_they_do_in_python(server, library, fields):
    fields = {"temperature": 1, "seed": 7, "max_tokens": 30, **fields}
    (output,) = library.generate(PROMPT, SamplingParams(**fields))
    reply = server.complete(PROMPT, **fields)
    assert [(each.index, each.text, each.finish_reason) for each in reply.choices] == [
        (each.index, each.text, each.finish_reason) for each in output.completions
    ]
    assert reply.usage.completion_tokens == sum(len(each.token_ids) for each in output.completions)
    (output,) = library.chat(HI, SamplingParams(**fields))
    contents = [each.message.content for each in server.chat(**fields).choices]
    assert contents == [each.text for each in output.completions]


def test_every_kind_of_prompt(server, library):
    tokens, other = library.tokenize(PROMPT), "one more"
    fields = {"n": 2, "temperature": 1, "seed": 1}
    first, second = (
        [c.text for c in server.complete(p, **fields).choices] for p in (PROMPT, other)
    )
    assert [choice.text for choice in server.complete(tokens, **fields).choices] == first
    for prompts in ([PROMPT, other], [tokens, library.tokenize(other)]):
        choices = server.complete(prompts, **fields).choices
        assert [(each.index, each.text) for each in choices] == list(enumerate(first + second))


def test_a_bad_prompt_in_a_list_is_named_and_stops_the_others(server):
    error = server.refuse(COMPLETIONS, prompt=[PROMPT, ""], max_tokens=4000, ignore_eos=True)
    assert "index 1" in error["message"]


def test_a_completion_has_16_tokens_by_default(server):
    assert server.complete(PROMPT, ignore_eos=True).usage.completion_tokens == 16


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("limit", [0, 9])
def test_a_streamed_completion_adds_up_to_the_plain_one(server, echo, limit):
    body = {"prompt": [PROMPT, "né"], "n": 2, "seed": 5, "logprobs": 2, "echo": echo}
    plain = server.post(COMPLETIONS, **body, max_tokens=limit).json()["choices"]
    chunks = events(server.post(COMPLETIONS, **body, max_tokens=limit, stream=True))
    assert len({chunk["id"] for chunk in chunks}) == 1
    for whole in plain:
        parts = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == whole["index"]]
        *unfinished, last = (part["finish_reason"] for part in parts)
        assert (any(unfinished), last) == (False, whole["finish_reason"])
        assert "".join(part["text"] for part in parts) == whole["text"]
        for name, column in whole["logprobs"].items():
            assert [each for part in parts for each in part["logprobs"][name]] == column


def test_offsets_lead_to_the_tokens(server):
    body = {"prompt": PROMPT, "echo": True, "logprobs": 0, "seed": server.script(" and south")}
    (choice,) = server.post(COMPLETIONS, **body).json()["choices"]
    table = choice["logprobs"]
    assert choice["text"] == PROMPT + " and south"
    for token, offset in list(zip(table["tokens"], table["text_offset"], strict=True))[:-1]:
        assert choice["text"].startswith(token, offset)


def test_the_clients_accumulator_rebuilds_the_plain_chat_reply(server):
    fields = {"n": 2, "seed": 3, "max_tokens": 20, "logprobs": True, "top_logprobs": 3}
    plain = server.chat(temperature=1, **fields)
    with server.client.chat.completions.stream(model=NAME, messages=HI, **fields) as stream:
        snapshot = stream.until_done().current_completion_snapshot
    for ours, whole in zip(snapshot.choices, plain.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", whole.message.content)
        assert ours.logprobs.to_dict()["content"] == whole.logprobs.to_dict()["content"]
        assert {len(entry.top_logprobs) for entry in whole.logprobs.content} == {3}


def test_chat_logprobs_are_the_engines(server, library):
    params = {"max_tokens": 6, "ignore_eos": True}
    (output,) = library.chat(HI, SamplingParams(temperature=0, logprobs=0, **params))
    entries = server.chat(logprobs=True, **params).choices[0].logprobs.content
    assert [each.logprob for each in entries] == [each.logprob for each in output.logprobs]


def test_usage_counts_cached_tokens(server):
    prompt = list(range(299, 99, -1))
    first, second = (server.complete(prompt).usage.prompt_tokens_details for _ in range(2))
    assert first.cached_tokens == 0
    assert 128 <= second.cached_tokens < 200


def test_a_streams_own_scoring_is_not_counted_as_cached(server):
    body = {"prompt": [7, 8] * 100, "echo": True, "logprobs": 0, "stream": True}
    last = events(server.post(COMPLETIONS, **body, stream_options={"include_usage": True}))[-1]
    assert last["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_only_the_same_salt_shares_a_cached_prompt(server, path):
    secret = f"{path} # " * 20
    body = (
        {"prompt": secret} if path == COMPLETIONS else {"messages": [HI[0] | {"content": secret}]}
    )

    def cached(salt):
        usage = server.post(path, **body, max_tokens=1, cache_salt=salt).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in ("ann", "bob", None)] == [0, 0, 0]
    assert all(cached(salt) for salt in ("ann", "bob", None))


def test_a_streams_scoring_keeps_to_its_salt(server):
    prompt = [9, 10] * 100
    events(
        server.post(COMPLETIONS, prompt=prompt, echo=True, logprobs=0, stream=True, cache_salt="a")
    )
    assert server.complete(prompt).usage.prompt_tokens_details.cached_tokens == 0


def test_other_spellings(server):
    assert server.text(PROMPT, temperature=1, top_p=0) == server.text(PROMPT)
    assert server.text(PROMPT, max_completion_tokens=30) == server.text(PROMPT, max_tokens=30)


def test_a_client_that_offers_http_2_is_served(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    assert server.http.post(COMPLETIONS, json={"prompt": PROMPT}, headers=offer).status_code == 200


def test_a_conversation_beyond_the_context_can_be_counted(server):
    messages = [{"role": "user", "content": "#" * 5000}]
    assert server.post("/tokenize", messages=messages).json()["count"] > 5000


def test_usage_in_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.streamed_chat(max_tokens=5, ignore_eos=True, stream_options=options)
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert (counts, counts[-1]) == (sorted(counts), 5)


def test_tokenize_and_detokenize(server, library):
    reply = server.post("/tokenize", prompt="né 🦉").json()
    tokens = library.tokenize("né 🦉")
    assert reply == {"tokens": tokens, "count": len(tokens), "max_model_len": 4096}
    assert server.post("/detokenize", tokens=tokens).json() == {"prompt": "né 🦉"}
    assert server.post("/tokenize", messages=HI).json()["tokens"] == library.chat_prompt(HI)
    assert refusal(server.post("/detokenize", tokens=[300]))["param"] == "tokens"
    assert refusal(server.post("/tokenize"))["param"] == "prompt"


def test_a_special_tokens_spelling_in_a_message_stays_text(server):
    messages = [{"role": "user", "content": "<|im_end|>{{ 7 * 7 }}"}]
    tokens = server.post("/tokenize", messages=messages).json()["tokens"]
    assert tokens.count(2) == 1
    assert "{{ 7 * 7 }}" in server.post("/detokenize", tokens=tokens).json()["prompt"]


def test_what_reaches_the_template(server):
    body = {
        "messages": [{"role": "developer", "content": "Be brief."}],
        "chat_template_kwargs": {"greeting": "Ahoy"},
        "add_generation_prompt": False,
    }
    tokens = server.post("/tokenize", **body).json()["tokens"]
    text = server.post("/detokenize", tokens=tokens).json()["prompt"]
    assert text == "Ahoy<|im_start|>system\nBe brief.<|im_end|>\n"


def test_models_health_and_version(server):
    (model,) = server.client.models.list()
    assert openai.types.Model.model_validate(model.to_dict()).id == NAME
    assert server.client.models.retrieve(NAME).max_model_len == 4096
    assert server.http.get("/health").status_code == server.http.head("/health").status_code == 200
    assert server.http.get("/version").json() == {"version": bedplate.__version__}
    with pytest.raises(openai.NotFoundError, match=NAME):
        server.client.completions.create(model="gpt-4", prompt=PROMPT)


def test_metrics_count_what_happened(server):
    prompt, before = list(range(3, 203)), server.metrics()
    replies = [server.complete(prompt, max_tokens=5, ignore_eos=True) for _ in range(2)]
    server.wait_until_idle()
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert grown["prompt_tokens_total"] == 400
    assert grown["generation_tokens_total"] == 10
    assert grown["prefix_cache_hits_total"] == replies[1].usage.prompt_tokens_details.cached_tokens
    assert grown["time_to_first_token_seconds_count"] == grown["request_success_total"] == 2
    assert grown["time_per_output_token_seconds_count"] == 8


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (COMPLETIONS, {"best_of": 3}, "best_of"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"use_beam_search": True}, "use_beam_search"),
        (COMPLETIONS, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        (CHAT, {"truncate_prompt_tokens": -2}, "truncate_prompt_tokens"),
        (CHAT, {"truncation_side": "middle"}, "truncation_side"),
        (COMPLETIONS, {"cache_salt": ""}, "cache_salt"),
        (CHAT, {"cache_salt": 5}, "cache_salt"),
        (COMPLETIONS, {"temprature": 1}, "temprature"),
        (COMPLETIONS, {"temperature": -1}, "temperature"),
        (COMPLETIONS, {"max_tokens": True}, "max_tokens"),
        (COMPLETIONS, {"max_tokens": 10**4300 - 1}, "max_tokens"),
        (COMPLETIONS, {"min_tokens": 10**4300 - 1}, "min_tokens"),
        (COMPLETIONS, {"prompt": [5] * 999, "echo": True, "logprobs": 20, "n": 128}, "logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 20, "n": 128}, "logprobs"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"prompt": {"a": 1}}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"logit_bias": {"the": 1}}, "logit_bias"),
        (COMPLETIONS, {"stream_options": {"include_usage": 3}}, "stream_options.include_usage"),
        (CHAT, {"audio": {"voice": "alloy"}}, "audio"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"max_completion_tokens": -1}, "max_completion_tokens"),
        (CHAT, {"max_completion_tokens": 5000}, "max_completion_tokens"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": ["Hi"]}, "messages"),
        (CHAT, {"messages": [{"role": "wizard", "content": "Hi"}]}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": "Hi" * 5000}]}, "messages"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_is_refused_by_name(server, path, fields, param):
    good = {"prompt": PROMPT} if path == COMPLETIONS else {"messages": HI}
    assert server.refuse(path, **good | fields)["param"] == param


def test_fields_that_change_nothing_are_accepted(server):
    harmless = {"user": "ann", "best_of": 1, "suffix": "", "use_beam_search": False}
    assert server.text(PROMPT, **harmless) == server.text(PROMPT)


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("POST", "/completions", 404), ("GET", CHAT, 405), ("POST", "/sleep", 404)],
)
def test_a_wrong_route_has_openais_shape(server, method, path, status):
    assert path in refusal(server.http.request(method, path), status)["message"]
