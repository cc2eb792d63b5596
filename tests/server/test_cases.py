"""Inputs that broke other engines, over HTTP, on SmolLM2."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pydantic
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from bedplate import Engine, SamplingParams
from server.serving import CHAT, COMPLETIONS, HI, NAME, Server, events, refusal, wait_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
P = "Monday, Tuesday, Wednesday,"
OTHERS = ["One", "The sky is", "def main():", "1, 2, 3,", "Dear Sam,", "In 1969", "Bonjour à"]
LONG = list(range(1000, 1300))
# 30 layers, keys and values, 3 heads of 64 and a scale, 2 bytes each.
BYTES_PER_TOKEN = 30 * 2 * 3 * (64 + 1) * 2


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    flags = ("--enable-admin", "--max-num-seqs", 8, "-o", "cpu.threads=1")
    with Server(tmp_path_factory.mktemp("real"), MODEL, *flags) as server:
        yield server


@pytest.fixture
def server(shared):
    yield shared
    assert shared.text(P, max_tokens=2) == " Thursday,"
    shared.wait_until_idle()


@pytest.fixture
def swap(server):
    yield lambda model=MODEL, **settings: server.post("/load", model=str(model), settings=settings)
    assert server.post("/load", model=MODEL).status_code == 200


def together(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


@pytest.mark.parametrize(
    ("stop", "limit", "text"), [("day, Fr", 12, " Thurs"), ("Friday night", 3, " Thursday, Friday")]
)
def test_stop_strings_across_tokens(server, stop, limit, text):
    assert server.streamed_text(P, stop=stop, max_tokens=limit) == text
    assert server.text(P, stop=stop, max_tokens=limit) == text


def test_a_stop_waits_for_the_minimum(server):
    assert server.complete(P, stop=",", min_tokens=8, max_tokens=20).usage.completion_tokens >= 8


def test_characters_over_several_tokens_stay_whole(server):
    assert server.streamed_text("🦉" * 12, max_tokens=9) == "🦉" * 3
    assert server.streamed_text("🦉" * 12, max_tokens=7) == "🦉🦉\ufffd"


def test_logprobs_have_the_true_bytes_of_part_of_a_character(server):
    (choice,) = server.chat(logprobs=True, seed=server.script("🦉!")).choices
    pieces = [bytes(entry.bytes) for entry in choice.logprobs.content]
    assert (len(pieces), b"".join(pieces).decode()) == (4, "🦉!")


def test_scoring_only(server):
    reply = server.post(COMPLETIONS, prompt=P, echo=True, logprobs=1, max_tokens=0).json()
    (choice,) = reply["choices"]
    first, *rest = choice["logprobs"]["token_logprobs"]
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(P, return_tensors="pt").input_ids
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        expected = model(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])
    assert (choice["text"], first, "".join(choice["logprobs"]["tokens"])) == (P, None, P)
    assert rest == pytest.approx(expected[:, 0].tolist(), abs=0.02)
    assert reply["usage"]["completion_tokens"] == 0


def test_nulls_and_newer_names(server):
    types = openai.types
    chat = dict.fromkeys(
        types.chat.completion_create_params.CompletionCreateParamsBase.__annotations__
    )
    reply = server.post(CHAT, **chat | {"messages": HI, "max_completion_tokens": 3, "stream": None})
    assert 1 <= reply.json()["usage"]["completion_tokens"] <= 3
    plain = dict.fromkeys(types.completion_create_params.CompletionCreateParamsBase.__annotations__)
    assert server.post(COMPLETIONS, **plain | {"prompt": P}).status_code == 200


@pytest.mark.parametrize("prompt", ["", [""], [], [[]], "\u0004"])
def test_empty_prompts_are_refused(server, prompt):
    assert server.refuse(COMPLETIONS, prompt=prompt)["param"] == "prompt"


def test_the_contexts_edge(server, swap):
    swap(max_model_len=64)
    assert server.complete([100] * 63, max_tokens=1).usage.total_tokens == 64
    message = server.refuse(COMPLETIONS, prompt=[100] * 64, max_tokens=1)["message"]
    assert "64 tokens and max_tokens=1" in message
    assert "holds 64" in message
    # The default of 16 is not the client's, so it gives way.
    assert server.complete([100] * 60, ignore_eos=True).usage.completion_tokens == 4


def test_a_prompt_that_can_never_fit(server, swap):
    swap(kv_cache_memory_bytes=(128 + 16) * BYTES_PER_TOKEN, block_size=16)
    message = server.refuse(COMPLETIONS, prompt=[100] * 200, max_tokens=1)["message"]
    assert "200" in message
    assert "128" in message


@pytest.mark.slow
def test_a_full_cache(server, swap):
    def text(prompt):
        return server.text(prompt, max_tokens=100, ignore_eos=True)

    alone = [text(prompt) for prompt in [P, *OTHERS]]
    swap(kv_cache_memory_bytes=(256 + 16) * BYTES_PER_TOKEN, block_size=16)
    assert together(text, [P, *OTHERS]) == alone
    assert server.metrics()["num_preemptions_total"]


@pytest.mark.parametrize("token", [49152, -1])
def test_ids_outside_the_vocabulary_leave_a_stream_untouched(server, token):
    mistakes = {"prompt": [5, token], "logit_bias": {token: 1}, "stop_token_ids": [token]}
    with ThreadPoolExecutor() as pool:
        with server.holding_steps() as wait_for_step:
            beside = pool.submit(server.streamed_text, P, max_tokens=12)
            wait_for_step()
            for field, value in mistakes.items():
                error = server.refuse(COMPLETIONS, **{"prompt": P, field: value})
                assert (error["param"], str(token) in error["message"]) == (field, True)
        assert beside.result() == server.text(P, max_tokens=12)


def test_odd_sampling_numbers(server):
    for field, value in [("seed", 2**64), ("top_k", 0.5)]:
        assert server.refuse(COMPLETIONS, prompt=P, **{field: value})["param"] == field
    clamped, plain = (server.text(P, temperature=1, seed=1, top_k=k) for k in (1_000_000, 0))
    assert clamped == plain


def test_logprobs_are_strict_json_under_truncation(server):
    body = {"prompt": P, "max_tokens": 2, "top_k": 1, "logprobs": 5, "stream": True}
    parts = [chunk["choices"][0]["logprobs"] for chunk in events(server.post(COMPLETIONS, **body))]
    assert [len(top) for part in parts for top in part["top_logprobs"]] == [5, 5]


@pytest.mark.parametrize("fields", [{}, {"temperature": 1, "seed": 3}])
def test_neighbours_change_nothing(server, fields):
    def text(prompt):
        return server.text(prompt, max_tokens=12, **fields)

    assert text(P) == text(P) == together(text, [*OTHERS[:3], P, *OTHERS[3:]])[3]


def test_content_as_parts(server):
    parts = server.chat(
        [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], max_tokens=4
    )
    assert parts.choices == server.chat(HI, max_tokens=4).choices
    assert parts.usage.prompt_tokens == 31
    unknown = [{"role": "user", "content": [{"type": "hologram"}]}]
    assert "hologram" in server.refuse(CHAT, messages=unknown)["message"]


def test_usage_in_streams(server):
    *others, last = server.streamed_chat(
        n=2, max_tokens=5, ignore_eos=True, stream_options={"include_usage": True}
    )
    assert all(chunk.usage is None and chunk.choices for chunk in others)
    usage = last.usage
    assert last.choices == []
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (31, 10, 41)


@pytest.mark.parametrize(
    "requests", [[{"stream": True}], [{}], [{"n": 3}], [{"n": 8}, {}]], ids=json.dumps
)
def test_requests_whose_clients_leave_stop(server, requests):
    """In the last, one request fills the batch and the other waits."""
    long = {"prompt": P, "max_tokens": 4000, "ignore_eos": True}
    sequences = sum(each.get("n", 1) for each in requests)
    connections = [server.send_and_wait(COMPLETIONS, **long, **each) for each in requests]
    wait_for(lambda: server.metrics()["num_requests_running"] == min(8, sequences))
    wait_for(lambda: server.metrics()["num_requests_waiting"] == max(0, sequences - 8))
    with server.holding_steps() as wait_for_step:
        wait_for_step()
        for connection in connections:
            connection.close()
        # The event loop goes round for each of these, and so has seen the clients leave.
        before = [server.metrics()["generation_tokens_total"] for _ in range(5)][-1]
    server.wait_until_idle()
    assert server.metrics()["generation_tokens_total"] - before <= 3 * sequences


def test_sleep_at_a_bad_time(server):
    alone = server.text(P, max_tokens=12)
    with ThreadPoolExecutor() as pool:
        with server.holding_steps() as wait_for_step:
            running = pool.submit(server.streamed_text, P, max_tokens=12)
            wait_for_step()
            sleeping = pool.submit(server.post, "/sleep")
        assert (running.result(), sleeping.result().status_code) == (alone, 200)
    assert server.post("/sleep").json() == server.http.get("/is_sleeping").json()
    assert "asleep" in server.refuse(COMPLETIONS, 503, prompt=P)["message"]
    assert server.http.get("/health").status_code == 200
    assert [server.post("/wake_up").json() for _ in range(2)] == [{"is_sleeping": False}] * 2


def test_no_stale_cache(server, swap, tmp_path):
    def answer():
        reply = server.complete(LONG, max_tokens=4, logprobs=0)
        cached = reply.usage.prompt_tokens_details.cached_tokens
        return reply.choices[0].logprobs.token_logprobs, cached

    original, _ = answer()
    again, cached = answer()
    assert (again, cached > 200) == (original, True)
    for level in (1, 2):
        assert server.post(f"/sleep?level={level}").is_success
        assert server.post("/wake_up").is_success
        assert answer() == (original, 0)

    published = Path(hf_hub_download(MODEL, "model.safetensors")).parent
    for file in published.glob("*.json"):
        shutil.copyfile(file, tmp_path / file.name)
    weights = load_file(published / "model.safetensors")
    weights["model.layers.3.self_attn.k_proj.weight"] *= 1.5
    save_file(weights, tmp_path / "model.safetensors")
    with Engine(tmp_path) as fresh:
        (output,) = fresh.generate(LONG, SamplingParams(max_tokens=4, temperature=0, logprobs=0))
    swap(tmp_path)
    assert answer() == ([entry.logprob for entry in output.logprobs], 0) != (original, 0)


def test_a_failed_swap(server, tmp_path):
    missing = tmp_path / "missing"
    assert str(missing) in refusal(server.post("/load", model=str(missing)))["message"]


def test_a_swap_to_a_damaged_checkpoint(server, tiny_model, tmp_path):
    damaged = shutil.copytree(tiny_model, tmp_path / "damaged")
    weights = load_file(damaged / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, damaged / "model.safetensors")
    assert "model.norm.weight" in refusal(server.post("/load", model=str(damaged)))["message"]


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "banana"}, "banana"),
        ({"enum": []}, "enum"),
        ({"type": "string", "pattern": "("}, "unclosed group"),
    ],
)
def test_bad_schemas(server, schema, reason):
    wanted = {"type": "json_schema", "json_schema": {"name": "bad", "schema": schema}}
    error = server.refuse(CHAT, messages=HI, response_format=wanted)
    assert error["param"] == "response_format"
    assert reason in error["message"]


def test_a_small_model_finishes_a_pydantic_model(server):
    class City(pydantic.BaseModel):
        name: str
        is_capital: bool

    question = [{"role": "user", "content": "Describe Paris in JSON."}]
    reply = server.client.chat.completions.parse(
        model=NAME, messages=question, response_format=City, temperature=0, max_tokens=60
    )
    assert reply.choices[0].message.parsed.name == "Paris"
