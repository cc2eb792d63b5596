"""The tutorial works as it is written, and the kit's page names what exists."""

import os
import re
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from bedplate.plugin import FEATURES
from bedplate_testing.kit.catalog import CHECKS
from bedplate_testing.kit.tolerance import COARSE, FP8_ACTIVATIONS, TOLERANCES

DOCS = Path(__file__).parents[2] / "docs"
TUTORIAL, RUNTIME, KIT = (
    (DOCS / f"{name}.md").read_text("utf-8") for name in ("tutorial", "runtime", "conformance")
)
BLOCK = re.compile(
    r"(?:(?P<verb>Save as|Add to) `(?P<path>[^`]+)`:\n\n)?"
    r"```(?P<language>\w+)\n(?P<body>.*?)```\n(?:\n```text\n(?P<shown>.*?)```)?",
    re.DOTALL,
)


@pytest.fixture
def python(tmp_path):
    """An environment that has our packages, and keeps to itself what is installed in it."""
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in site.getsitepackages()]
    (packages / "ours.pth").write_text("".join(lines))
    return home / "bin" / "python"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "name"), [(TUTORIAL, "slate"), (RUNTIME, "flint")], ids=["slate", "flint"]
)
def test_the_tutorial_ends_in_a_plugin_that_passes(python, tmp_path, page, name):
    folder = tmp_path / name
    # pip reads the second variable as "build isolation: off".
    offline = {**os.environ, "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    commands = []
    for block in BLOCK.finditer(page):
        if block["path"]:
            path = folder / block["path"]
            path.parent.mkdir(parents=True, exist_ok=True)
            earlier = path.read_text() + "\n\n" if block["verb"] == "Add to" else ""
            path.write_text(earlier + block["body"])
            continue
        assert block["language"] == "sh", f"no file is named for: {block['body']}"
        shown = block["shown"] or ""
        for command in block["body"].splitlines():
            done = subprocess.run(
                f"'{python}' -m {command}",
                shell=True,
                cwd=folder,
                env=offline,
                capture_output=True,
                text=True,
            )
            assert done.returncode == int("FAIL" in shown), done.stdout + done.stderr
            commands.append(command)
        pattern = r"\s*".join(map(re.escape, shown.split())).replace(re.escape("..."), ".*")
        assert re.search(pattern, done.stdout, re.DOTALL), done.stdout
    assert f"bedplate check --device {name}" in commands


def test_the_runtime_has_under_150_lines():
    code = "".join(x["body"] for x in BLOCK.finditer(RUNTIME) if x["language"] == "python")
    assert len([line for line in code.splitlines() if line]) < 150


@pytest.mark.slow
def test_the_kit_catches_the_tutorials_mutants():
    done = subprocess.run(
        [sys.executable, "-m", "conformance.mutation"],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"'wrong, caught': \d", done.stdout)


def test_the_table_of_checks_is_the_catalog():
    table = KIT.partition("## The checks")[2].partition("## Features")[0]
    assert re.findall(r"(?m)^\| `([\w-]+)` \|", table) == list(CHECKS)


def test_every_feature_has_a_check():
    table = KIT.partition("## Features")[2].partition("## Tolerances")[0]
    rows = [line.split("|")[1:3] for line in table.splitlines() if line.startswith("| `")]
    features, checks = (re.findall(r"`([\w-]+)`", "".join(x)) for x in zip(*rows, strict=True))
    assert sorted(features) == sorted(FEATURES)
    assert set(checks) <= CHECKS.keys()


def test_the_table_of_tolerances_is_what_the_kit_uses():
    rows = re.findall(r"(?m)^\| (?:`([\w=]+)`|Any other.*) ((?:\| [\d.]+ ){4})\|$", KIT)
    documented = {name: tuple(map(float, cells.split("|")[1:])) for name, cells in rows}
    used = {**TOLERANCES, "": COARSE, "quantization=fp8": FP8_ACTIVATIONS}
    assert documented == {name: pytest.approx(tuple(row), rel=0.03) for name, row in used.items()}
