"""`bedplate serve` with a model that comes through transformers."""

import json
from concurrent.futures import ThreadPoolExecutor
from string import ascii_letters

import pytest

from fallback.architectures import make_architecture, plain_logits
from fallback.sweep import TEXTS
from server.serving import COMPLETIONS, NAME, Server, closed_object, wait_for
from support.checkpoints import make_tokenizer
from support.marks import slow

FLAGS = (
    *("--max-num-batched-tokens", "29", "--max-num-seqs", "3", "-o", "cpu.threads=1"),
    *("--disabled-plugins", "puppet"),
)
PROMPTS = [TEXTS[0][:length] for length in (5, 41, 70)] + [TEXTS[1][:33], TEXTS[1][:1]]
LETTERS = {x: n for x, n in make_tokenizer().get_vocab().items() if x in set(ascii_letters)}
TOLERANCE = 1e-3


@pytest.fixture(scope="module", params=["mamba2", slow("gpt_neox"), slow("olmo3"), slow("roberta")])
def model(request, tmp_path_factory):
    """One of each way."""
    folder = make_architecture(tmp_path_factory.mktemp(request.param), request.param)
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), model, *FLAGS) as server:
        yield server
        assert "Traceback" not in server.log


def ask(server, prompt, **fields):
    """Return each choice's tokens and logprobs, the prompt's included."""
    # The reply spells its tokens, so it is kept to those that a spelling identifies.
    bias = dict.fromkeys(LETTERS.values(), 100)
    body = {"echo": True, "logprobs": 0, "logit_bias": bias, **fields}
    response = server.post(COMPLETIONS, model=NAME, prompt=prompt, **body)
    assert response.is_success, response.text
    found = (choice["logprobs"] for choice in response.json()["choices"])
    return [
        (prompt + [LETTERS[x] for x in each["tokens"][len(prompt) :]], each["token_logprobs"])
        for each in found
    ]


def assert_as_transformers(model, answers):
    all_logits = plain_logits(model, [token_ids for token_ids, _ in answers])
    for (token_ids, logprobs), logits in zip(answers, all_logits, strict=True):
        expected = logits.log_softmax(dim=-1)[range(len(token_ids) - 1), token_ids[1:]]
        assert logprobs[1:] == pytest.approx(expected.tolist(), abs=TOLERANCE)


def test_concurrent_choices_have_transformers_logprobs(server, model):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        replies = list(pool.map(lambda x: ask(server, x, n=2, max_tokens=6, seed=1), PROMPTS))
    lengths = [[len(token_ids) for token_ids, _ in reply] for reply in replies]
    assert lengths == [[len(prompt) + 6] * 2 for prompt in PROMPTS]
    assert_as_transformers(model, [answer for reply in replies for answer in reply])


def test_a_stream_gives_the_same_text(server):
    fields = {"max_tokens": 8, "ignore_eos": True}
    assert server.streamed_text(PROMPTS[1], **fields) == server.text(PROMPTS[1], **fields)


def test_a_chat_keeps_to_its_schema(server):
    schema = closed_object(ok={"type": "boolean"})
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    [choice] = server.chat(response_format=wanted, max_tokens=100).choices
    assert json.loads(choice.message.content).keys() == {"ok"}


def test_a_client_that_leaves_does_not_disturb_the_next(server, model):
    body = {"prompt": PROMPTS[0], "n": 3, "max_tokens": 240, "ignore_eos": True, "stream": True}
    with server.send_and_wait(COMPLETIONS, **body) as connection:
        wait_for(lambda: b"data:" in connection.recv(4096))
    server.wait_until_idle()
    assert_as_transformers(model, ask(server, PROMPTS[1], max_tokens=4, seed=1))
