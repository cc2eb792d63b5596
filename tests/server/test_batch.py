import codecs
import json
import os
import resource
import shutil
import sys
from pathlib import Path

import pytest
from loguru import logger
from openai.types import Completion
from openai.types.chat import ChatCompletion

from bedplate import Engine, SamplingParams
from bedplate.cli.app import execute
from server.serving import CHAT, COMPLETIONS, HI, Puppeteer, strict_json, wait_for

FLAGS = ["--kv-cache-memory-bytes", "2MiB", "--max-model-len", "256", "--seed", "1"]
VERSION_1 = Path(__file__).with_name("version-1")


def as_lines(*requests):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in requests).encode()


def prompts(count, **fields):
    return as_lines(*({"prompt": f"line {n}", "max_tokens": 3, **fields} for n in range(count)))


def answers(records):
    return [record["response"] and record["response"]["body"]["choices"] for record in records]


class Batch:
    def __init__(self, model, folder, capsys):
        self.model = model
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self._capsys = capsys

    def arguments(self, *flags):
        paths = ["-i", str(self.input), "-o", str(self.output)]
        return ["batch", str(self.model), *paths, *FLAGS, *flags]

    def run(self, content, *flags):
        self.input.write_bytes(content)
        status = execute(self.arguments(*flags))
        self.stderr = self._capsys.readouterr().err
        return status

    def records(self):
        return [strict_json(line) for line in self.output.read_bytes().splitlines()]


@pytest.fixture
def batch(tiny_model, tmp_path, capsys):
    yield Batch(tiny_model, tmp_path, capsys)
    logger.disable("bedplate")
    logger.configure(handlers=[{"sink": sys.__stderr__}])


def test_both_forms_of_line_give_what_python_gives(batch, tiny_model):
    body = {"model": "mine", "max_tokens": 5, "seed": 3}
    content = as_lines(
        {"custom_id": "a", "method": "POST", "url": CHAT, "body": {**body, "messages": HI}},
        {"custom_id": "b", "method": "POST", "url": COMPLETIONS, "body": {**body, "prompt": "né"}},
        {"id": 7, "messages": HI, "seed": 3},
        {"prompt": "né", "seed": 3},
    )
    assert batch.run(content, "--max-tokens", "5", "--served-model-name", "mine") == 0
    assert [record["custom_id"] for record in batch.records()] == ["a", "b", 7, None]
    bodies = [record["response"]["body"] for record in batch.records()]
    params = SamplingParams(max_tokens=5, seed=3)
    with Engine(tiny_model, kv_cache_memory_bytes="8MiB") as engine:
        (chat,), (plain,) = engine.chat(HI, params), engine.generate("né", params)
    for body in bodies[::2]:
        assert ChatCompletion.model_validate(body).choices[0].message.content == chat.text
    for body in bodies[1::2]:
        assert Completion.model_validate(body).choices[0].text == plain.text


def test_a_mixed_file(batch):
    content = b"".join(
        [
            prompts(1),
            as_lines({"custom_id": "long", "prompt": "word " * 500}),
            b'{"prompt": "broken\n \n',
            b'{"prompt": "caf\xe9"}\n',
            as_lines({"prompt": "a" * (16 << 20)}, [1], {"prompt": "a", "stream": True}),
            as_lines({"url": "/v1/images", "body": {}}, {"prompt": "🦉\u2028", "max_tokens": 1}),
        ]
    )
    assert batch.run(content) == 1
    first, *bad, last = batch.records()
    assert (first["line"], first["error"], last["line"], last["error"]) == (1, None, 10, None)
    reasons = {2: "256", 3: "JSON", 5: "UTF-8", 6: "16 MiB", 7: "object", 8: "stream", 9: "url"}
    for record, (line, reason) in zip(bad, reasons.items(), strict=True):
        assert (record["line"], record["response"]) == (line, None)
        assert record["error"]["message"].startswith(f"Line {line}: ")
        assert reason in record["error"]["message"]
    assert bad[0]["custom_id"] == "long"
    assert "Line 3" in batch.stderr


@pytest.mark.parametrize(
    "save",
    [
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: b"\n" + data.replace(b"\n", b"\n \t\n"),
        lambda data: data.rstrip(),
    ],
    ids=["mark", "crlf", "cr", "blank lines", "no final newline"],
)
def test_files_as_people_save_them(batch, save):
    assert batch.run(prompts(3)) == 0
    clean = answers(batch.records())
    assert batch.run(save(prompts(3)), "--overwrite") == 0
    assert answers(batch.records()) == clean


def test_utf_16_is_named_as_the_cause(batch):
    assert batch.run(prompts(3).decode().encode("utf-16")) == 1
    assert "UTF-8" in batch.stderr


def test_records_keep_the_inputs_order_and_equal_lines_differ(batch):
    lengths = [200, 1, 50, 2] * 5
    content = as_lines(*({"prompt": "a", "max_tokens": n, "ignore_eos": True} for n in lengths))
    assert batch.run(content, "--max-num-seqs", "2") == 0
    usages = [record["response"]["body"]["usage"] for record in batch.records()]
    assert [usage["completion_tokens"] for usage in usages] == lengths
    assert len({choices[0]["text"] for choices in answers(batch.records())[::4]}) == 5


def test_nothing_is_overwritten_unasked(batch, tmp_path):
    batch.output.write_text("precious")
    for flags, reason in [((), "--overwrite"), (("--resume",), "not a record")]:
        assert (batch.run(prompts(1), *flags), reason in batch.stderr) == (1, True)
    batch.model = tmp_path / "missing"
    assert batch.run(prompts(1), "--overwrite") == 1
    assert batch.output.read_text() == "precious"
    batch.output = batch.input
    assert (batch.run(prompts(1), "--overwrite"), batch.input.read_bytes()) == (1, prompts(1))


def test_a_start_that_fails_leaves_no_output(batch, tmp_path):
    batch.model = tmp_path / "missing"
    assert (batch.run(prompts(1)), batch.output.exists()) == (1, False)


def test_resuming_from_any_cut_loses_and_repeats_nothing(batch):
    content = prompts(2) + b"oops\n" + prompts(2)
    assert batch.run(content) == 1
    whole, expected = batch.output.read_bytes(), answers(batch.records())
    end = whole.index(b"\n") + 1
    for size in (0, 4, end - 1, end, end + 1, len(whole) - 9, len(whole)):
        batch.output.write_bytes(whole[:size])
        assert batch.run(content, "--resume") == 1
        assert answers(batch.records()) == expected
        assert batch.output.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, size) + 1])


def test_resuming_refuses_another_input_model_or_version(batch, llama):
    batch.run(prompts(2))
    before = batch.output.read_bytes()
    for content, reason in [(prompts(2, n=2), "line 1 of the input"), (prompts(1), "beyond")]:
        assert (batch.run(content, "--resume"), reason in batch.stderr) == (1, True)
    batch.model = llama
    assert (batch.run(prompts(3), "--resume"), "made by the model" in batch.stderr) == (1, True)
    assert batch.output.read_bytes() == before
    batch.output.write_bytes(before.replace(b'{"version":1', b'{"version":2'))
    assert (batch.run(prompts(3), "--resume"), "newer Bedplate" in batch.stderr) == (1, True)


def test_an_output_of_version_1_resumes(batch):
    batch.model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    shutil.copy(VERSION_1 / "output.jsonl", batch.output)
    stored = batch.records()
    content = (VERSION_1 / "input.jsonl").read_bytes() + prompts(1)
    assert batch.run(content, "--resume", "--kv-cache-memory-bytes", "16MiB") == 1
    *kept, added = batch.records()
    assert (kept, added["error"]) == (stored, None)


def test_a_kill_and_a_full_disk_in_mid_run(batch, tmp_path):
    content = prompts(600)
    assert batch.run(content) == 0
    expected = answers(batch.records())
    batch.output.unlink()

    arguments = batch.arguments("--max-num-seqs", "1", "--resume")
    with Puppeteer(tmp_path, *arguments) as child:
        wait_for(lambda: batch.output.exists() and batch.output.stat().st_size)
        with child.holding_steps() as wait_for_step:
            wait_for_step()
            assert (batch.run(content, "--resume"), "Another batch" in batch.stderr) == (1, True)
            child.process.kill()
            child.finish()
    with Puppeteer(tmp_path, *arguments) as child:
        room = batch.output.stat().st_size + 20_000
        resource.prlimit(child.process.pid, resource.RLIMIT_FSIZE, (room, room))
        assert (child.finish(), "--resume" in child.log) == (1, True)
    assert 0 < len(batch.records()) < 600
    assert batch.run(content, "--resume") == 0
    assert answers(batch.records()) == expected


def test_a_pipes_lines_are_answered_as_they_come(batch, tmp_path):
    os.mkfifo(batch.input)
    with Puppeteer(tmp_path, *batch.arguments()) as child:
        with batch.input.open("wb", buffering=0) as pipe:
            pipe.write(prompts(1))
            wait_for(lambda: batch.output.exists() and batch.output.stat().st_size)
            pipe.write(prompts(1))
        assert (child.finish(), len(batch.records())) == (0, 2)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(batch, tmp_path):
    def peak_mib(count):
        batch.input.write_bytes(prompts(count, max_tokens=1, user="x" * 50_000))
        with Puppeteer(tmp_path, *batch.arguments("--overwrite", "--max-num-seqs", "16")) as child:
            _, status, usage = os.wait4(child.process.pid, 0)
        assert (status, len(batch.records())) == (0, count)
        return usage.ru_maxrss >> 10

    # The larger file has 100 MB more.
    assert peak_mib(2200) - peak_mib(200) < 20
