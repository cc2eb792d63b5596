import json
import shutil

import pytest

from bedplate import Engine, SamplingParams
from bedplate.builtin.commands.workloads import time_requests
from bedplate.plugin import Manifest, hookimpl
from support.reference_device import ReferenceDevice

SHIPPED = {"temperature": 0.6, "top_k": 1, "repetition_penalty": 0.2}


@pytest.fixture(scope="module")
def shipping(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("shipping") / "model")
    (folder / "generation_config.json").write_text(json.dumps(SHIPPED))
    return folder


def answer(library, **params):
    return library.generate("Hi", SamplingParams(max_tokens=12, ignore_eos=True, **params))[0]


def test_plan_shows_them(bedplate, shipping):
    arguments = ("plan", shipping, "--device", "puppet")
    assert "temperature=0.6, top_k=1, repetition_penalty=0.2" in bedplate(*arguments).stdout
    assert bedplate(*arguments, "--json").json()["sampling_defaults"] == SHIPPED


def test_a_flag_wins_over_them(bedplate, shipping, library):
    run = ("run", shipping, "Hi", "--device", "host", "--raw", "--json", "--ignore-eos")
    assert bedplate(*run, "--max-tokens", 12).json()["text"] == answer(library, **SHIPPED).text
    flagged = bedplate(*run, "--max-tokens", 12, "--repetition-penalty", 1).json()["text"]
    assert flagged == answer(library, top_k=1).text != answer(library, **SHIPPED).text


def test_a_line_of_a_batch_wins_over_them(bedplate, shipping, library, tmp_path):
    body = {"prompt": "Hi", "max_tokens": 12, "ignore_eos": True}
    lines = [
        json.dumps({"custom_id": str(n), "method": "POST", "url": "/v1/completions", "body": each})
        for n, each in enumerate([body, body | {"repetition_penalty": 1}])
    ]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(lines))
    assert bedplate("batch", shipping, "--device", "host", "-i", source, "-o", output).status == 0
    records = map(json.loads, output.read_bytes().splitlines())
    assert [record["response"]["body"]["choices"][0]["text"] for record in records] == [
        answer(library, **SHIPPED).text,
        answer(library, top_k=1).text,
    ]


def test_what_bench_times_ignores_them(shipping):
    seen = []

    class Listener:
        manifest = Manifest(contract=1, name="listener")

        @hookimpl
        def bedplate_logits_processor(self, params):
            seen.append((params.temperature, params.repetition_penalty))

    with Engine(shipping, plugins=[ReferenceDevice(), Listener()]) as engine:
        time_requests(engine, [[5]], 2)
    assert seen == [(0, 1)]
