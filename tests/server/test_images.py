import base64
import random

import anthropic
import pytest
from PIL import Image

from bedplate import Engine, SamplingParams
from server.conftest import FLAGS
from server.serving import CHAT, NAME, Server, refusal
from support.seeing import as_file, asking, make_seeing_checkpoint, noise
from support.simulated import bedplate

# Its text is longer than any other text may be.
FILE = as_file(Image.frombytes("RGB", (900, 700), random.Random(0).randbytes(1_890_000)))
DATA = base64.b64encode(FILE).decode()
URL = f"data:image/png;base64,{DATA}"
GREEDY = {"model": NAME, "temperature": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_seeing_checkpoint(tmp_path_factory.mktemp("seeing"), "idefics3")


@pytest.fixture(scope="module")
def answer(model):
    with Engine(model) as engine:
        chats = [asking(image, "Why?") for image in (FILE, noise(0, 900, 700))]
        ours, other = engine.chat(chats, SamplingParams(max_tokens=12, temperature=0))
    assert ours.text != other.text
    return ours.text


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), model, *FLAGS, "--enable-admin") as server:
        yield server
        assert "Traceback" not in server.log


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_each_api_takes_its_own_form_of_image(server, answer):
    why = {"type": "text", "text": "Why?"}
    image = {"type": "image_url", "image_url": {"url": URL, "detail": "auto"}}
    chat = server.client.chat.completions.create(messages=user(image, why), max_tokens=12, **GREEDY)
    assert chat.choices[0].message.content == answer
    assert server.http.post("/reset_encoder_cache").status_code == 200

    image = {"type": "input_image", "image_url": URL, "detail": "auto"}
    asked = user(image, why | {"type": "input_text"})
    response = server.client.responses.create(input=asked, max_output_tokens=12, **GREEDY)
    assert response.output_text == answer
    later = {"input": "So?", "previous_response_id": response.id, "max_output_tokens": 1}
    usage = server.client.responses.create(**later, **GREEDY).usage
    assert usage.input_tokens > response.usage.input_tokens

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}
    with anthropic.Anthropic(base_url=server.url, api_key="unused") as client:
        message = client.messages.create(
            messages=user(image, why), max_tokens=12, model=NAME, extra_body={"temperature": 0}
        )
    assert message.content[0].text == answer


def test_truncation_drops_the_oldest_of_too_many_images(server):
    url = f"data:image/png;base64,{base64.b64encode(as_file(noise(0, 32, 8))).decode()}"
    turn = [*user({"type": "input_image", "image_url": url}), {"role": "assistant", "content": "A"}]
    body = {"input": (turn * 17)[:-1], "max_output_tokens": 1}
    assert "max_images" in server.http.post("/v1/responses", json=body).text
    assert server.http.post("/v1/responses", json=body | {"truncation": "auto"}).status_code == 200


def test_no_address_or_path_is_opened(server):
    url = f"{server.url}/health"
    for part in (
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "image_url", "image_url": __file__},
        {"type": "image", "image": __file__},
    ):
        assert "opened" in refusal(server.http.post(CHAT, json={"messages": user(part)}))["message"]
    body = {"input": user({"type": "input_image", "image_url": url})}
    assert "never fetched" in server.http.post("/v1/responses", json=body).text
    body = {"messages": user({"type": "image", "source": {"type": "url", "url": url}})}
    assert (
        "never fetched"
        in server.http.post("/v1/messages", json=body | GREEDY | {"max_tokens": 1}).text
    )


def test_run_shows_the_model_a_file(model, answer, tmp_path):
    (tmp_path / "a.png").write_bytes(FILE)
    command = "run", model, "Why?", "--max-tokens", 12, "--temperature", 0, "--image"
    assert bedplate(*command, tmp_path / "a.png").stdout == answer + "\n"
    assert "Cannot read" in bedplate(*command, tmp_path / "b.png").stderr
