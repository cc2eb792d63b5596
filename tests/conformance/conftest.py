"""Installs the sound and the broken plugins for each test, and for no other."""

import os
import subprocess
import sys

import pytest
from loguru import logger

from bedplate_testing.kit.catalog import CHECKS
from bedplate_testing.kit.lab import Lab
from bedplate_testing.kit.target import Target
from bedplate_testing.kit.verdict import run_check
from conformance.broken import PLUGINS


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    info = tmp_path_factory.mktemp("site") / "acme-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    lines = [
        "[bedplate.runners]",
        "reversing = conformance.broken:reversing",
        "[bedplate.devices]",
        "acme = conformance.sound:acme",
        *(f"{name} = conformance.broken:{name.replace('-', '_')}" for name in PLUGINS),
    ]
    (info / "entry_points.txt").write_text("\n".join(lines))
    return info.parent


@pytest.fixture(autouse=True)
def _installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    # The models are so small that a child's threads would only spin.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def check_here(tmp_path):
    """Run one check in this process, which saves importing torch again."""

    def check(device, name, options=None, **settings):
        lab = Lab(Target(device=device, settings=settings, options=options or {}), tmp_path)
        try:
            lab.open()
            return run_check(CHECKS[name], lab)
        finally:
            lab.close()

    logger.enable("bedplate")  # As the kit's own process does.
    yield check
    logger.disable("bedplate")


@pytest.fixture
def python(tmp_path):
    """Run `python -m` in an empty folder, with the plugins installed."""

    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            text=True,
        )

    return run
