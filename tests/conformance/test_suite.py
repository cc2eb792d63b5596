"""The pytest suite, as a vendor runs it in a repository of their own."""

import pytest

from support.marks import slow


@pytest.fixture
def suite(python, tmp_path):
    def run(*arguments, gaps=()):
        lines = ["[pytest]", "bedplate_xfail =", *(f"    {gap}" for gap in gaps)]
        (tmp_path / "pytest.ini").write_text("\n".join(lines))
        return python("pytest", "-rA", "--pyargs", "bedplate_testing.conformance", *arguments)

    return run


def test_known_gaps_are_strict_and_other_failures_fail(suite):
    done = suite(
        "--bedplate-device=not-so-plain",
        "--bedplate-setting=block_size=32",
        "-k=probe or attention or cache or padding",
        gaps=["cache: the layout is mislabelled", "probe: long since mended"],
    )
    outcomes = {
        line.split("[")[1].split("]")[0]: line.split()[0]
        for line in done.stdout.splitlines()
        if line.startswith(("PASSED", "FAILED", "XFAIL"))
    }
    wanted = {"probe": "FAILED", "attention": "FAILED", "cache": "XFAIL", "padding": "PASSED"}
    assert (done.returncode, outcomes) == (1, wanted), done.stdout
    assert "[XPASS(strict)] long since mended" in done.stdout
    assert "read_block finds the keys" in done.stdout
    assert "Bedplate checked device 'not-so-plain' on hardware." in done.stdout


@pytest.mark.slow
def test_a_simulated_pass_is_called_simulated(suite):
    done = suite("--bedplate-device=acme", "--bedplate-simulate", "-k=cache")
    assert done.returncode == 0, done.stdout
    assert "Bedplate checked device 'acme' on a simulator, not hardware." in done.stdout


@pytest.mark.parametrize(
    ("arguments", "gap", "message"),
    [
        (["--bedplate-device=absent"], "cache: no excuse", "Load the acme driver"),
        slow([], "cache: no excuse", "--bedplate-device=NAME"),
        (["--bedplate-device=acme"], "cahce: misspelt", "Did you mean 'cache'?"),
        slow(["--bedplate-device=acme"], "cache", "Write it as `name: reason`"),
    ],
)
def test_what_cannot_run_fails_and_never_skips(suite, arguments, gap, message):
    done = suite(*arguments, "-k=cache", gaps=[gap])
    assert done.returncode == 1
    assert "1 failed" in done.stdout
    assert message in done.stdout
