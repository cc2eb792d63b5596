import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from server.serving import CHAT, COMPLETIONS, HI, events, refusal

CLIENTS = 64


def good_requests():
    draws = random.Random(0)
    stem = [draws.randrange(3, 300) for _ in range(80)]
    for number in range(24):
        prompt = stem[: draws.randrange(80)] + [draws.randrange(3, 300) for _ in range(5)]
        body = {"prompt": prompt, "max_tokens": draws.randint(1, 40), "seed": number}
        yield body | ({"guided_regex": "[a-z ]{9,30}"} if number % 6 == 0 else {})


@pytest.mark.slow
def test_64_clients_good_bad_and_gone(start_server, tiny_model):
    # The cache is small enough to fill at once, so that its pages are not taken for growth.
    flags = ("--kv-cache-memory-bytes", "2MiB", "--max-model-len", 1024, "-o", "cpu.threads=1")
    server = start_server(tiny_model, *flags)
    good = list(good_requests())
    alone = [server.post(COMPLETIONS, **body).json()["choices"][0]["text"] for body in good]

    def client(number):
        draws = random.Random(number)
        for _ in range(6):
            which, is_streamed, kind = draws.randrange(24), draws.random() < 0.5, draws.random()
            body = {**good[which], "stream": is_streamed}
            if kind < 0.2:
                mistake = draws.choice([{"prompt": [300]}, {"n": 0}, {"guided_regex": "("}])
                refusal(server.post(COMPLETIONS, **body | mistake))
            elif kind < 0.4:
                long = {"prompt": "Hi", "max_tokens": 900, "ignore_eos": True, "n": 2}
                with server.send_and_wait(COMPLETIONS, **long, stream=is_streamed) as connection:
                    connection.recv(100 if is_streamed else 0)
            else:
                reply = server.post(COMPLETIONS, **body)
                chunks = events(reply) if is_streamed else [reply.json()]
                assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == alone[which]

    resident = []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for wave in range(6):
            list(pool.map(client, range(wave * CLIENTS, (wave + 1) * CLIENTS)))
            server.wait_until_idle()
            resident.append(server.resident_bytes())
    print("Resident MiB after each wave:", [size >> 20 for size in resident])
    assert resident[-1] - resident[2] < 8 << 20
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(server):
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    operations = [found.ok() for found in schema.get_all_operations()]
    assert {COMPLETIONS, CHAT, "/tokenize", "/detokenize"} < {each.path for each in operations}
    # Most bodies are refused at their first field. One field in a good body gets further.
    good = {COMPLETIONS: {"prompt": "Hi"}, CHAT: {"messages": HI}}
    statuses = set()

    def send(case):
        statuses.add(case.call(timeout=60).status_code)
        assert max(statuses) < 500, case.as_curl_command()

    for operation in operations:
        modes = [
            operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode
        ]

        @seed(0)
        @settings(
            max_examples=40,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(st.one_of(modes) if operation.body else modes[0])
        def check(case):
            send(case)
            if case.path in good and isinstance(case.body, dict):
                for field, value in case.body.items():
                    case.body = {**good[case.path], "max_tokens": 2, field: value}
                    send(case)

        check()
    assert {200, 400} <= statuses
