import re

import pytest

from bedplate.builtin.commands.report import Section, print_report
from cli.samples.devices import HOSTILE, MIB


@pytest.fixture
def plan(bedplate, tiny):
    return lambda *arguments: bedplate("plan", tiny, "--device", "puppet", *arguments)


def test_the_report_has_every_part_within_80_columns(plan):
    lines = plan().stdout.splitlines()
    assert max(map(len, lines)) <= 80
    assert {" ".join(line.split()) for line in lines} >= {
        "Device puppet",
        "threads 3",
        "chip [bold]x[/red] :smile: \\x1b[2J",
        "block_size 16 -> 32, by puppet: the kernels work in 32s",
        "weights 16.0 MiB 25.0% " + "█" * 6 + "·" * 18,
        "activations 8.0 MiB 12.5% " + "█" * 3 + "·" * 21,
        "KV cache 32.0 MiB 50.0% " + "█" * 12 + "·" * 12,
        "not used 8.0 MiB 12.5% " + "█" * 3 + "·" * 21,
        "total 64.0 MiB",
        "limit 32.0 MiB, by puppet: the stage is small",
        "holds 65,504 tokens",
        "puppet 1.25 s rehearsed 4 scenes",
    }
    assert any(re.fullmatch(r"  load the weights +[\d.]+ s +\+0 B", line) for line in lines)


@pytest.mark.parametrize("row", [("none",), ("none", ""), ("none", "", "")])
def test_empty_columns_fold_no_word(capsys, row):
    print_report([Section("Adjusted settings", [row], "<<<")])
    assert capsys.readouterr().out == "Adjusted settings\n  none\n"


def test_json_has_the_same_in_numbers(plan):
    found = plan("--json", "--max-model-len", 100).json()
    assert (found["device"], found["max_model_len"]) == ("puppet", 100)
    assert found["facts"]["chip"] == HOSTILE
    assert found["settings"]["block_size"] == 32
    assert found["adjustments"] == [
        {
            "setting": "block_size",
            "previous": 16,
            "value": 32,
            "by": "puppet",
            "reason": "the kernels work in 32s",
        }
    ]
    assert (found["budget"]["total_bytes"], found["budget"]["cache_bytes"]) == (64 * MIB, 40 * MIB)
    assert found["budget"]["items"][0] == {"name": "weights", "size_bytes": 16 * MIB}
    assert found["limits"][0]["cache_bytes"] == found["cache"]["size_bytes"] == 32 * MIB
    assert found["warm_ups"] == [{"by": "puppet", "summary": "rehearsed 4 scenes", "seconds": 1.25}]
    assert "load the weights" in [phase["name"] for phase in found["phases"]]


@pytest.mark.usefixtures("simulated")
def test_a_simulated_plan_says_so_and_reports_no_speed(plan):
    report = plan().stdout
    assert "Device puppet (simulated)" in report
    assert not re.search(r"\d s\b", report)
    found = plan("--json").json()
    assert found["simulated"]
    assert {each["seconds"] for each in found["phases"] + found["warm_ups"]} == {None}


def test_it_shows_the_reply_format_that_the_template_selects(plan, tmp_path):
    assert plan("--json").json()["reply_format"]["name"] == "generic"
    file = tmp_path / "template.jinja"
    file.write_text("{{ messages }} <think> <tool_call> <arg_key>")
    assert re.search("reply format +glm, with reasoning", plan("--chat-template", file).stdout)


def test_built_in_plugins_are_listed_apart_from_installed_ones(plan):
    installed, built_in = re.search(
        r"  plugins(.*)  built in(.*?)\n\n", plan().stdout, re.S
    ).groups()
    assert "puppet 1.5" in installed
    assert "builtin-models" in built_in
    assert "builtin-models" not in installed
