import os
import sys

import pytest
from importlib_metadata import EntryPoints, entry_points

from bedplate.hooks import loader
from bedplate.worker.config import configure_worker
from bedplate.worker.worker import Worker
from support.checkpoints import make_checkpoint
from worker.distributions import DISTRIBUTIONS, install_all, module_of


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def sites(tmp_path_factory):
    return install_all(tmp_path_factory.mktemp("distributions"))


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch):
    """Hide the plugins and the `BEDPLATE_*` variables of whoever runs the tests."""

    def only_ours():
        builtin = (
            f"bedplate.builtin.{name}" for name in ("chat", "models", "pooling", "tokenizer")
        )
        ours = {*builtin, *map(module_of, DISTRIBUTIONS)}
        return EntryPoints(e for e in entry_points() if e.module in ours)

    monkeypatch.setattr(loader, "entry_points", only_ours)
    for name in [name for name in os.environ if name.startswith("BEDPLATE_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def install(sites, monkeypatch):
    def install(*names):
        for name in names:
            monkeypatch.syspath_prepend(sites[name])

    yield install
    for name in DISTRIBUTIONS:
        sys.modules.pop(module_of(name), None)


@pytest.fixture
def launch(checkpoint):
    def launch(*plugins, model=checkpoint, options=None, **settings):
        return configure_worker(
            model, settings, options=options or {}, plugins=plugins, progress=lambda *_: None
        )

    return launch


@pytest.fixture
def start(launch):
    """Start a worker, which lasts until the test ends, and return its plan."""
    workers = []

    def start(*plugins, progress=lambda *_: None, **arguments):
        workers.append(Worker(launch(*plugins, **arguments)))
        return workers[-1].start(progress)

    yield start
    for worker in workers:
        worker.close()
