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
from bedplate.cli import EngineFlags
from bedplate.cli.app import execute
from bedplate_server.batch.output import OutputFile
from server.serving import CHAT, COMPLETIONS, HI, Puppeteer, strict_json, wait_for

FLAGS = ["--kv-cache-memory-bytes", "2MiB", "--max-model-len", "256", "--seed", "1"]
VERSION_1 = Path(__file__).with_name("version-1")
VERSION_2 = Path(__file__).with_name("version-2")
# A checkpoint whose bytes never change, as the stored checksum needs.
FIXED_MODEL = Path(__file__).parents[1] / "lifecycle/version-1/bfloat16"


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


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_named_as_the_cause(batch, indent):
    assert batch.run(json.dumps([{"prompt": "a"}], indent=indent).encode()) == 1
    assert all("JSON Lines" in record["error"]["message"] for record in batch.records())


def test_a_whole_number_with_a_point_is_an_id(batch):
    assert batch.run(prompts(1, id=7.0)) == 0
    assert b'"custom_id":7,' in batch.output.read_bytes()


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
    assert (batch.run(prompts(3), "--resume"), "another model" in batch.stderr) == (1, True)
    assert batch.output.read_bytes() == before
    batch.output.write_bytes(before.replace(b'{"version":2', b'{"version":3'))
    assert (batch.run(prompts(3), "--resume"), "newer Bedplate" in batch.stderr) == (1, True)


def test_an_output_of_version_1_resumes(batch, tiny_model):
    batch.model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    shutil.copy(VERSION_1 / "output.jsonl", batch.output)
    stored = batch.records()
    content = (VERSION_1 / "input.jsonl").read_bytes() + prompts(1)
    flags = ("--resume", "--kv-cache-memory-bytes", "16MiB")
    template = str(tiny_model / "chat_template.jinja")
    assert batch.run(content, *flags, "--chat-template", template) == 1
    assert ("drop --chat-template" in batch.stderr, batch.records()) == (True, stored)
    assert batch.run(content, *flags) == 1
    *kept, added = batch.records()
    assert (kept, added["error"]) == (stored, None)
    assert "version 1" in batch.stderr
    batch.model = FIXED_MODEL
    assert (batch.run(content, "--resume"), "made by the model" in batch.stderr) == (1, True)


def test_an_output_of_version_2_resumes(batch):
    batch.model = FIXED_MODEL
    shutil.copy(VERSION_2 / "output.jsonl", batch.output)
    stored = batch.records()
    content = (VERSION_2 / "input.jsonl").read_bytes() + prompts(1)
    assert batch.run(content, "--resume", "--temperature", "0") == 1
    *kept, added = batch.records()
    assert (kept, added["error"]) == (stored, None)


def rewrite_unseen(path, change):
    """Keep the inode and the times."""
    status = path.stat()
    path.write_bytes(change(path.read_bytes()))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_resuming_goes_by_the_contents_of_the_models_files(batch, tiny_model, tmp_path):
    assert batch.run(prompts(1)) == 0
    before = batch.output.read_bytes()
    batch.model = shutil.copytree(tiny_model, tmp_path / "copy", copy_function=shutil.copyfile)
    changes = {
        "model.safetensors": lambda data: data[:-4] + bytes([data[-4] ^ 1]) + data[-3:],
        "chat_template.jinja": lambda data: b"Hello" + data,
        "generation_config.json": lambda data: data.replace(b"{", b'{"top_k": 2,', 1),
    }
    for name, change in changes.items():
        rewrite_unseen(batch.model / name, change)
        for content in (prompts(1), prompts(2)):
            assert (batch.run(content, "--resume"), "another model" in batch.stderr) == (1, True)
        assert batch.output.read_bytes() == before
        shutil.copyfile(tiny_model / name, batch.model / name)
    (batch.model / "notes.json").write_text("{}")
    assert (batch.run(prompts(2), "--resume"), len(batch.records())) == (0, 2)


def test_weights_that_are_replaced_during_the_start_are_noticed(batch, tmp_path, monkeypatch):
    def start_then_replace(*arguments):
        engine = start(*arguments)
        (batch.model / "model.safetensors").unlink()
        (batch.model / "model.safetensors").write_bytes(b"newer")
        return engine

    batch.model, start = shutil.copytree(batch.model, tmp_path / "copy"), EngineFlags.start
    monkeypatch.setattr(EngineFlags, "start", start_then_replace)
    assert (batch.run(prompts(1)), "changed while" in batch.stderr) == (1, True)


def test_resuming_refuses_settings_that_change_answers(batch):
    assert batch.run(prompts(1), "--top-k", "5") == 0
    for flags, reason in [
        ("", "--top-k 5, but this run has no --top-k"),
        ("--top-k 5 --stop x", "no --stop"),
        ("--top-k 5 --quantization int8", "no --quantization"),
        ("--top-k 5 --dtype float16", "--dtype 'float16'"),
    ]:
        assert batch.run(prompts(2), "--resume", *flags.split()) == 1
        assert reason in batch.stderr
    harmless = ["--top-k", "5", "--max-num-seqs", "3", "--max-model-len", "64", "--seed", "2"]
    assert (batch.run(prompts(2), "--resume", *harmless), len(batch.records())) == (0, 2)


def test_resuming_goes_by_the_text_of_a_given_chat_template(batch, tmp_path):
    first, moved = tmp_path / "first.jinja", tmp_path / "moved.jinja"
    first.write_text("{{ messages[0].content }}\n!")
    moved.write_bytes(codecs.BOM_UTF8 + b"{{ messages[0].content }}\r\n!")
    assert batch.run(prompts(1), "--chat-template", str(first)) == 0
    first.write_text("{{ messages[0].content }}\n?")
    for flags in ([], ["--chat-template", str(first)]):
        assert batch.run(prompts(2), "--resume", *flags) == 1
        assert "was made with --chat-template" in batch.stderr
    assert batch.run(prompts(2), "--resume", "--chat-template", str(moved)) == 0
    assert len(batch.records()) == 2


def test_it_takes_all_three_chat_apis(batch):
    question = {"messages": HI, "max_tokens": 4}
    bodies = {
        CHAT: question,
        "/v1/responses": {"input": "Hi", "max_output_tokens": 4},
        "/v1/messages": {**question, "model": "mine"},
    }
    good = [{"url": url, "body": body} for url, body in bodies.items()]
    bad = [{"url": url, "body": {**body, "colour": 1}} for url, body in bodies.items()]
    flags = ("--temperature", "0", "--served-model-name", "mine", "--thinking-token-budget", "9")
    assert batch.run(as_lines(*good, {"prompt": "Hi", "max_tokens": 1}, *bad), *flags) == 1
    chat, response, message, _ = (each["response"]["body"] for each in batch.records()[:4])
    text = chat["choices"][0]["message"]["content"]
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == text
    errors = [record["error"]["body"] for record in batch.records()[4:]]
    assert all("colour" in error["error"]["message"] for error in errors)
    assert [error.get("type") for error in errors] == [None, None, "error"]


def test_resuming_after_a_power_cut_loses_and_repeats_nothing(batch):
    assert batch.run(prompts(4)) == 0
    whole, expected = batch.output.read_bytes(), answers(batch.records())
    end, size = whole.index(b"\n") + 1, len(whole)
    tails = [(start, size) for start in (0, 4, end - 1, end, end + 50)]
    holes = [(0, 20), (0, size - 99), (end, end + 20), (end + 50, 2 * end + 50)]
    for start, stop in [*tails, *holes, (size, size + 4096)]:
        batch.output.write_bytes(whole[:start] + bytes(stop - start) + whole[stop:])
        assert batch.run(prompts(4), "--resume") == 0
        assert answers(batch.records()) == expected
        assert batch.output.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, start) + 1])


@pytest.mark.parametrize(
    "content", [b"\0\0\0\x18ftyp", b"\0\nnotes\n", b"\0\nnotes", "{}\n{}\n".encode("utf-16-le")]
)
def test_another_kind_of_file_with_nuls_is_not_taken_for_an_output(batch, content):
    batch.output.write_bytes(content)
    assert (batch.run(prompts(1), "--resume"), "not a record" in batch.stderr) == (1, True)
    assert batch.output.read_bytes() == content


def save_as_an_editor(path, content):
    path.with_suffix(".new").write_bytes(content)
    path.with_suffix(".new").replace(path)


def append(path, content):
    with path.open("ab") as file:
        file.write(content)


@pytest.fixture
def run_while(batch, monkeypatch):
    """Run a batch in which something happens once there are so many records."""

    def run(content, num_records, happen):
        def write_and_let_happen(output, outcome):
            write(output, outcome)
            if output.num_records == num_records:
                happen(batch.input)

        write = OutputFile.append
        with monkeypatch.context() as patch:
            patch.setattr(OutputFile, "append", write_and_let_happen)
            patch.setattr("bedplate_server.batch.input._BLOCK_BYTES", 1000)
            return batch.run(content, "--max-num-seqs", "1")

    return run


# More than any buffer holds.
LONG = prompts(12, user="x" * 2000, max_tokens=1)
EDITED = LONG.replace(b"line 11", b"LINE 11")


@pytest.mark.parametrize(
    ("num_records", "happen"),
    [
        (1, lambda path: path.write_bytes(b"")),
        (1, lambda path: path.write_bytes(LONG[:-100])),
        (1, lambda path: path.write_bytes(EDITED + LONG)),
        (1, lambda path: rewrite_unseen(path, lambda data: EDITED)),
        (1, lambda path: save_as_an_editor(path, EDITED)),
        (1, Path.unlink),
        (12, lambda path: rewrite_unseen(path, lambda data: EDITED)),
    ],
    ids=["emptied", "cut", "longer", "same size", "replaced", "deleted", "at the end"],
)
def test_an_input_that_changes_fails_the_run(batch, run_while, num_records, happen):
    assert run_while(LONG, num_records, happen) == 1
    assert f"The input {batch.input} changed" in batch.stderr
    assert batch.run(LONG, "--resume") == 0
    assert [record["line"] for record in batch.records()] == list(range(1, 13))


@pytest.mark.parametrize("happen", [Path.touch, lambda path: save_as_an_editor(path, LONG)])
def test_an_input_that_is_saved_unchanged_is_answered(batch, run_while, happen):
    assert (run_while(LONG, 1, happen), len(batch.records())) == (0, 12)


def test_what_is_appended_during_a_run_is_left_for_a_resume(batch, run_while):
    assert run_while(LONG, 1, lambda path: append(path, prompts(1)[:9])) == 1
    assert ("added at its end" in batch.stderr, len(batch.records())) == (True, 12)
    assert (batch.run(LONG + prompts(1), "--resume"), len(batch.records())) == (0, 13)


@pytest.mark.slow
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


@pytest.mark.parametrize("name", ["input", "output"])
def test_a_path_that_cannot_be_opened_is_shown_as_typed(batch, capsys, name):
    batch.input.write_bytes(prompts(1))
    path = batch.input.parent / "absent/file.jsonl"
    setattr(batch, name, path)
    assert execute(batch.arguments()) == 1
    assert f": '{path}'" in capsys.readouterr().err
