import re
from pathlib import Path

import pytest

from bedplate import SamplingParams
from bedplate.cli.flags import SAMPLING_FLAGS
from bedplate.plugin import Settings

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def echo(bedplate, install):
    install("echoes", commands={"echo": "commands:echo"})
    return lambda *arguments: bedplate("echo", *arguments)


@pytest.fixture
def plan(bedplate, tiny):
    return lambda *arguments: bedplate("plan", tiny, "--json", *arguments)


def flag(name):
    return "--" + name.replace("_", "-")


@pytest.mark.parametrize("command", ["run", "chat", "plan"])
def test_every_setting_is_a_flag(bedplate, command):
    offered = re.findall(r"^  (--[\w-]+)", bedplate(command, "--help").stdout, re.MULTILINE)
    assert set(map(flag, Settings.model_fields)) <= set(offered)


def test_only_typed_flags_are_passed_on(echo):
    assert echo().json() == {"settings": {}, "options": {}}
    typed = "--block-size 16 --enforce-eager --no-simulate --runner a,b --runner c"
    assert echo(*typed.split(), "-o", "a.b=c=d", "--option", "a.e=").json() == {
        "settings": {
            "block_size": "16",
            "enforce_eager": True,
            "simulate": False,
            "runner": "a,b,c",
        },
        "options": {"a.b": "c=d", "a.e": ""},
    }


def test_a_flag_beats_a_variable_which_beats_the_default(plan, monkeypatch):
    variables = {"DEVICE": "host", "MAX_NUM_SEQS": "3", "BLOCK_SIZE": "4", "ENFORCE_EAGER": "1"}
    for name, value in variables.items():
        monkeypatch.setenv(f"BEDPLATE_{name}", value)
    typed = "--block-size", 16, "--no-enforce-eager", "--kv-cache-memory-bytes", "1MiB"
    settings = plan(*typed).json()["settings"]
    assert (settings["device"], settings["max_num_seqs"]) == ("host", 3)
    assert (settings["block_size"], settings["enforce_eager"]) == (16, False)
    assert settings["kv_cache_memory_bytes"] == 1 << 20


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--device hots", "Did you mean 'host'?"),
        ("--device host --max-model-len 0", "max_model_len='0'"),
        ("--device puppet -o puppet.sya=x", "Did you mean 'puppet.say'?"),
        ("--device puppet -o pupet.say=x", "Did you mean 'puppet'?"),
        ("--device puppet -o puppet.say", "plugin.option=value"),
        ("--device puppet -o say=x", "plugin.option"),
    ],
)
def test_a_mistake_is_explained(plan, arguments, complaint):
    result = plan(*arguments.split())
    assert result.status == 1
    assert complaint in result.stderr


def test_an_unknown_flag_suggests_the_nearest(plan):
    result = plan("--max_model_len", 8)
    assert result.status == 2
    assert "--max-model-len" in result.stderr


def test_each_sampling_flag_is_a_documented_sampling_parameter():
    manual = (DOCS / "cli.md").read_text()
    for each in SAMPLING_FLAGS.flags:
        assert each.name in SamplingParams.model_fields
        assert f"`{flag(each.name)}" in manual


def test_the_manual_lists_every_setting_with_its_default():
    table = (
        (DOCS / "settings.md").read_text().partition("## Every setting")[2].partition("\n## ")[0]
    )
    listed = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", table, re.MULTILINE))
    assert listed == {
        name: "unset" if field.default in (None, ()) else f"`{field.default}`"
        for name, field in Settings.model_fields.items()
    }
