import contextlib
import io
import json
import os
import pty
import select
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from loguru import logger

from bedplate import Engine
from bedplate.cli.app import execute
from support.checkpoints import make_checkpoint
from support.reference_device import ReferenceDevice

# Only a failing test ever waits this long.
PATIENCE_S = 60

TESTS = Path(__file__).parents[1]
# A shell starts a background job with SIGINT ignored, and pytest's children would inherit that.
LAUNCHER = (
    "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    "runpy.run_module('bedplate', run_name='__main__')"
)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def untemplated(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("untemplated"))
    (folder / "chat_template.jinja").unlink()
    return folder


@pytest.fixture(scope="session")
def library(tiny):
    """What the command line should agree with."""
    with Engine(tiny, plugins=[ReferenceDevice()]) as engine:
        yield engine


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Make a distribution whose entry points, by group, name things in `samples`."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), str(TESTS)]))

    def install(name, **groups):
        folder = site / f"{name}-1.5.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.5\n")
        lines = []
        for group, entries in groups.items():
            lines.append(f"[bedplate.{group}]")
            lines += (f"{entry} = cli.samples.{target}" for entry, target in entries.items())
        (folder / "entry_points.txt").write_text("\n".join(lines))
        # A folder's listing is cached by its time of change, which may not have ticked.
        os.utime(site, (0, len(list(site.iterdir()))))

    return install


@pytest.fixture(autouse=True)
def _samples(install, monkeypatch):
    for name in [name for name in os.environ if name.startswith("BEDPLATE_")]:
        monkeypatch.delenv(name)
    for name in ("FORCE_COLOR", "PYTHONUNBUFFERED"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")
    install("samples", devices={"host": "devices:reference", "puppet": "devices:puppet"})


@pytest.fixture
def simulated(monkeypatch):
    """Engines claim to run on a simulator, which the sample devices lack."""
    real_plan = Engine.plan.fget

    def plan(engine):
        config = real_plan(engine).config
        settings = config.settings.model_copy(update={"simulate": True})
        return replace(real_plan(engine), config=replace(config, settings=settings))

    monkeypatch.setattr(Engine, "plan", property(plan))


class Stream(io.TextIOWrapper):
    def __init__(self, content=b"", *, is_terminal):
        super().__init__(io.BytesIO(content), encoding="utf-8", newline="\n", write_through=True)
        self.is_terminal = is_terminal

    def isatty(self):
        return self.is_terminal


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    def json(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout, parse_constant=pytest.fail)

    def error(self):
        """Return the message of a command that failed as it should."""
        assert (self.status, self.stdout) == (1, "")
        (line,) = self.stderr.splitlines()
        assert line.startswith("Error: ")
        return line


@pytest.fixture
def bedplate():
    """Run a command line in this process. `terminal` names the streams that claim to be one."""

    def run(*arguments, stdin=b"", terminal=()):
        with pytest.MonkeyPatch.context() as patch:
            for name, content in [("stdin", stdin), ("stdout", b""), ("stderr", b"")]:
                patch.setattr(sys, name, Stream(content, is_terminal=name in terminal))
            status = execute([str(each) for each in arguments])
            return Result(status, *(s.buffer.getvalue().decode() for s in (sys.stdout, sys.stderr)))

    yield run
    logger.disable("bedplate")
    logger.configure(handlers=[{"sink": sys.__stderr__}])


class Child:
    """A real process, with all three of its streams on one terminal unless told otherwise."""

    def __init__(self, arguments, streams):
        self.seen = ""
        self._terminal, far_end = pty.openpty()
        self.process = subprocess.Popen(
            [sys.executable, "-c", LAUNCHER, *map(str, arguments)],
            **dict.fromkeys(["stdin", "stdout", "stderr"], far_end) | streams,
        )
        os.close(far_end)

    def type(self, text):
        os.write(self._terminal, text.encode())

    def expect(self, text):
        start = len(self.seen)
        while text not in self.seen[start:]:
            assert self._read(), f"It ended without {text!r}:\n{self.seen}"

    def finish(self):
        while self._read():
            pass
        return self.process.wait(PATIENCE_S)

    def close(self):
        with self.process:
            self.process.kill()
        os.close(self._terminal)

    def _read(self):
        assert select.select([self._terminal], [], [], PATIENCE_S)[0], self.seen
        data = b""
        with contextlib.suppress(OSError):  # How Linux says that the far end has closed.
            data = os.read(self._terminal, 1)
        self.seen += data.decode("latin-1")
        return data


@pytest.fixture
def spawn():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **streams: stack.enter_context(
            contextlib.closing(Child(arguments, streams))
        )
