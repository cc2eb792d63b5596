"""A real `bedplate serve` process on loopback, and clients for it."""

import contextlib
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import httpx2
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from prometheus_client.parser import text_string_to_metric_families

from support import kernels

# Only a failing test ever waits this long.
PATIENCE_S = 180

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
NAME = "served"
HI = [{"role": "user", "content": "Hi"}]

# A shell starts a background job with SIGINT ignored, and pytest's children would inherit that.
_LAUNCHER = (
    "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    "runpy.run_module('bedplate', run_name='__main__')"
)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def refusal(response, status=400):
    """Return the error of a reply, which must have OpenAI's shape."""
    assert response.status_code == status, response.text
    error = strict_json(response.text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def events(response):
    lines = [line for line in response.text.split("\n\n") if line and not line.startswith(":")]
    *found, last = (line.removeprefix("data: ") for line in lines)
    assert last == "[DONE]"
    return [strict_json(each) for each in found]


def named_events(response):
    """Return the data of a stream whose events are each named for their type."""
    found = []
    for event in response.text.split("\n\n"):
        if event and not event.startswith(":"):
            name, data = event.split("\n")
            found.append(strict_json(data.removeprefix("data: ")))
            assert name == f"event: {found[-1]['type']}"
    return found


def json_call(name, /, **arguments):
    """Return a tool call as Qwen3 writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def xml_call(name, /, **arguments):
    """Return a tool call as Qwen3.5 writes it."""
    parameters = "".join(
        f"<parameter={key}>\n{it if isinstance(it, str) else json.dumps(it)}\n</parameter>\n"
        for key, it in arguments.items()
    )
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def tool(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def closed_object(**properties):
    """Return the schema of an object that has exactly these properties."""
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {**schema, "additionalProperties": False}


class Turn(NamedTuple):
    """What a chat's choice says. `calls` has each one's name and parsed arguments."""

    reasoning: str
    content: str
    calls: list
    finish_reason: str

    @classmethod
    def of(cls, choice):
        message, calls = choice.message, choice.message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls)
        reasoning = getattr(message, "reasoning", "")
        assert getattr(message, "reasoning_content", "") == reasoning
        found = [(call.function.name, _parsed(call.function.arguments)) for call in calls]
        return cls(reasoning, message.content or "", found, choice.finish_reason)


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


class Puppeteer:
    """A `bedplate` process that has the add-on of `puppet.py`."""

    def __init__(self, folder, *arguments, variables=None, most_files=None):
        self.folder = folder
        distribution = folder / "puppet-1.dist-info"
        distribution.mkdir(exist_ok=True)
        (distribution / "METADATA").write_text("Metadata-Version: 2.1\nName: puppet\nVersion: 1\n")
        (distribution / "entry_points.txt").write_text("[bedplate.plugins]\npuppet = server.puppet")
        environment = {k: v for k, v in os.environ.items() if not k.startswith("BEDPLATE_")}
        environment["PYTHONPATH"] = os.pathsep.join([str(folder), str(Path(__file__).parents[1])])
        environment["PUPPET_FOLDER"] = str(folder)
        self._seeds = itertools.count(900_000)
        launcher = _LAUNCHER
        if most_files:
            limit = f"resource.setrlimit(resource.RLIMIT_NOFILE, ({most_files}, {most_files}))"
            launcher = f"import resource; {limit}; {launcher}"
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-c", launcher, *map(str, arguments)],
                env=environment | kernels.VARIABLES | (variables or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def script(self, text):
        """Return the seed with which a request gets this answer."""
        seed = next(self._seeds)
        (self.folder / f"script-{seed}").write_text(text, encoding="utf-8")
        return seed

    def dialogue(self, *replies):
        """Return a key. A prompt that has it N times gets the Nth reply, or else the last.

        So a loop goes on if the question has the key, and each tool's result has it too.
        """
        key = f"cue{next(self._seeds)}"
        (self.folder / "dialogues").mkdir(exist_ok=True)
        (self.folder / "dialogues" / key).write_text(json.dumps(replies))
        return key

    def prompts(self, key):
        """Return the text of each prompt that has had this dialogue's key."""
        lines = (self.folder / "dialogues" / f"{key}.prompts").read_text().splitlines()
        return [json.loads(line) for line in lines]

    @contextlib.contextmanager
    def holding_steps(self):
        """Yield a function that waits until a step is being held."""
        (self.folder / "held").unlink(missing_ok=True)
        (self.folder / "hold").touch()
        try:
            yield lambda: wait_for((self.folder / "held").exists)
        finally:
            (self.folder / "hold").unlink()

    def resident_bytes(self):
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")

    def finish(self):
        return self.process.wait(PATIENCE_S)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()


class Server(Puppeteer):
    def __init__(self, folder, model, *flags, key=None, waits=True, **keywords):
        """Without a `model`, the flags name the models. Unless it `waits`, they may be loading."""
        named = () if model is None else (model, "--served-model-name", NAME)
        super().__init__(folder, "serve", *named, "--port", 0, *flags, **keywords)
        self._key, self._announcement = key, "Serving .* at" if waits else "Listening on"

    def __enter__(self):
        def announced():
            assert self.process.poll() is None, self.log
            return re.search(self._announcement + r" (https?://127\.0\.0\.1:(\d+))\n", self.log)

        try:
            self.url, port = wait_for(announced).groups()
        except BaseException:
            super().__exit__()
            raise
        self.port = int(port)
        self.http = httpx2.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=PATIENCE_S,
            trust_env=False,
        )
        self.client = self.new_client(self._key or "unused")
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.client.close()
        super().__exit__()

    def new_client(self, key):
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key,
            max_retries=0,
            timeout=PATIENCE_S,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def complete(self, prompt, **fields):
        """Return the reply, held to the client's own type. vLLM's fields go in the same way."""
        reply = self.client.completions.create(
            model=NAME, prompt=prompt, extra_body={"temperature": 0, **fields}
        )
        return _validated(reply)

    def text(self, prompt, **fields):
        return self.complete(prompt, **fields).choices[0].text

    def streamed(self, prompt, **fields):
        return list(
            self.client.completions.create(
                model=NAME, prompt=prompt, stream=True, extra_body={"temperature": 0, **fields}
            )
        )

    def streamed_text(self, prompt, **fields):
        return "".join(chunk.choices[0].text for chunk in self.streamed(prompt, **fields))

    def chat(self, messages=HI, **fields):
        reply = self.client.chat.completions.create(
            model=NAME, messages=messages, extra_body={"temperature": 0, **fields}
        )
        return _validated(reply)

    def streamed_chat(self, messages=HI, **fields):
        chunks = self.client.chat.completions.create(
            model=NAME, messages=messages, stream=True, extra_body={"temperature": 0, **fields}
        )
        return [_validated(chunk) for chunk in chunks]

    def turns(self, messages=HI, **fields):
        """Return the `Turn` of each choice, which streaming must not change."""
        plain = [Turn.of(choice) for choice in self.chat(messages, **fields).choices]
        state = ChatCompletionStreamState()
        for chunk in self.streamed_chat(messages, **fields):
            state.handle_chunk(chunk)
        assert [Turn.of(choice) for choice in state.current_completion_snapshot.choices] == plain
        return plain

    def turn(self, script, messages=HI, **fields):
        """Return the one `Turn` of a model that says `script`, as far as any grammar lets it."""
        (turn,) = self.turns(messages, seed=self.script(script), **fields)
        return turn

    def prompt(self, messages=HI, **fields):
        """Return the text of a chat's prompt."""
        tokenized = self.post("/tokenize", messages=messages, **fields)
        assert tokenized.is_success, tokenized.text
        return self.post("/detokenize", tokens=tokenized.json()["tokens"]).json()["prompt"]

    def refuse(self, path, status=400, **body):
        """Return the error, which must be the same streamed or not."""
        plain, streamed = (
            refusal(self.post(path, **body, stream=s), status) for s in (False, True)
        )
        assert plain == streamed
        return plain

    def connect(self, data=b""):
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE_S)
        connection.sendall(data)
        return connection

    def send_and_wait(self, path, **body):
        """Return a connection that has sent a request, and reads nothing."""
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        return self.connect(head.encode() + data)

    def states(self):
        return {card["id"]: card["state"] for card in self.http.get("/v1/models").json()["data"]}

    def metrics(self, **labels):
        found = {}
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in (x for x in family.samples if labels.items() <= x.labels.items()):
                name = sample.name.removeprefix("bedplate:")
                found[name] = found.get(name, 0) + sample.value
        return found

    def wait_until_idle(self):
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        wait_for(lambda: not any(map(self.metrics().get, gauges)))


def _validated(reply):
    """The client builds its objects without checking them."""
    return type(reply).model_validate(reply.to_dict(warnings=False), strict=True)
