"""The worker in a child process. Plugins are made in functions, so that they travel by value."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from bedplate import DeviceError, Engine, EngineError, OutOfMemoryError, PluginError, SamplingParams
from bedplate.executor import multiproc
from bedplate.plugin import Logger, Manifest, Options, Runner, hookimpl
from support.reference_device import ReferenceDevice

GREEDY = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True)
CRASH, RAISE, HANG = 11, 12, 13


def witness(**manifest):
    """Return an add-on that reports its process, and misbehaves on certain first tokens."""

    class Knobs(Options):
        label: str = ""

    class Watching(Runner):
        steps = 0

        def run(self, step):
            self.steps += 1
            first = step.token_ids[0] if step.cached_lens[0] == 0 else None
            if first == CRASH:
                os._exit(7)
            if first == RAISE:
                torch.zeros(2) @ torch.zeros(3)
            if first == HANG:
                Logger("witness").warning("hanging")
                time.sleep(600)
            return self.inner.run(step)

        def counters(self):
            return {**self.inner.counters(), "steps": self.steps, "pid": os.getpid()}

    class Witness:
        @hookimpl
        def bedplate_wrap_graph(self, config, runner):
            Logger("witness").warning(f"{{label}} is {config.options(Knobs).label}")
            return Watching(runner)

    Witness.manifest = Manifest(contract=1, name="witness", options=Knobs, **manifest)
    return Witness()


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return bool(state.stdout.strip()) and not state.stdout.strip().startswith("Z")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def spawn(checkpoint):
    def spawn(*plugins, **settings):
        return Engine(checkpoint, plugins=[ReferenceDevice(), *plugins], executor="mp", **settings)

    return spawn


def test_a_child_does_all_that_a_thread_does(checkpoint, warnings):
    results = {}
    for own_process in (False, True):
        tasks = []
        with Engine(
            checkpoint,
            plugins=[ReferenceDevice(), witness(own_process=own_process)],
            options={"witness.label": "red"},
            progress=lambda *report, tasks=tasks: tasks.append(report),
        ) as engine:
            tokens = [output.token_ids for output in engine.generate([[1, 2], [3]], GREEDY)]
            counters = dict(engine.stats().counters)
            pid = counters.pop("pid")
            assert (pid != os.getpid()) == own_process
            logits = engine.logits([1, 2, 3]).tolist()
            results[own_process] = tokens, logits, counters, tasks, engine.plan.num_blocks
    assert results[True] == results[False]
    assert counters == {"steps": 6}
    assert tasks
    assert warnings == ["witness: {label} is red"] * 2
    assert not is_running(pid)


def test_a_child_that_dies_in_a_step_fails_every_caller(spawn):
    with spawn(witness()) as engine:
        for prompt in ([CRASH], [1]):
            with pytest.raises(EngineError, match="'reference' exited with status 7"):
                engine.generate([prompt], GREEDY)
        assert engine.closed


def test_an_idle_engine_notices_that_its_child_was_killed(spawn):
    with spawn(witness()) as engine:
        os.kill(engine.stats().counters["pid"], signal.SIGKILL)
        wait_until(lambda: engine.closed)
        with pytest.raises(EngineError, match=r"signal 9.*out of memory"):
            engine.generate([[1]], GREEDY)


def test_a_failed_step_brings_its_traceback_and_ends_the_child(spawn):
    with spawn(witness()) as engine:
        pid = engine.stats().counters["pid"]
        with pytest.raises(EngineError, match="RuntimeError") as failure:
            engine.generate([[RAISE]], GREEDY)
        assert "in run" in str(failure.value.__cause__.__cause__)
        assert not is_running(pid)


def test_closing_ends_a_child_that_is_stuck(spawn, warnings, monkeypatch):
    monkeypatch.setattr(multiproc, "_GRACE_S", 0.1)
    with ThreadPoolExecutor() as threads, spawn(witness()) as engine:
        pid = engine.stats().counters["pid"]
        request = threads.submit(engine.generate, [[HANG]], GREEDY)
        wait_until(lambda: "witness: hanging" in warnings)
    assert isinstance(request.exception(), EngineError)
    assert not is_running(pid)


def failing_at_start(fail):
    class Failing:
        @hookimpl(wrapper=True)
        def bedplate_init_device(self):
            fail()
            return (yield)

    return Failing()


def test_errors_at_start_keep_their_kind_and_words(spawn):
    class VendorError(OutOfMemoryError):
        def __init__(self, *, card):
            super().__init__(f"Card {card} is full.")

    def fill():
        raise VendorError(card=3)

    with pytest.raises(OutOfMemoryError, match=r"^Card 3 is full\.$"):
        spawn(failing_at_start(fill))
    with pytest.raises(PluginError, match="'Failing' failed in bedplate_init_device: ZeroDiv"):
        spawn(failing_at_start(lambda: 1 / 0))
    with pytest.raises(DeviceError, match="signal 15"):
        spawn(failing_at_start(lambda: os.kill(os.getpid(), signal.SIGTERM)))


def test_a_plugin_that_cannot_travel_is_named(spawn):
    plugin = witness()
    plugin.lock = threading.Lock()
    with pytest.raises(PluginError, match=r"'witness' cannot be sent.*picklable"):
        spawn(plugin)


def test_installed_plugins_are_loaded_again_and_broken_ones_stay_out(checkpoint, install):
    install("bedplate-host", "acme-turbo", "add-on-import")
    with Engine(checkpoint, runner="turbo", executor="mp") as engine:
        assert [each.summary for each in engine.plan.warm_ups] == ["spun up"]
        states = [
            each.state for each in engine.plan.plugins if each.distribution != "bedplate-core"
        ]
        assert states == ["active", "active", "broken"]


SCRIPT = """
    import ctypes, os, sys
    from bedplate import Engine
    from bedplate.plugin import hookimpl
    from support.reference_device import ReferenceDevice

    class Stuck:
        @hookimpl
        def bedplate_environment(self):
            print(os.getpid(), flush=True)
            ctypes.PyDLL(None).sleep(600) if sys.platform == "linux" else ctypes.CDLL(None).pause()

    print("the script runs", flush=True)
    Engine(sys.argv[1], plugins=[ReferenceDevice(), Stuck()], executor="mp")
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_child_stuck_in_native_code_ends_with_an_unguarded_script(checkpoint, tmp_path, how):
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(SCRIPT))
    with subprocess.Popen(
        [sys.executable, script, checkpoint],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        pid = int(process.stderr.readline())
        assert is_running(pid)
        process.send_signal(how)
        wait_until(lambda: not is_running(pid))
        assert process.communicate()[0] == "the script runs\n"
