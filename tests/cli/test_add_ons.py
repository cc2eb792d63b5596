import sys

import pytest

from bedplate import __version__


@pytest.fixture(autouse=True)
def _add_ons(install):
    commands = {name: f"commands:{name}" for name in ("count", "complete", "clash", "refuse")}
    install("extras", commands=commands)
    broken = {
        "wreck": "unimportable",
        "number": "commands:NOT_A_FUNCTION",
        "misdeclared": "commands:misdeclared",
    }
    install("wreckage", commands=broken)


def test_help_lists_commands_without_importing_them(bedplate, monkeypatch):
    monkeypatch.delitem(sys.modules, "cli.samples.commands", raising=False)
    result = bedplate("--help")
    lines = {" ".join(line.split()) for line in result.stdout.splitlines()}
    assert lines >= {"run Answer one prompt.", "count Added by extras.", "wreck Added by wreckage."}
    assert (result.status, result.stderr) == (0, "")
    assert "cli.samples.commands" not in sys.modules


def test_version(bedplate):
    assert bedplate("--version").stdout == f"bedplate {__version__}\n"


@pytest.mark.parametrize(("typed", "meant"), [("rnu", "run"), ("cuont", "count")])
def test_an_unknown_command_suggests_the_nearest(bedplate, typed, meant):
    result = bedplate(typed)
    assert result.status == 2
    assert f"Did you mean {meant!r}" in result.stderr


def test_an_add_on_gets_the_engine_flags_and_the_progress(bedplate, tiny):
    flags = "--device", "host", "--max-model-len", 50
    result = bedplate("count", tiny, "xyz", *flags, terminal=["stderr"])
    assert result.stdout == "3 of 50\n"
    assert "Loading weights" in result.stderr
    assert "Count the tokens in a text." in bedplate("count", "--help").stdout


def test_an_add_on_gets_an_async_engine_and_the_sampling_flags(bedplate, tiny):
    flags = "--device", "puppet", "-o", "puppet.say=abc", "--max-tokens", 2
    assert bedplate("complete", tiny, *flags).stdout == "ab\n"


def test_the_spellings_of_a_command_win_over_shared_ones(bedplate):
    result = bedplate("clash", "-o", "out", "--seed", "mine", "--option", "a.b=c")
    assert result.json() == ["out", "mine", {}, {"a.b": "c"}]
    assert bedplate("clash", "--help").stdout.count("--seed") == 1


def test_an_error_of_ours_is_one_harmless_line_unless_more_is_asked_for(bedplate):
    assert bedplate("refuse").error() == "Error: No [b]luck\\x1b[2J."
    assert "Traceback" not in bedplate("refuse", "-v").stderr
    assert "Traceback" in bedplate("refuse", "-vv").stderr


@pytest.mark.parametrize(
    ("name", "cause"),
    [("wreck", "the SDK is missing"), ("number", "not a function"), ("misdeclared", "Undefined")],
)
def test_a_broken_command_is_named(bedplate, name, cause):
    message = bedplate(name).error()
    assert repr(name) in message
    assert cause in message
    assert "uninstall wreckage" in message


def test_an_add_on_cannot_replace_a_built_in(bedplate, install):
    install("usurper", commands={"plugins": "commands:refuse"})
    assert bedplate("plugins").status == 0
    assert "'plugins' of usurper is ignored" in bedplate("--help").stderr


def test_two_claims_on_a_name_are_refused(bedplate, install):
    install("rival", commands={"count": "commands:count"})
    assert "extras and rival" in bedplate("count").error()
