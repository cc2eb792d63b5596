"""`bedplate check`, as a user runs it."""

import json
import re

import pytest

from bedplate_testing.kit.catalog import CHECKS


@pytest.fixture
def check(python):
    return lambda *arguments: python("bedplate", "check", *arguments)


@pytest.mark.slow
def test_cpu_passes_every_check(check):
    done = check("--device", "cpu", "--json")
    report = json.loads(done.stdout)
    assert [(each["name"], each["failure"]) for each in report["checks"]] == [
        (name, None) for name in CHECKS
    ]
    assert (report["device"], report["simulated"], report["passed"]) == ("cpu", False, True)
    assert (done.returncode, done.stderr) == (0, "")
    # By itself it would take a cache so small that a leak of it could not be told from noise.
    notes = {each["name"]: each["notes"] for each in report["checks"]}
    assert notes["close"] == ["With a cache of 160.0 MiB"]


def test_a_failure_says_what_was_expected_what_happened_and_where_to_look(check):
    flags = ["--only", "cache,padding", "--block-size", "32", "--runner", "reversing"]
    done = check("--device", "pads-into-block-0", *flags)
    assert done.returncode == 1
    assert done.stdout.startswith(
        "Checked device 'pads-into-block-0' with runner 'reversing' on hardware\n"
    )
    parts = ["block size: 32", "pass  cache", "FAIL  padding", "Expected: Live blocks are the same"]
    parts += ["Happened: Row 0 of block 0", "Look at: ", "1 of 2 checks passed", "--only padding"]
    assert re.search(".*".join(parts), done.stdout, re.DOTALL), done.stdout


def test_a_card_that_stays_busy_after_a_crash_does_not_cost_the_report(check):
    done = check("--device", "stays-busy", "--only", "probe,ops,cache", "--json")
    failures = [each["failure"] for each in json.loads(done.stdout)["checks"]]
    assert [failure and failure["happened"] for failure in failures] == [
        None,
        "No result: the process exited with status 3.",
        "Not run: The card is busy.",
    ]


def test_checks_with_nothing_to_try_are_named(check):
    done = check("--device", "cpu", "--only", "invariance,compiles")
    assert done.stdout.endswith("Of those, these had nothing to try: compiles.\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "Device 'absent' is not available: No card was found. Load the acme driver."),
        (["busy"], "Another process holds the card. End it, and try again."),
        (["dies-at-start"], "exited with status 3. Its last output:\nacme: no licence"),
        (["cpuu"], "No device named 'cpuu' is installed and enabled. Did you mean 'cpu'?"),
        (["acme", "-o", "acme.only_head_size=80"], "has kernels only for heads of 80"),
        (["cpu", "--only", "cahce"], "There is no check named 'cahce'. Did you mean 'cache'?"),
        (["cpu", "--max-model-len", "64"], "Each check chooses max_model_len for itself"),
        (["cpu", "--timeout", "0"], "Give a number of seconds above zero"),
    ],
)
def test_what_cannot_start_is_one_short_error(check, arguments, message):
    done = check("--device", *arguments)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("Error: ")
    assert message in done.stderr
    assert len(done.stderr.splitlines()) <= 2
