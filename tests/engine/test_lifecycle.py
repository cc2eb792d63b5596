"""Threads, aborts, failures and shutting down."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import bedplate
from bedplate import Engine, EngineError, SamplingParams
from bedplate.plugin import hookimpl

ENDLESS = SamplingParams(temperature=0, ignore_eos=True)
SHORT = SamplingParams(temperature=0, ignore_eos=True, max_tokens=4)


def interrupt_main_thread():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.fixture
def _interruptible():
    """A shell starts background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def run_python(code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
        capture_output=True,
        text=True,
        timeout=300,
    )


def test_threads_share_batches_and_get_their_own_answers(start, observer):
    # The held step would make prompts look slow, and have them cut.
    engine = start(enable_chunked_prefill=False)
    prompts = [[10 + index] * 3 for index in range(6)]
    expected = [engine.generate(prompt, SHORT)[0].token_ids for prompt in prompts]
    observer.hold()
    with ThreadPoolExecutor(6) as pool:
        streams = list(pool.map(lambda prompt: engine.stream(prompt, SHORT), prompts))
        observer.let_go()
        streamed = list(pool.map(lambda stream: [d.token_ids[0] for d in stream], streams))
        assert max(len(step.query_lens) for step in observer.steps) == 6
        plain = list(pool.map(lambda prompt: engine.generate(prompt, SHORT)[0].token_ids, prompts))
    assert streamed == plain == expected
    engine.close()
    (thread,) = observer.threads
    assert thread is not threading.current_thread()


@pytest.mark.parametrize("way", ["close", "with", "drop"])
def test_leaving_a_stream_aborts_running_and_queued_choices(start, observer, wait_until, way):
    engine = start(max_num_seqs=2)
    observer.hold()
    stream = engine.stream([5], SamplingParams(n=3, ignore_eos=True))
    observer.allow(1)
    next(stream)
    assert (engine.stats().running, engine.stats().waiting) == (2, 1)
    if way == "close":
        stream.close()
        assert (list(stream), stream.output) == ([], None)
    elif way == "with":
        with stream:
            pass
    else:
        del stream
    observer.let_go()
    wait_until(lambda: engine.stats().used_blocks == engine.stats().waiting == 0)
    assert len(observer.steps) <= 2


def test_closing_a_stream_wakes_its_reader(start, observer):
    engine = start()
    observer.hold()
    stream = engine.stream([5], ENDLESS)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(list, stream)
        stream.close()
        assert reading.result(timeout=60) == []


@pytest.mark.usefixtures("_interruptible")
@pytest.mark.parametrize("is_streamed", [False, True])
def test_ctrl_c_aborts_the_callers_requests(start, observer, wait_until, is_streamed):
    engine = start()
    observer.hold()

    caller = threading.get_ident()

    def is_waiting():
        return sys._current_frames()[caller].f_code.co_name in ("_run", "__next__")

    def interrupt():
        wait_until(lambda: observer.steps and is_waiting())
        interrupt_main_thread()

    threading.Thread(target=interrupt).start()
    stream = engine.stream([5], ENDLESS) if is_streamed else None
    with pytest.raises(KeyboardInterrupt):
        next(stream) if is_streamed else engine.generate([[5], [6]], ENDLESS)
    observer.let_go()
    engine.generate([7], SHORT)
    assert engine.stats().used_blocks == 0
    assert len(observer.steps) == 1 + SHORT.max_tokens


@pytest.mark.usefixtures("_interruptible")
def test_ctrl_c_cancels_the_start_and_waits_for_the_clean_up(tiny, observer, plugins, wait_until):
    class EndlessWarmUp:
        @hookimpl
        def bedplate_warm_up(self, progress):
            interrupt_main_thread()
            wait_until(lambda: progress("compiling", 0, 1))

    with pytest.raises(KeyboardInterrupt):
        Engine(tiny, plugins=[*plugins, EndlessWarmUp()])
    assert observer.is_closed
    assert not any(thread.is_alive() for thread in observer.threads)


def test_a_failed_start_leaves_no_thread(tiny, observer, plugins):
    with pytest.raises(bedplate.OutOfMemoryError):
        Engine(tiny, plugins=plugins, kv_cache_memory_bytes=1)
    (thread,) = observer.threads
    assert not thread.is_alive()


def test_close_fails_open_and_later_requests_and_may_be_repeated(start, observer, wait_until):
    engine = start(max_num_seqs=1)
    observer.hold()
    streams = [engine.stream([5], ENDLESS) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        closings = [pool.submit(engine.close) for _ in range(2)]
        wait_until(lambda: engine.closed)
        observer.let_go()
    assert [closing.exception() for closing in closings] == [None, None]
    assert observer.is_closed
    for call in (*(stream.__iter__ for stream in streams), lambda: engine.generate([5])):
        with pytest.raises(EngineError, match="closed"):
            list(call())
    assert engine.stats().used_blocks == 0


def test_a_failed_step_reaches_every_request_and_closes_the_engine(start, observer):
    cause = RuntimeError("the card fell out")

    def fail(step, logits):
        raise cause

    engine, observer.on_step = start(max_num_seqs=1), fail
    observer.hold()
    running, queued = (engine.stream([5], ENDLESS) for _ in range(2))
    observer.let_go()
    for call in (running.__next__, queued.__next__, lambda: engine.generate([5])):
        with pytest.raises(EngineError, match="the card fell out") as caught:
            call()
        assert caught.value.__cause__ is cause
    assert engine.closed
    engine.close()
    assert observer.is_closed


def test_a_dropped_engine_shuts_down_once_its_streams_are_gone(tiny, observer, plugins, wait_until):
    class Owner:
        def __init__(self):
            self.engine = Engine(tiny, plugins=plugins, progress=self.report)

        def report(self, task, done, total):
            pass

    owner = Owner()
    stream, dropped = owner.engine.stream([5], SHORT), weakref.ref(owner.engine)
    del owner
    gc.collect()
    assert len(list(stream)) == 4
    del stream
    assert dropped() is None
    wait_until(lambda: not any(thread.is_alive() for thread in observer.threads))
    assert observer.is_closed


def test_a_plugin_may_keep_the_progress_of_the_start(tiny):
    """It then reports to nobody, and does not keep the engine's owner alive."""
    kept, heard = [], []

    class Keeper:
        @hookimpl
        def bedplate_warm_up(self, progress):
            kept.append(progress)

    class Owner:
        def report(self, task, done, total):
            heard.append(task)

    owner = Owner()
    owner.engine = Engine(tiny, plugins=[Keeper()], progress=owner.report)
    kept[0]("Compiling late", 0, 1)
    assert "Loading weights" in heard
    assert "Compiling late" not in heard
    dropped = weakref.ref(owner.engine)
    del owner
    gc.collect()
    assert dropped() is None


def test_a_finaliser_may_close_things_on_the_engines_own_thread(start, observer):
    engine = start()
    observer.hold()
    stream, other = engine.stream([5], ENDLESS), engine.stream([6], ENDLESS)
    observer.on_step = lambda step, logits: (other.close(), engine.close())
    observer.let_go()
    with pytest.raises(EngineError, match="closed"):
        list(stream)


def test_a_request_from_inside_a_step_is_refused(engine):
    params = SamplingParams(extra={"processing": lambda *_: engine.generate([5])})
    with pytest.raises(EngineError, match="inside a step"):
        engine.generate([5], params)


def test_a_program_may_fork_and_exit_while_its_engine_is_busy(tiny):
    result = run_python(
        """
        import os, sys, warnings
        import bedplate
        from support.reference_device import ReferenceDevice

        engine = bedplate.Engine(sys.argv[1], plugins=[ReferenceDevice()], max_num_seqs=1)
        stream = engine.stream([5], bedplate.SamplingParams(n=128, ignore_eos=True))
        next(stream)
        warnings.simplefilter("ignore", DeprecationWarning)
        if os.fork() == 0:
            try:
                engine.generate([5])
            except bedplate.EngineError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        """,
        tiny,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert "does not survive a fork" in result.stdout


def test_the_root_is_lazy_and_no_public_name_needs_torch():
    result = run_python(
        """
        import sys
        import bedplate
        assert "bedplate.engine" not in sys.modules
        from bedplate import *
        assert "torch" not in sys.modules
        assert __version__[0].isdigit() and not hasattr(bedplate, "Engin")
        """
    )
    assert (result.returncode, result.stderr) == (0, "")
