"""Mixed load on every route and model, with idle sleeps, disconnects and killed workers.

It fails if a request ends in neither an answer nor a clear error, or if the server grows.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from benchmarks.serving.retrieval import MODELS, passage, sending
from benchmarks.serving.servers import Running, serving
from benchmarks.serving.several import memory_mib

_IDLE_S, _BUSY_S, _CLIENTS = 4, 50, 6
_CYCLES_FOR_A_KILL = 4
_MOST_GROWTH = 0.02
_CONFIG = {
    "idle_sleep": _IDLE_S,
    "max_restarts": 1000,
    "models": [
        *({"model": model, "names": name} for name, model in MODELS.items()),
        {"model": MODELS["chat"], "names": "worker", "lazy": True, "settings": {"executor": "mp"}},
    ],
}


class Size(NamedTuple):
    """The server's process, while every model sleeps."""

    resident_mib: float
    descriptors: int
    threads: int


def _choose(random: Random) -> tuple[str, dict[str, Any] | None, int]:
    """Return a path, a body, and the status that it should get."""
    text, texts = passage(random, random.choice([5, 40])), [passage(random, 30) for _ in range(4)]
    messages = [{"role": "user", "content": text}]
    common = {"model": random.choice(["chat", "worker"]), "stream": random.random() < 0.5}
    common |= {"priority": random.randrange(3)}
    short, choices = {**common, "max_tokens": 12}, {"guided_choice": ["yes", "no"]}
    requests: list[tuple[str, dict[str, Any] | None, int]] = [
        ("/v1/completions", {**short, "prompt": text, "n": 2, "logprobs": 2}, 200),
        ("/v1/chat/completions", {**short, "messages": messages}, 200),
        ("/v1/chat/completions", {**short, "messages": messages, **choices}, 200),
        ("/v1/messages", {**short, "messages": messages}, 200),
        ("/v1/messages/count_tokens", {"model": "chat", "messages": messages}, 200),
        (
            "/v1/responses",
            {**common, "input": text, "max_output_tokens": 12, "store": False},
            200,
        ),
        ("/v1/responses", {"model": "chat", "input": text, "max_output_tokens": 4}, 200),
        ("/v1/responses/input_tokens", {"model": "chat", "input": text}, 200),
        ("/v1/embeddings", {"input": texts}, 200),
        (
            random.choice(["/v1/rerank", "/v2/rerank", "/rerank"]),
            {"query": text, "documents": texts},
            200,
        ),
        ("/score", {"text_1": text, "text_2": texts}, 200),
        ("/classify", {"input": texts}, 200),
        ("/tokenize", {"model": "embedder", "prompt": text}, 200),
        ("/detokenize", {"model": "chat", "tokens": [5, 600]}, 200),
        (random.choice(["/v1/models", "/metrics", "/health", "/livez", "/readyz"]), None, 200),
        ("/v1/embeddings", {"model": "chat", "input": text}, 400),
        ("/v1/completions", {"model": "nobody", "prompt": text}, 404),
    ]
    return random.choice(requests)


def _send_one(port: int, random: Random) -> str:
    """Send a request, and return how it ended. Anything in capitals is a fault."""
    path, body, expected = _choose(random)
    is_streamed = bool(body and body.get("stream"))
    with sending(port, path, body) as response:
        if is_streamed and response.status == 200 and random.random() < 0.25:
            response.readline()
            return "disconnected"
        text = response.read().decode()
    if body and body.get("model") == "worker" and "was ended by signal 9" in text:
        return "told of the killed worker"
    if response.status != expected or (expected == 200 and re.search(r'"error":\{', text)):
        return f"UNEXPECTED {response.status} from {path}: {text[-300:]}"
    if expected != 200:
        return "refused, as it should be" if json.loads(text)["error"]["message"] else "MUTE"
    if is_streamed and not re.search(r"\[DONE]|message_stop|response\.(in)?complete", text):
        return f"CUT SHORT on {path}"
    if body and path == "/v1/responses" and "store" not in body:
        for method in ("GET", "DELETE"):
            with sending(port, f"{path}/{json.loads(text)['id']}", method=method) as stored:
                if stored.status != 200:
                    return f"LOST a response, on {method}"
    return "answered"


def _keep_sending(port: int, seed: str, until: float) -> Counter[str]:
    endings, random = Counter[str](), Random(seed)
    while time.monotonic() < until:
        try:
            endings[_send_one(port, random)] += 1
        except Exception as error:
            endings[f"BROKEN by {error!r}"] += 1
    return endings


def _kill_worker(server: Running) -> int:
    threads = Path(f"/proc/{server.pid}/task").glob("*/children")
    workers = [int(pid) for each in threads for pid in each.read_text().split()]
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
    return len(workers)


def _size_asleep(server: Running) -> Size:
    for _ in range(120):
        time.sleep(1)
        with sending(server.port, "/v1/models") as response:
            if all(card["state"] == "asleep" for card in json.load(response)["data"]):
                break
    else:
        raise SystemExit("The models did not all go to sleep.")
    time.sleep(2)
    counts = (len(list(Path(f"/proc/{server.pid}/{name}").iterdir())) for name in ("fd", "task"))
    return Size(round(memory_mib(server.pid)[0], 1), *counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    end = time.monotonic() + 60 * parser.parse_args().minutes
    endings, sizes, num_kills = Counter[str](), list[Size](), 0
    with TemporaryDirectory() as folder, ThreadPoolExecutor(_CLIENTS) as clients:
        (config := Path(folder, "server.yaml")).write_text(json.dumps(_CONFIG))
        with serving([sys.executable, "-m", "bedplate", "serve", "--config", config]) as server:
            while time.monotonic() < end or len(sizes) < 4:
                until, cycle = time.monotonic() + _BUSY_S, len(sizes)
                seeds = (f"{cycle} {client}" for client in range(_CLIENTS))
                sent = [clients.submit(_keep_sending, server.port, seed, until) for seed in seeds]
                if cycle % _CYCLES_FOR_A_KILL == 1:
                    time.sleep(_BUSY_S / 2)
                    num_kills += _kill_worker(server)
                endings += sum((each.result() for each in sent), Counter())
                sizes.append(_size_asleep(server))
                print(f"Cycle {cycle}: {endings.total()} requests, {sizes[-1]}", flush=True)
    print(f"Killed {num_kills} workers.", *(f"{n} {how}" for how, n in endings.items()), sep="\n")
    # Caches and pools of threads fill during the first quarter.
    quarter = len(sizes) // 4
    early, late = sizes[quarter : 2 * quarter], sizes[-quarter:]
    before, after = (Size(*map(median, zip(*each, strict=True))) for each in (early, late))
    print(f"Second quarter: {before}\nLast quarter: {after}")
    has_grown = after.resident_mib > before.resident_mib * (1 + _MOST_GROWTH)
    if has_grown or after.descriptors > before.descriptors or any(x[0].isupper() for x in endings):
        raise SystemExit("The soak failed.")


if __name__ == "__main__":
    main()
